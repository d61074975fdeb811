.. Written by `make -C benchmarks docs`.

=========================  =========  =========================  =============
Case                       With       Bytes an id with no label  More with one
=========================  =========  =========================  =============
a value for each id        pyamqprpc  488                        142
50 ids to a label's value  pyamqprpc  501                        137
=========================  =========  =========================  =============
