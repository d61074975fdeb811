.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   =====================  =========  =================
   Case                   With       % of a core
   =====================  =========  =================
   100 commits/s          0.2.0      6.99 (6.33–8.33)
   100 commits/s          pyamqprpc  13.0 (11.6–16.7)
   idle                   0.2.0      1.23 (0.666–1.31)
   idle                   pyamqprpc  1.31 (0.998–1.98)
   idle, beside a backup  pyamqprpc  1.49 (0.964–1.92)
   =====================  =========  =================
