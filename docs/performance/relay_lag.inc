.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   ==============  =========  ======  ================
   Case            With       p50 ms  p99 ms
   ==============  =========  ======  ================
   single commits  0.2.0      54.8    104 (103–105)
   single commits  pyamqprpc  12.7    22.2 (21.2–24.2)
   ==============  =========  ======  ================
