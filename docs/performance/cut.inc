.. Written by `make -C benchmarks docs`.

=====================  =========  =============  ================
Case                   With       First sync, s  After the cut, s
=====================  =========  =============  ================
1,000 ids, link cut    pyamqprpc  0.197          1.96 (1.67–2.94)
10,000 ids, link cut   pyamqprpc  1.89           3.02 (2.94–3.68)
100,000 ids, link cut  pyamqprpc  19.3           35.9
=====================  =========  =============  ================
