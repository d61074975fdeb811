.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   ==================  ===========  ===================
   Case                With         CPU ms
   ==================  ===========  ===================
   one row             no triggers  0.028 (0.026–0.031)
   one row             triggers     0.055 (0.051–0.058)
   one row, quiet      no triggers  0.032 (0.031–0.032)
   one row, quiet      triggers     0.042 (0.041–0.043)
   10,000 rows         no triggers  7.91 (7.61–8.20)
   10,000 rows         triggers     104 (103–105)
   10,000 rows, quiet  no triggers  8.17 (7.96–8.37)
   10,000 rows, quiet  triggers     37.4 (37.3–37.5)
   a parent of 10,000  no triggers  0.029
   a parent of 10,000  triggers     0.056 (0.054–0.057)
   ==================  ===========  ===================
