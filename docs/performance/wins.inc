.. Written by `make -C benchmarks docs`.

=================  ============  ==============  ======  =====
Case               Figure        Winner          Theirs  Ours
=================  ============  ==============  ======  =====
1 thread           Calls/s       tutorial        2,790   1,840
1 thread           p99 ms        tutorial        0.471   0.812
1 thread           Calls/s       tutorial-tuned  2,810   1,840
1 thread           p99 ms        tutorial-tuned  0.484   0.812
100 KB, 8 threads  Calls/s       tutorial-tuned  1,020   785
5 MB, 1 thread     Calls/s       nameko          14.9    12.6
5 MB, 1 thread     Calls/s       aio-pika        19.1    12.6
5 MB, 1 thread     p99 ms        aio-pika        57.0    84.3
5 MB, 1 thread     Calls/s       tutorial-tuned  20.6    12.6
5 MB, 1 thread     p99 ms        tutorial-tuned  50.1    84.3
5 MB, 1 thread     Calls/s       per-call        15.5    12.6
5 MB, 1 thread     p99 ms        per-call        82.5    84.3
idle               Broker cores  fanout          0.007   0.013
changing           Broker cores  polling         0.062   0.123
=================  ============  ==============  ======  =====
