.. Written by `make -C benchmarks docs`.

=====================================================================  ======================  ==============  =============
Figure                                                                 Measured                Must reach      Aim
=====================================================================  ======================  ==============  =============
Calls/s at 64 threads, times oslo                                      8.61 (7.70–9.28)        ≥ 8: met        ≥ 12: MISSED
Calls/s at 64 threads, times nameko                                    7.93 (7.11–7.94)        ≥ 6: met
Calls/s at 64 threads, times aio-pika                                  4.77 (4.71–4.99)        ≥ 4: met
Calls/s at 64 threads, times tutorial                                  3.43 (3.33–3.59)        ≥ 2: met
Calls/s at 64 threads, times tutorial-tuned                            2.53 (2.36–2.59)
Calls/s at 64 threads, times per-call                                  18.0 (17.3–18.7)        ≥ 10: met
Calls/s at 1 thread, times oslo                                        2.14 (2.14–2.41)        ≥ 2.2: MISSED
Calls/s at 1 thread, times aio-pika                                    1.61 (1.44–1.67)        ≥ 1.5: met
Calls/s at 1 thread, times tutorial                                    0.644 (0.634–0.665)                     ≥ 1: MISSED
Calls/s at 200 bytes, 64 threads and a context, times oslo             8.24 (7.92–8.72)        ≥ 10.5: MISSED  ≥ 15: MISSED
Calls/s at 3 records, 64 threads and a context, times oslo             6.58 (6.31–6.80)        ≥ 8: MISSED     ≥ 12: MISSED
Calls/s at 3 records, 64 threads and a context, times aio-pika         3.95 (3.69–4.14)        ≥ 4: MISSED     ≥ 6: MISSED
Calls/s at 100 records, 8 threads and a context, times oslo            2.03 (1.91–2.05)        ≥ 2: met        ≥ 4: MISSED
Calls/s at 100 records, 8 threads and a context, times aio-pika        1.21 (1.05–1.22)        ≥ 1.25: MISSED  ≥ 2.5: MISSED
Calls/s at 100 records, 8 threads and a context, times tutorial-tuned  0.856 (0.798–0.981)     ≥ 1.1: MISSED   ≥ 2: MISSED
Calls/s at 5,000 records, 1 thread and a context, times oslo           1.67 (1.58–1.87)        ≥ 1.4: met      ≥ 3: MISSED
Calls/s at 5,000 records, 1 thread and a context, times aio-pika       1.29 (1.20–1.69)        ≥ 1: met        ≥ 2: MISSED
Plain calls/s, times release 0.1.0                                     0.965 (0.953–1.01)      ≥ 0.97: MISSED
Calls/s at 3 records, 64 threads, typed, times plain                   0.499 (0.477–0.516)     ≥ 0.6: MISSED
Calls/s at 200 bytes, 64 threads, middleware, times plain              0.971 (0.861–1.01)      ≥ 0.85: met
p99 at 64 threads, oslo's over ours                                    8.35 (5.82–8.42)        ≥ 6: met        ≥ 10: MISSED
Calls/s on 3 nodes, times 1 node                                       0.991 (0.963–1.02)      ≥ 0.9: met
Calls/s at 640 threads, times 64                                       0.994 (0.973–1.02)      ≥ 0.7: met
Calls/s at 10,000 futures, times 64                                    0.674 (0.631–0.718)     ≥ 0.7: MISSED
Bytes per pending call                                                 3,410 (3,410–3,420)     < 4000: met
Calls/s at 100 KB, 8 threads, times oslo                               2.61 (2.49–2.73)        ≥ 1: met
Calls/s at 5 MB, 1 thread, times oslo                                  2.00 (1.95–2.04)        ≥ 1: met
Idle bus, % of a core                                                  0.016 (0.014–0.017)     < 0.2: met
Calls/s of our oslo driver at 64 threads, times the stock one          5.98 (5.53–6.13)        ≥ 4.5: met      ≥ 6: MISSED
Calls/s of our oslo driver at 1 thread, times the stock one            2.03 (1.96–2.19)        ≥ 1.7: met      ≥ 2.5: MISSED
% of capacity in time at 2 times capacity, 250 ms a call               100                     ≥ 80: met
% of capacity in time at 10 times capacity, 250 ms a call              91.7                    ≥ 80: met
% of capacity in time at 2 times capacity, 50 ms a call                98.1                    ≥ 80: met
Small items/s in a stream                                              363,000                 ≥ 100000: met
Growth of a stream's server, MB                                        1.94                    < 20: met
Growth of a stream's reader, MB                                        4.10                    < 20: met
Seconds to gather from 200 servers                                     0.180                   < 1: met
Connect, serve, call and close on memory://, ms                        7.52 (6.66–7.68)        < 20: met
Source queries/s when idle                                             0                       = 0: met
Events that reach agents, times those needed                           1.00                    = 1: met
Commit to on_change, p99 in ms                                         3.25 (3.09–3.40)        < 20: met
Events/s, direct, 100 bindings                                         21,200 (19,900–22,500)  ≥ 10000: met
Events/s, direct, 10,000 bindings                                      20,000 (19,000–20,900)  ≥ 10000: met
Events/s, topic, 100 bindings                                          14,900 (14,500–15,200)  ≥ 10000: met
Events/s, topic, 10,000 bindings                                       14,000 (13,700–14,300)  ≥ 10000: met
Commit to on_change by label, an update on a host, p99 in ms           2.48 (1.82–2.53)        < 20: met
Commit to on_change by label, a move to another host, p99 in ms        8.73 (8.53–11.9)        < 20: met
Events/s, direct, two labels, 20,000 bindings                          9,150 (8,710–9,670)     ≥ 6000: met
Events/s, topic, two labels, 20,000 bindings                           5,910 (5,880–6,000)     ≥ 6000: MISSED
A snapshot of 50 among 100,000, median in ms                           0.152                   < 1: met
Bytes more for an id's label, a value for each id                      142                     ≤ 300: met
Bytes more for an id's label, 50 ids to a label's value                137                     ≤ 300: met
Time to resync 1,000 ids, times bare binds                             1.02 (0.961–1.08)       ≤ 1.5: met
Time to resync 10,000 ids, times bare binds                            1.16 (1.11–1.21)        ≤ 1.5: met
Time to resync 100,000 ids, times bare binds                           1.18                    ≤ 1.5: met
Resync of 1,000 ids, link cut, times (2.5 first syncs + 3 s)           0.563 (0.478–0.843)     ≤ 1: met
Resync of 10,000 ids, link cut, times (2.5 first syncs + 3 s)          0.391 (0.381–0.477)     ≤ 1: met
Resync of 100,000 ids, link cut, times (2.5 first syncs + 3 s)         0.701                   ≤ 1: met
Commit to on_change through a relay, p99 in ms                         107 (106–108)           < 200: met
Rows/s through a relay, a tenth is followed                            7,180 (6,760–7,460)     ≥ 5000: met
Rows/s through a relay, all is followed                                6,130 (5,830–6,250)     ≥ 5000: met
Commits/s of 1 writer with triggers, times without                     0.839 (0.817–0.843)     ≥ 0.6: met
Commits/s of 16 writers with triggers, times without                   0.724 (0.659–0.731)     ≥ 0.6: met
A relay's peak memory in a backlog, times its early                    1.01                    ≤ 1.1: met
=====================================================================  ======================  ==============  =============
