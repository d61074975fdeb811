.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   ====  =========  ===========
   Case  With       % of a core
   ====  =========  ===========
   idle  pyamqprpc  0.012
   ====  =========  ===========
