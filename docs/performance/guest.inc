.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   =====================  =========  ==================
   Case                   With       % of a core
   =====================  =========  ==================
   100 commits/s          0.2.0      6.95 (6.29–7.64)
   100 commits/s          pyamqprpc  12.2 (9.28–14.9)
   idle                   0.2.0      0.969 (0.955–1.26)
   idle                   pyamqprpc  1.50 (0.991–1.67)
   idle, beside a backup  pyamqprpc  1.32 (0.986–1.61)
   =====================  =========  ==================
