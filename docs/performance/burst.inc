.. Written by `make -C benchmarks docs`.

=========================  =========  ===============
Case                       With       Server grew, MB
=========================  =========  ===============
fifty 15 MB calls at once  pyamqprpc  640
fifty 15 MB calls at once  0.1.0      1,340
=========================  =========  ===============
