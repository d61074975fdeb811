.. Written by `make -C benchmarks docs`.

===================  =========  ===================
Case                 With       Rows/s
===================  =========  ===================
a tenth is followed  pyamqprpc  7,180 (6,760–7,460)
all is followed      pyamqprpc  6,130 (5,830–6,250)
===================  =========  ===================
