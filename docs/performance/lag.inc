.. Written by `make -C benchmarks docs`.

========  =========  ======  ===================
Case      With       p50 ms  p99 ms
========  =========  ======  ===================
changing  pyamqprpc  1.60    3.25 (3.09–3.40)
changing  polling    995     1,970 (1,970–1,980)
changing  fanout     1,540   2,970 (2,940–3,010)
========  =========  ======  ===================
