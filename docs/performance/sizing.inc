.. Written by `make -C benchmarks docs`.

Take 10,000 agents that each use 50 of 200,000 resources, and
500 changes/s.

============  =========  ============  ============  ============  ===================
Estimate for  Queries/s  Deliveries/s  Source cores  Broker cores  Cores of all agents
============  =========  ============  ============  ============  ===================
pyamqprpc     0          1,220         0.275         2.35          1.85
polling       5,020      15,000        3.00          7.00          6.25
fanout        0          5,000,000     0.393         699           3,420
============  =========  ============  ============  ============  ===================

- The broker holds 500,000 bindings. If its cost per event keeps rising as it did from 100 to
  10,000 bindings, add 32.0 cores with direct routing, or
  0.147 with topic routing.
- If all agents reconnect at once, the source answers 15,600
  queries for 780,000 rows. At the rate of the largest resync above,
  the fleet is current after 76.2 s.
