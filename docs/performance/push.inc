.. Written by `make -C benchmarks docs`.

========  =========  =========  ============  ============  ============  ============
Case      With       Queries/s  Deliveries/s  Agents cores  Source cores  Broker cores
========  =========  =========  ============  ============  ============  ============
idle      pyamqprpc  0          0             0.015         0             0.013
idle      polling    50.2       150           0.062         0.030         0.070
idle      fanout     0          0             0.018         0.007         0.007
changing  pyamqprpc  0          122           0.050         0.028         0.123
changing  polling    50.1       150           0.057         0.030         0.062
changing  fanout     0          5,000         3.44          0.046         0.706
========  =========  =========  ============  ============  ============  ============
