.. Written by `make -C benchmarks docs`.

============================================  ======================  ============  ============
Figure                                        Measured                Must reach    Aim
============================================  ======================  ============  ============
Calls/s at 64 threads, times oslo             10.6 (10.1–11.6)        ≥ 8: met      ≥ 12: MISSED
Calls/s at 64 threads, times nameko           10.0 (10.00–10.8)       ≥ 6: met
Calls/s at 64 threads, times aio-pika         6.19 (5.28–6.74)        ≥ 4: met
Calls/s at 64 threads, times tutorial         3.55 (3.40–3.99)        ≥ 2: met
Calls/s at 64 threads, times tutorial-tuned   2.51 (2.40–2.82)
Calls/s at 64 threads, times per-call         22.2 (21.6–22.6)        ≥ 10: met
Calls/s at 1 thread, times oslo               3.20 (3.17–3.36)        ≥ 2.2: met
Calls/s at 1 thread, times aio-pika           2.08 (2.01–2.24)        ≥ 1.5: met
Calls/s at 1 thread, times tutorial           0.636 (0.587–0.664)                   ≥ 1: MISSED
p99 at 64 threads, oslo's over ours           8.58 (8.52–10.7)        ≥ 6: met      ≥ 10: MISSED
Calls/s on 3 nodes, times 1 node              1.00 (0.994–1.01)       ≥ 0.9: met
Calls/s at 640 threads, times 64              1.01 (0.964–1.10)       ≥ 0.7: met
Calls/s at 10,000 futures, times 64           1.08 (1.05–1.10)        ≥ 0.7: met
Bytes per pending call                        3,030 (3,010–3,070)     < 4000: met
Calls/s at 100 KB, 8 threads, times oslo      2.04 (2.02–2.05)        ≥ 1: met
Calls/s at 5 MB, 1 thread, times oslo         1.10 (1.05–1.10)        ≥ 1: met
Idle bus, % of a core                         0.008 (0.008–0.010)     < 0.2: met
Source queries/s when idle                    0                       = 0: met
Events that reach agents, times those needed  1.00                    = 1: met
Commit to on_change, p99 in ms                3.47 (2.92–3.48)        < 20: met
Events/s, direct, 100 bindings                29,200 (28,000–29,900)  ≥ 10000: met
Events/s, direct, 10,000 bindings             18,400 (18,300–19,900)  ≥ 10000: met
Events/s, topic, 100 bindings                 19,900 (19,700–20,700)  ≥ 10000: met
Events/s, topic, 10,000 bindings              19,000 (18,700–19,200)  ≥ 10000: met
Time to resync 1,000 ids, times bare binds    1.26 (1.08–1.29)        ≤ 1.5: met
Time to resync 10,000 ids, times bare binds   1.11 (1.08–1.13)        ≤ 1.5: met
Time to resync 100,000 ids, times bare binds  1.08                    ≤ 1.5: met
============================================  ======================  ============  ============
