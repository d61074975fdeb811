.. Written by `make -C benchmarks docs`.

========  =========  =========  ============  ============  ============  ============
Case      With       Queries/s  Deliveries/s  Agents cores  Source cores  Broker cores
========  =========  =========  ============  ============  ============  ============
idle      pyamqprpc  0          10.00         0.017         0             0.021
idle      polling    50.0       150           0.075         0.035         0.102
idle      fanout     0          0             0.037         0.005         0.012
changing  pyamqprpc  0          135           0.061         0.029         0.051
changing  polling    51.5       154           0.086         0.045         0.083
changing  fanout     0          5,000         3.80          0.051         0.703
========  =========  =========  ============  ============  ============  ============
