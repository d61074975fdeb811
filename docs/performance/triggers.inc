.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   ==================  ===========  ===================
   Case                With         CPU ms
   ==================  ===========  ===================
   one row             no triggers  0.025 (0.025–0.026)
   one row             triggers     0.042
   one row, quiet      no triggers  0.026 (0.025–0.026)
   one row, quiet      triggers     0.033 (0.032–0.034)
   10,000 rows         no triggers  31.6 (31.5–31.7)
   10,000 rows         triggers     107 (100–113)
   10,000 rows, quiet  no triggers  40.5 (32.4–48.6)
   10,000 rows, quiet  triggers     54.9 (50.4–59.4)
   a parent of 10,000  no triggers  0.024 (0.024–0.025)
   a parent of 10,000  triggers     0.041 (0.040–0.041)
   ==================  ===========  ===================
