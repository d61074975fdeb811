.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   =========================  =========  ===============
   Case                       With       Server grew, MB
   =========================  =========  ===============
   fifty 15 MB calls at once  pyamqprpc  293 (267–318)
   fifty 15 MB calls at once  0.2.0      496 (316–676)
   =========================  =========  ===============
