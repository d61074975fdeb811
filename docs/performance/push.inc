.. Written by `make -C benchmarks docs`.

========  =========  =========  ============  ============  ============  ============
Case      With       Queries/s  Deliveries/s  Agents cores  Source cores  Broker cores
========  =========  =========  ============  ============  ============  ============
idle      pyamqprpc  0          0             0.010         0             0.007
idle      polling    50.0       150           0.047         0.025         0.057
idle      fanout     0          0             0.013         0.003         0.005
changing  pyamqprpc  0          122           0.043         0.020         0.038
changing  polling    50.2       151           0.049         0.030         0.053
changing  fanout     0          5,000         2.91          0.043         0.585
========  =========  =========  ============  ============  ============  ============
