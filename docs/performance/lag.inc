.. Written by `make -C benchmarks docs`.

========  =========  ======  ===================
Case      With       p50 ms  p99 ms
========  =========  ======  ===================
changing  pyamqprpc  1.24    3.47 (2.92–3.48)
changing  polling    982     1,980 (1,970–1,980)
changing  fanout     1,670   3,680 (3,420–4,340)
========  =========  ======  ===================
