.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   ====================================  ====================  ======================
   Case                                  With                  µs
   ====================================  ====================  ======================
   get                                   pyamqprpc             2.89 (2.82–2.96)
   get                                   a dict of JSON texts  1.02 (0.995–1.03)
   snapshot of 10 of 20,000 by label     pyamqprpc             19.6 (19.5–19.8)
   snapshot of 10 of 20,000 by label     a dict of JSON texts  10.5 (10.4–10.5)
   snapshot of 5,000 of 20,000 by label  pyamqprpc             10,200 (8,320–12,000)
   snapshot of 5,000 of 20,000 by label  a dict of JSON texts  5,640 (5,230–6,050)
   get(fresh=True)                       pyamqprpc             954
   get(fresh=True)                       bare pika             255 (247–264)
   revisit, 1 worker                     pyamqprpc             9.09 (8.98–9.19)
   revisit, 1 worker                     queue.Queue           2.52 (2.47–2.57)
   revisit, 8 workers                    pyamqprpc             10.7 (10.6–10.7)
   revisit, 8 workers                    queue.Queue           6.98 (6.36–7.60)
   subscribe to 2,000 ids, for each      pyamqprpc             85.5 (82.2–88.8)
   subscribe to 2,000 ids, for each      bare pika             268 (263–273)
   600 bytes to on_change                pyamqprpc             37.1 (35.3–38.8)
   600 bytes to on_change                bare pika             43.4 (41.2–45.6)
   60 KB to on_change                    pyamqprpc             550 (546–554)
   60 KB to on_change                    bare pika             591 (586–595)
   1 MB to on_change                     pyamqprpc             14,000 (13,700–14,200)
   1 MB to on_change                     bare pika             14,500 (13,700–15,300)
   ====================================  ====================  ======================
