.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   ======================================  =========  ======================  ============  ========  =========
   Case                                    With       Events/s                Publisher µs  Watch µs  Broker µs
   ======================================  =========  ======================  ============  ========  =========
   direct, 100 bindings                    pyamqprpc  36,800 (36,400–37,200)  11.8          14.1      24.0
   direct, 10,000 bindings                 pyamqprpc  37,000 (36,300–37,700)  11.5          14.2      24.5
   direct, 10,000 bindings and everything  pyamqprpc  22,800 (22,700–23,000)  12.2          22.5      44.2
   topic, 100 bindings                     pyamqprpc  32,700 (31,900–33,500)  11.2          15.8      29.0
   topic, 10,000 bindings                  pyamqprpc  29,500 (27,000–31,900)  11.7          17.1      32.6
   topic, 10,000 bindings and everything   pyamqprpc  28,400 (27,100–29,700)  11.3          17.8      33.8
   ======================================  =========  ======================  ============  ========  =========
