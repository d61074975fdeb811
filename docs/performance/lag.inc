.. Written by `make -C benchmarks docs`.

========  =========  ======  ===================
Case      With       p50 ms  p99 ms
========  =========  ======  ===================
changing  pyamqprpc  3.13    4.22 (4.08–5.20)
changing  polling    1,000   1,980
changing  fanout     2,460   5,110 (4,720–5,210)
========  =========  ======  ===================
