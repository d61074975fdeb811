.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   =====================  =========  =============  ================
   Case                   With       First sync, s  After the cut, s
   =====================  =========  =============  ================
   1,000 ids, link cut    pyamqprpc  0.115          2.73 (2.47–2.98)
   10,000 ids, link cut   pyamqprpc  0.928          3.23 (2.91–3.54)
   100,000 ids, link cut  pyamqprpc  10.9           20.6
   =====================  =========  =============  ================
