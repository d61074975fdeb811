.. Written by `make -C benchmarks docs`.

============================================  ======================  ===============  ============
Figure                                        Measured                Must reach       Aim
============================================  ======================  ===============  ============
Calls/s at 64 threads, times oslo             10.6 (9.81–10.7)        ≥ 8: met         ≥ 12: MISSED
Calls/s at 64 threads, times nameko           8.83 (8.75–9.08)        ≥ 6: met
Calls/s at 64 threads, times aio-pika         4.96 (4.70–5.36)        ≥ 4: met
Calls/s at 64 threads, times tutorial         3.34 (3.14–3.85)        ≥ 2: met
Calls/s at 64 threads, times tutorial-tuned   2.19 (2.07–2.50)
Calls/s at 64 threads, times per-call         24.1 (23.3–27.3)        ≥ 10: met
Calls/s at 1 thread, times oslo               3.45 (3.25–3.58)        ≥ 2.2: met
Calls/s at 1 thread, times aio-pika           2.27 (2.13–2.35)        ≥ 1.5: met
Calls/s at 1 thread, times tutorial           0.645 (0.636–0.672)                      ≥ 1: MISSED
p99 at 64 threads, oslo's over ours           8.84 (8.59–9.16)        ≥ 6: met         ≥ 10: MISSED
Calls/s on 3 nodes, times 1 node              1.00 (0.947–1.02)       ≥ 0.9: met
Calls/s at 640 threads, times 64              1.08 (1.07–1.09)        ≥ 0.7: met
Calls/s at 10,000 futures, times 64           1.12 (1.09–1.14)        ≥ 0.7: met
Bytes per pending call                        3,050 (3,020–3,060)     < 4000: met
Calls/s at 100 KB, 8 threads, times oslo      2.01 (1.94–2.05)        ≥ 1: met
Calls/s at 5 MB, 1 thread, times oslo         1.07 (1.06–1.09)        ≥ 1: met
Idle bus, % of a core                         0.010 (0.009–0.010)     < 0.2: met
Source queries/s when idle                    0                       = 0: met
Events that reach agents, times those needed  1.00                    = 1: met
Commit to on_change, p99 in ms                4.22 (4.08–5.20)        < 20: met
Events/s, direct, 100 bindings                20,000 (19,800–20,000)  ≥ 10000: met
Events/s, direct, 10,000 bindings             794 (731–800)           ≥ 10000: MISSED
Events/s, topic, 100 bindings                 20,200 (19,800–20,300)  ≥ 10000: met
Events/s, topic, 10,000 bindings              18,200 (17,800–18,700)  ≥ 10000: met
Time to resync 1,000 ids, times bare binds    1.11 (1.03–1.12)        ≤ 1.5: met
Time to resync 10,000 ids, times bare binds   1.04 (1.03–1.06)        ≤ 1.5: met
Time to resync 100,000 ids, times bare binds  1.11                    ≤ 1.5: met
============================================  ======================  ===============  ============
