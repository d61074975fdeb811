.. Written by `make -C benchmarks docs`.

=======================  ============  ==============  ======  =====
Case                     Figure        Winner          Theirs  Ours
=======================  ============  ==============  ======  =====
1 thread                 Calls/s       tutorial        1,680   1,120
1 thread                 p99 ms        tutorial        0.855   1.57
1 thread                 Calls/s       tutorial-tuned  1,740   1,120
1 thread                 p99 ms        tutorial-tuned  0.751   1.57
100 records, 8 threads   Calls/s       tutorial-tuned  559     524
100 records, 8 threads   Calls/s       grpc            1,850   524
100 records, 8 threads   p99 ms        grpc            8.28    36.0
5,000 records, 1 thread  Calls/s       grpc            35.8    8.14
5,000 records, 1 thread  p99 ms        grpc            29.8    134
idle                     Deliveries/s  fanout          0       10.00
idle                     Broker cores  fanout          0.012   0.021
=======================  ============  ==============  ======  =====
