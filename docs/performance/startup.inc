.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   ========================  =========  ================
   Case                      With       Best of 3, ms
   ========================  =========  ================
   nothing                   Python     11.5 (11.3–11.7)
   import, ready to connect  pyamqprpc  135 (131–139)
   import, ready to connect  bare pika  59.7 (59.4–60.1)
   import, ready to connect  grpc       57.3 (56.3–58.4)
   import, ready to connect  aio-pika   88.7 (88.5–88.8)
   import, ready to connect  oslo       258 (253–263)
   the command --help        pyamqprpc  144 (143–145)
   the command call          pyamqprpc  156 (154–158)
   ========================  =========  ================
