.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   ========  =========  ======  ===================
   Case      With       p50 ms  p99 ms
   ========  =========  ======  ===================
   changing  pyamqprpc  1.25    2.40 (2.24–2.55)
   changing  polling    922     1,990 (1,980–2,000)
   changing  fanout     362     1,070 (982–1,150)
   ========  =========  ======  ===================
