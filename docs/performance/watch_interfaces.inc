.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   ====================================  ====================  ======================
   Case                                  With                  µs
   ====================================  ====================  ======================
   get                                   pyamqprpc             2.94 (2.90–2.98)
   get                                   a dict of JSON texts  1.02
   snapshot of 10 of 20,000 by label     pyamqprpc             20.1 (19.8–20.4)
   snapshot of 10 of 20,000 by label     a dict of JSON texts  10.6 (10.4–10.8)
   snapshot of 5,000 of 20,000 by label  pyamqprpc             13,300 (11,900–14,600)
   snapshot of 5,000 of 20,000 by label  a dict of JSON texts  5,990 (5,520–6,450)
   get(fresh=True)                       pyamqprpc             983 (963–1,000)
   get(fresh=True)                       bare pika             255 (245–265)
   revisit, 1 worker                     pyamqprpc             9.16 (8.97–9.34)
   revisit, 1 worker                     queue.Queue           2.54 (2.50–2.57)
   revisit, 8 workers                    pyamqprpc             10.7 (10.4–11.0)
   revisit, 8 workers                    queue.Queue           7.99 (7.30–8.67)
   subscribe to 2,000 ids, for each      pyamqprpc             87.9 (86.9–88.9)
   subscribe to 2,000 ids, for each      bare pika             269 (265–273)
   600 bytes to on_change                pyamqprpc             39.0 (38.1–39.9)
   600 bytes to on_change                bare pika             45.2 (44.9–45.5)
   60 KB to on_change                    pyamqprpc             535 (531–539)
   60 KB to on_change                    bare pika             606 (604–608)
   1 MB to on_change                     pyamqprpc             17,100 (16,900–17,300)
   1 MB to on_change                     bare pika             13,300 (13,100–13,500)
   ====================================  ====================  ======================
