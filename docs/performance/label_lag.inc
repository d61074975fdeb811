.. Written by `make -C benchmarks docs`.

============================  =========  ======  ================
Case                          With       p50 ms  p99 ms
============================  =========  ======  ================
an update on a host           pyamqprpc  1.14    2.48 (1.82–2.53)
a move to another host        pyamqprpc  5.51    8.73 (8.53–11.9)
snapshot of 50 among 100,000  pyamqprpc  0.152   4.03
============================  =========  ======  ================
