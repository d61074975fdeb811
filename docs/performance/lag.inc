.. Written by `make -C benchmarks docs`.

========  =========  ======  ===================
Case      With       p50 ms  p99 ms
========  =========  ======  ===================
changing  pyamqprpc  1.54    3.06 (2.63–3.48)
changing  polling    1,020   1,990
changing  fanout     1,150   2,430 (2,400–2,450)
========  =========  ======  ===================
