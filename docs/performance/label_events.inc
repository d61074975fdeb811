.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   ===================================  =========  ======================
   Case                                 With       Events/s
   ===================================  =========  ======================
   direct, two labels, 20,000 bindings  pyamqprpc  18,400 (17,900–18,800)
   topic, two labels, 20,000 bindings   pyamqprpc  13,000 (12,600–13,500)
   ===================================  =========  ======================
