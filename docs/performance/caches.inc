.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   ======================  =========  ================
   Case                    With       CPU ms
   ======================  =========  ================
   first sync of 30,000    pyamqprpc  650 (600–740)
   first sync of 30,000    0.2.0      980 (920–1,000)
   resync with no change   pyamqprpc  400 (390–490)
   resync with no change   0.2.0      980 (920–1,030)
   snapshot of 5,000       pyamqprpc  2.03 (1.94–2.07)
   snapshot of 5,000       0.2.0      75.2 (69.0–88.0)
   10,000 updates handled  pyamqprpc  290 (270–300)
   10,000 updates handled  0.2.0      300 (290–320)
   ======================  =========  ================
