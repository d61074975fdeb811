.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   ===============  =========  =======  =================  ========
   Case             With       Seconds  MiB after a tenth  Peak MiB
   ===============  =========  =======  =================  ========
   1,000,000 notes  pyamqprpc  14.6     85.6               87.0
   ===============  =========  =======  =================  ========
