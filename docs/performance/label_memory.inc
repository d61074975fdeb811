.. Written by `make -C benchmarks docs`.

=========================  =========  =========================  =============
Case                       With       Bytes an id with no label  More with one
=========================  =========  =========================  =============
a value for each id        pyamqprpc  507                        122
50 ids to a label's value  pyamqprpc  508                        151
=========================  =========  =========================  =============
