.. Written by `make -C benchmarks docs`.

.. table:: pyamqprpc 0.3.0, RabbitMQ 3.10.8, 2027-01-02

   ==========  ====================  ======================
   Case        With                  Commits/s
   ==========  ====================  ======================
   1 writer    no triggers           7,010 (6,990–7,040)
   1 writer    triggers              5,680 (5,560–5,800)
   1 writer    triggers and a relay  5,910 (5,230–6,590)
   16 writers  no triggers           29,000 (28,200–29,900)
   16 writers  triggers              20,400 (20,300–20,500)
   16 writers  triggers and a relay  11,900
   ==========  ====================  ======================
