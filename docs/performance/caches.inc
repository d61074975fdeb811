.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   ======================  =========  ===================
   Case                    With       CPU ms
   ======================  =========  ===================
   first sync of 30,000    pyamqprpc  760 (630–790)
   first sync of 30,000    0.2.0      1,140 (920–1,210)
   resync with no change   pyamqprpc  450 (370–500)
   resync with no change   0.2.0      1,140 (1,090–1,240)
   snapshot of 5,000       pyamqprpc  2.16 (1.93–2.23)
   snapshot of 5,000       0.2.0      87.3 (70.2–98.4)
   10,000 updates handled  pyamqprpc  300 (270–330)
   10,000 updates handled  0.2.0      340 (320–360)
   ======================  =========  ===================
