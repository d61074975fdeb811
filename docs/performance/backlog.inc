.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   ===============  =========  =======  =================  ========
   Case             With       Seconds  MiB after a tenth  Peak MiB
   ===============  =========  =======  =================  ========
   1,000,000 notes  pyamqprpc  13.6     86.6               87.9
   ===============  =========  =======  =================  ========
