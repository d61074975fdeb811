.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   ==============  =========  ======  ================
   Case            With       p50 ms  p99 ms
   ==============  =========  ======  ================
   single commits  0.2.0      55.1    105 (104–106)
   single commits  pyamqprpc  11.7    22.5 (21.6–22.7)
   ==============  =========  ======  ================
