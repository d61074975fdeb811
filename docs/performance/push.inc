.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   ========  =========  =========  ============  ============  ============  ============
   Case      With       Queries/s  Deliveries/s  Agents cores  Source cores  Broker cores
   ========  =========  =========  ============  ============  ============  ============
   idle      pyamqprpc  0          10.00         0.015         0             0.019
   idle      polling    50.0       151           0.050         0.022         0.070
   idle      fanout     0          0             0.030         0.005         0.010
   changing  pyamqprpc  0          135           0.066         0.021         0.044
   changing  polling    50.3       149           0.072         0.038         0.068
   changing  fanout     0          5,000         2.12          0.036         0.481
   ========  =========  =========  ============  ============  ============  ============
