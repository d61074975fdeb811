.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   =================================  =========  =========  ==================  =============
   Case                               With       Offered/s  Answered in time/s  % of capacity
   =================================  =========  =========  ==================  =============
   0.5 times capacity, 250 ms a call  pyamqprpc  16.0       15.5                48.4
   0.5 times capacity, 250 ms a call  oslo       16.0       15.5                48.4
   1 times capacity, 250 ms a call    pyamqprpc  32.0       31.5                98.4
   1 times capacity, 250 ms a call    oslo       32.0       31.5                98.4
   2 times capacity, 250 ms a call    pyamqprpc  64.0       32.0                100
   2 times capacity, 250 ms a call    oslo       64.0       0                   0
   10 times capacity, 250 ms a call   pyamqprpc  320        32.0                100
   10 times capacity, 250 ms a call   oslo       320        0                   0
   2 times capacity, 50 ms a call     pyamqprpc  320        158                 98.8
   2 times capacity, 50 ms a call     oslo       320        0                   0
   =================================  =========  =========  ==================  =============
