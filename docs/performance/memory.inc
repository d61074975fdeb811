.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   =========  =========  ================  ================
   Case       With       Median ms         Longest ms
   =========  =========  ================  ================
   memory://  pyamqprpc  4.73 (4.63–4.83)  25.2 (23.5–26.9)
   RabbitMQ   pyamqprpc  25.4 (23.9–26.9)  35.5 (34.7–36.2)
   =========  =========  ================  ================
