.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   ===================  =========  ======================  ============
   Case                 With       Rows/s                  CPU µs a row
   ===================  =========  ======================  ============
   a tenth is followed  0.2.0      10,800 (9,760–11,400)   112
   a tenth is followed  pyamqprpc  19,500 (17,400–20,500)  77.5
   all is followed      0.2.0      10,400 (10,300–10,600)  126
   all is followed      pyamqprpc  17,100 (16,800–18,400)  99.5
   ===================  =========  ======================  ============
