.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   ===========================  =========  ================================
   Case                         With       CPU seconds, publisher and watch
   ===========================  =========  ================================
   first sync of 100,000 ports  pyamqprpc  1.44 (1.41–1.47)
   first sync of 100,000 ports  0.2.0      2.16 (2.10–2.22)
   ===========================  =========  ================================
