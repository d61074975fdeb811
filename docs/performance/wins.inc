.. Written by `make -C benchmarks docs`.

=================  ============  ==============  ======  =====
Case               Figure        Winner          Theirs  Ours
=================  ============  ==============  ======  =====
1 thread           Calls/s       tutorial        2,860   1,730
1 thread           p99 ms        tutorial        0.463   0.846
1 thread           Calls/s       tutorial-tuned  2,810   1,730
1 thread           p99 ms        tutorial-tuned  0.474   0.846
100 KB, 8 threads  Calls/s       tutorial-tuned  1,010   799
5 MB, 1 thread     Calls/s       nameko          14.7    12.8
5 MB, 1 thread     p99 ms        nameko          71.1    88.1
5 MB, 1 thread     Calls/s       aio-pika        17.0    12.8
5 MB, 1 thread     p99 ms        aio-pika        60.1    88.1
5 MB, 1 thread     Calls/s       tutorial-tuned  20.7    12.8
5 MB, 1 thread     p99 ms        tutorial-tuned  50.3    88.1
5 MB, 1 thread     Calls/s       per-call        16.1    12.8
5 MB, 1 thread     p99 ms        per-call        64.6    88.1
idle               Broker cores  fanout          0.005   0.007
=================  ============  ==============  ======  =====
