.. Written by `make -C benchmarks docs`.

=======================  ============  ==============  ======  =====
Case                     Figure        Winner          Theirs  Ours
=======================  ============  ==============  ======  =====
1 thread                 Calls/s       tutorial        1,740   1,080
1 thread                 p99 ms        tutorial        0.739   1.69
1 thread                 Calls/s       tutorial-tuned  1,790   1,080
1 thread                 p99 ms        tutorial-tuned  0.709   1.69
100 records, 8 threads   Calls/s       grpc            1,630   688
100 records, 8 threads   p99 ms        grpc            9.13    20.0
5,000 records, 1 thread  Calls/s       grpc            34.0    8.87
5,000 records, 1 thread  p99 ms        grpc            28.6    115
5 MB, 1 thread           Calls/s       tutorial-tuned  15.2    14.7
5 MB, 1 thread           p99 ms        tutorial-tuned  80.4    88.2
5 MB, 1 thread           Calls/s       per-call        15.7    14.7
5 MB, 1 thread           p99 ms        per-call        70.8    88.2
idle                     Deliveries/s  fanout          0       10.00
idle                     Broker cores  fanout          0.013   0.022
changing                 Agents cores  polling         0.059   0.061
changing                 Source cores  polling         0.021   0.029
=======================  ============  ==============  ======  =====
