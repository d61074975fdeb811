.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   ===========  ==============  ===================
   Case         With            Seconds
   ===========  ==============  ===================
   3 servers    pyamqprpc       0.052 (0.052–0.053)
   3 servers    a call to each  0.002 (0.002–0.003)
   200 servers  pyamqprpc       0.062 (0.061–0.063)
   200 servers  a call to each  0.065 (0.063–0.067)
   ===========  ==============  ===================
