.. Written by `make -C benchmarks docs`.

=====================================================================  =========================  ==============  =============
Figure                                                                 Measured                   Must reach      Aim
=====================================================================  =========================  ==============  =============
Calls/s at 64 threads, times oslo                                      10.2 (9.65–10.5)           ≥ 8: met        ≥ 12: MISSED
Calls/s at 64 threads, times nameko                                    8.23 (8.21–8.71)           ≥ 6: met
Calls/s at 64 threads, times aio-pika                                  5.34 (4.91–5.76)           ≥ 4: met
Calls/s at 64 threads, times tutorial                                  4.10 (3.61–4.16)           ≥ 2: met
Calls/s at 64 threads, times tutorial-tuned                            2.61 (2.54–3.17)
Calls/s at 64 threads, times per-call                                  21.9 (20.6–25.0)           ≥ 10: met
Calls/s at 1 thread, times oslo                                        2.06 (2.04–2.17)           ≥ 2.2: MISSED
Calls/s at 1 thread, times aio-pika                                    1.54 (1.47–1.58)           ≥ 1.5: met
Calls/s at 1 thread, times tutorial                                    0.618 (0.604–0.657)                        ≥ 1: MISSED
Calls/s at 200 bytes, 64 threads and a context, times oslo             9.56 (9.42–9.62)           ≥ 10.5: MISSED  ≥ 15: MISSED
The same on RabbitMQ 4.3                                               10.4 (10.3–10.7)           ≥ 10.5: MISSED  ≥ 15: MISSED
Calls/s at 3 records, 64 threads and a context, times oslo             7.95 (7.84–8.23)           ≥ 8: MISSED     ≥ 12: MISSED
The same on RabbitMQ 4.3                                               8.98 (7.77–9.07)           ≥ 8: met        ≥ 12: MISSED
Calls/s at 3 records, 64 threads and a context, times aio-pika         4.44 (4.37–4.59)           ≥ 4: met        ≥ 6: MISSED
The same on RabbitMQ 4.3                                               4.69 (4.53–4.73)           ≥ 4: met        ≥ 6: MISSED
Calls/s at 100 records, 8 threads and a context, times oslo            2.40 (2.35–2.49)           ≥ 2: met        ≥ 4: MISSED
The same on RabbitMQ 4.3                                               2.92 (2.83–2.93)           ≥ 2: met        ≥ 4: MISSED
Calls/s at 100 records, 8 threads and a context, times aio-pika        1.56 (1.34–1.60)           ≥ 1.25: met     ≥ 2.5: MISSED
The same on RabbitMQ 4.3                                               1.81 (1.79–1.83)           ≥ 1.25: met     ≥ 2.5: MISSED
Calls/s at 100 records, 8 threads and a context, times tutorial-tuned  1.13 (1.08–1.13)           ≥ 1.1: met      ≥ 2: MISSED
The same on RabbitMQ 4.3                                               1.31 (1.26–1.42)           ≥ 1.1: met      ≥ 2: MISSED
Calls/s at 5,000 records, 1 thread and a context, times oslo           1.76 (1.75–1.95)           ≥ 1.4: met      ≥ 3: MISSED
The same on RabbitMQ 4.3                                               1.79 (1.71–2.11)           ≥ 1.4: met      ≥ 3: MISSED
Calls/s at 5,000 records, 1 thread and a context, times aio-pika       1.30 (1.17–1.36)           ≥ 1: met        ≥ 2: MISSED
The same on RabbitMQ 4.3                                               1.28 (1.25–1.45)           ≥ 1: met        ≥ 2: MISSED
Plain calls/s, times release 0.1.0                                     1.02 (0.946–1.18)          ≥ 0.97: met
Calls/s at 200 bytes, 64 threads, middleware, times plain              0.892 (0.760–1.02)         ≥ 0.85: met
Calls/s at 3 records, 64 threads, typed, times plain                   0.677 (0.582–0.738)        ≥ 0.6: met
The same on RabbitMQ 4.3, with a context                               0.707 (0.697–0.783)        ≥ 0.6: met
p99 at 64 threads, oslo's over ours                                    9.48 (9.28–13.0)           ≥ 6: met        ≥ 10: MISSED
Calls/s on 3 nodes, times 1 node                                       1.01 (0.959–1.06)          ≥ 0.9: met
Calls/s at 640 threads, times 64                                       0.996 (0.952–1.04)         ≥ 0.7: met
Calls/s at 10,000 futures, times 64                                    0.725 (0.703–0.747)        ≥ 0.7: met
Bytes per pending call                                                 3,430 (3,430–3,440)        < 4000: met
Calls/s at 100 KB, 8 threads, times oslo                               2.48 (2.42–2.53)           ≥ 1: met
Calls/s at 5 MB, 1 thread, times oslo                                  1.92 (1.71–2.13)           ≥ 1: met
Idle bus, % of a core                                                  0.016 (0.014–0.017)        < 0.2: met
Calls/s of our oslo driver at 64 threads, times the stock one          5.18 (4.92–5.21)           ≥ 4.5: met      ≥ 6: MISSED
Calls/s of our oslo driver at 1 thread, times the stock one            2.05 (2.05–2.10)           ≥ 1.7: met      ≥ 2.5: MISSED
% of capacity in time at 2 times capacity, 250 ms a call               100                        ≥ 80: met
% of capacity in time at 10 times capacity, 250 ms a call              91.7                       ≥ 80: met
% of capacity in time at 2 times capacity, 50 ms a call                98.3                       ≥ 80: met
Small items/s in a stream                                              326,000 (322,000–329,000)  ≥ 100000: met
Growth of a stream's server, MB                                        1.95 (1.93–1.96)           < 20: met
Growth of a stream's reader, MB                                        3.58 (3.23–3.93)           < 20: met
Seconds to gather from 200 servers                                     0.121 (0.108–0.133)        < 1: met
Connect, serve, call and close on memory://, ms                        7.11 (6.61–7.60)           < 20: met
Source queries/s when idle                                             0                          = 0: met
Events that reach agents, times those needed                           1.00                       = 1: met
Commit to on_change, p99 in ms                                         3.06 (2.63–3.48)           < 20: met
Events/s, direct, 100 bindings                                         20,000 (19,900–20,200)     ≥ 10000: met
Events/s, direct, 10,000 bindings                                      20,700 (20,400–20,900)     ≥ 10000: met
Events/s, topic, 100 bindings                                          15,800 (15,300–16,300)     ≥ 10000: met
Events/s, topic, 10,000 bindings                                       15,200 (15,000–15,500)     ≥ 10000: met
Events/s of 600-byte records, times 0.1.0                              1.05 (1.00–1.09)           ≥ 2: MISSED
CPU time to sync 100,000 of them, times 0.1.0                          0.634 (0.598–0.670)        ≤ 0.5: MISSED
Commit to on_change by label, an update on a host, p99 in ms           3.06 (2.63–3.49)           < 20: met
Commit to on_change by label, a move to another host, p99 in ms        9.51 (9.44–9.58)           < 20: met
Events/s, direct, two labels, 20,000 bindings                          9,410 (9,260–9,550)        ≥ 6000: met
Events/s, topic, two labels, 20,000 bindings                           5,660 (5,560–5,750)        ≥ 6000: MISSED
A snapshot of 50 among 100,000, median in ms                           0.158                      < 1: met
Bytes more for an id's label, a value for each id                      122                        ≤ 300: met
Bytes more for an id's label, 50 ids to a label's value                151                        ≤ 300: met
Time to resync 1,000 ids, times bare binds                             1.05 (1.02–1.08)           ≤ 1.5: met
Time to resync 10,000 ids, times bare binds                            1.13 (1.12–1.14)           ≤ 1.5: met
Time to resync 100,000 ids, times bare binds                           1.12                       ≤ 1.5: met
Resync of 1,000 ids, link cut, times (2.5 first syncs + 3 s)           0.448 (0.308–0.588)        ≤ 1: met
Resync of 10,000 ids, link cut, times (2.5 first syncs + 3 s)          0.461 (0.431–0.491)        ≤ 1: met
Resync of 100,000 ids, link cut, times (2.5 first syncs + 3 s)         0.619                      ≤ 1: met
Commit to on_change through a relay, p99 in ms                         107 (105–109)              < 200: met
Rows/s through a relay, a tenth is followed                            6,840 (6,820–6,860)        ≥ 5000: met
Rows/s through a relay, all is followed                                5,860 (5,710–6,010)        ≥ 5000: met
Commits/s of 1 writer with triggers, times without                     0.813 (0.801–0.826)        ≥ 0.6: met
Commits/s of 16 writers with triggers, times without                   0.707 (0.693–0.721)        ≥ 0.6: met
A relay's peak memory in a backlog, times its early                    1.01                       ≤ 1.1: met
Calls/s on Qpid at 1 thread, times per-call                            3.41 (3.01–3.80)
Calls/s on Qpid at 64 threads, times per-call                          16.4 (15.9–17.0)
=====================================================================  =========================  ==============  =============
