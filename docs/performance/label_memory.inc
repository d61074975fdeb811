.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   =========================  =========  =========================  =============
   Case                       With       Bytes an id with no label  More with one
   =========================  =========  =========================  =============
   a value for each id        pyamqprpc  450                        135
   50 ids to a label's value  pyamqprpc  454                        143
   =========================  =========  =========================  =============
