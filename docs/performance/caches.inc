.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   ======================  =========  =================
   Case                    With       CPU ms
   ======================  =========  =================
   first sync of 30,000    pyamqprpc  620 (580–740)
   first sync of 30,000    0.2.0      1,020 (950–1,180)
   resync with no change   pyamqprpc  410 (380–490)
   resync with no change   0.2.0      1,050 (960–1,210)
   snapshot of 5,000       pyamqprpc  2.04 (1.94–3.60)
   snapshot of 5,000       0.2.0      84.2 (65.6–102)
   10,000 updates handled  pyamqprpc  300 (270–320)
   10,000 updates handled  0.2.0      320 (300–340)
   ======================  =========  =================
