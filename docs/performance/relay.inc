.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   ===================  =========  ======================  ============
   Case                 With       Rows/s                  CPU µs a row
   ===================  =========  ======================  ============
   a tenth is followed  0.2.0      11,800 (11,000–12,100)  101
   a tenth is followed  pyamqprpc  19,500 (16,900–21,100)  78.5
   all is followed      0.2.0      9,710 (8,240–10,100)    134
   all is followed      pyamqprpc  15,200 (13,500–16,800)  114
   ===================  =========  ======================  ============
