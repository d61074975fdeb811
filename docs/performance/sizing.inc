.. Written by `make -C benchmarks docs`.

Take 10,000 agents that each use 50 of 200,000 resources, and
500 changes/s.

============  =========  ============  ============  ============  ===================
Estimate for  Queries/s  Deliveries/s  Source cores  Broker cores  Cores of all agents
============  =========  ============  ============  ============  ===================
pyamqprpc     0          2,250         0.210         2.15          2.06
polling       5,000      15,100        2.41          7.00          5.22
fanout        0          5,000,000     0.312         472           2,090
============  =========  ============  ============  ============  ===================

- Of pyamqprpc's deliveries, 1,000 a second are markers, which take
  0.175 of the broker's cores. Both fall in step with a longer ``heartbeat``.
- The broker holds 500,000 bindings. If its cost per event keeps rising as it did from 100 to
  10,000 bindings, add 0.012 cores with direct routing, or
  0.093 with topic routing.
- If all agents reconnect at once, the source answers 14,700
  queries for 735,000 rows. At the rate of the largest resync above,
  the fleet is current after 54.2 s.
