.. Written by `make -C benchmarks docs`.

============================  =========  =======  ===============  ===============
Case                          With       Items/s  Server grew, MB  Reader grew, MB
============================  =========  =======  ===============  ===============
small items                   pyamqprpc  363,000  1.54             4.06
200,000 ports                 pyamqprpc  84,800   1.94             3.90
200,000 ports, reader pauses  pyamqprpc  72,600   1.90             4.10
============================  =========  =======  ===============  ===============
