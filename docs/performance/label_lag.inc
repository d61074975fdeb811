.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   ============================  =========  ======  ================
   Case                          With       p50 ms  p99 ms
   ============================  =========  ======  ================
   an update on a host           pyamqprpc  1.01    1.44 (1.34–1.54)
   a move to another host        pyamqprpc  4.22    6.36 (5.75–6.96)
   snapshot of 50 among 100,000  pyamqprpc  0.022   0.041
   ============================  =========  ======  ================
