.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   =========  =========  ======
   Case       With       Runs/s
   =========  =========  ======
   workers=1  pyamqprpc  98.7
   workers=8  pyamqprpc  791
   =========  =========  ======
