.. Written by `make -C benchmarks docs`.

- ``python -m benchmarks`` on 2026-12-31 (calls, scale, payloads, cluster, idle, push, events, resync): 2 cores (Cortex-A78, aarch64), 24 GiB, Linux, Python 3.11.6, RabbitMQ 3.10.8, pyamqprpc 0.1.0, pika 1.5.2, oslo.messaging 18.4.0, nameko 2.14.1, aio-pika 10.2.1. Cores in use by other work: 0 (0–0.085).
