.. Written by `make -C benchmarks docs`.

======================================  =========  ======================  ============  ========  =========
Case                                    With       Events/s                Publisher µs  Watch µs  Broker µs
======================================  =========  ======================  ============  ========  =========
direct, 100 bindings                    pyamqprpc  21,200 (19,900–22,500)  20.7          26.0      36.2
direct, 10,000 bindings                 pyamqprpc  20,000 (19,000–20,900)  21.7          27.1      39.6
direct, 10,000 bindings and everything  pyamqprpc  527 (497–556)           110           215       2,000
topic, 100 bindings                     pyamqprpc  14,900 (14,500–15,200)  25.6          30.5      55.7
topic, 10,000 bindings                  pyamqprpc  14,000 (13,700–14,300)  26.7          31.9      60.4
topic, 10,000 bindings and everything   pyamqprpc  13,000 (12,900–13,100)  26.3          35.9      67.4
======================================  =========  ======================  ============  ========  =========
