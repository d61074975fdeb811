.. Written by `make -C benchmarks docs`.

============================  =========  ======  ================
Case                          With       p50 ms  p99 ms
============================  =========  ======  ================
an update on a host           pyamqprpc  1.29    3.06 (2.63–3.49)
a move to another host        pyamqprpc  6.72    9.51 (9.44–9.58)
snapshot of 50 among 100,000  pyamqprpc  0.158   5.34
============================  =========  ======  ================
