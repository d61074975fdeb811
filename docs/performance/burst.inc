.. Written by `make -C benchmarks docs`.

=========================  =========  ===================
Case                       With       Server grew, MB
=========================  =========  ===================
fifty 15 MB calls at once  pyamqprpc  310 (294–326)
fifty 15 MB calls at once  0.1.0      1,230 (1,210–1,240)
=========================  =========  ===================
