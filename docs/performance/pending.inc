.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   ==============  =========  ===================
   Case            With       Bytes a call
   ==============  =========  ===================
   10,000 pending  pyamqprpc  3,550 (3,540–3,560)
   ==============  =========  ===================
