.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   ===========  ==========  ===================  ======
   Case         With        Seconds              Ids/s
   ===========  ==========  ===================  ======
   1,000 ids    bare binds  0.087 (0.082–0.093)  11,500
   1,000 ids    pyamqprpc   0.104 (0.101–0.106)  9,650
   10,000 ids   bare binds  0.935 (0.913–0.958)  10,700
   10,000 ids   pyamqprpc   0.996 (0.952–1.04)   10,100
   100,000 ids  bare binds  8.51                 11,800
   100,000 ids  pyamqprpc   10.8                 9,220
   ===========  ==========  ===================  ======
