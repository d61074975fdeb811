.. Written by `make -C benchmarks docs`.

Take 10,000 agents that each use 50 of 200,000 resources, and
500 changes/s.

============  =========  ============  ============  ============  ===================
Estimate for  Queries/s  Deliveries/s  Source cores  Broker cores  Cores of all agents
============  =========  ============  ============  ============  ===================
pyamqprpc     0          1,220         0.200         1.05          1.33
polling       5,000      15,000        2.55          5.75          4.77
fanout        0          5,000,000     0.407         581           2,900
============  =========  ============  ============  ============  ===================

- The broker holds 500,000 bindings. If its cost per event keeps rising as it did from 100 to
  10,000 bindings, add 0.517 cores with direct routing, or
  0.136 with topic routing. With direct routing and a watch of
  everything, RabbitMQ 3.10 would need 32.6 more.
- If all agents reconnect at once, the source answers 14,800
  queries for 740,000 rows. At the rate of the largest resync above,
  the fleet is current after 70.1 s.
