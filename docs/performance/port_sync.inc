.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   ===========================  =========  ================================
   Case                         With       CPU seconds, publisher and watch
   ===========================  =========  ================================
   first sync of 100,000 ports  pyamqprpc  1.48 (1.46–1.51)
   first sync of 100,000 ports  0.2.0      2.46 (2.44–2.48)
   ===========================  =========  ================================
