.. Written by `make -C benchmarks docs`.

===================  =========  ===================
Case                 With       Rows/s
===================  =========  ===================
a tenth is followed  pyamqprpc  6,840 (6,820–6,860)
all is followed      pyamqprpc  5,860 (5,710–6,010)
===================  =========  ===================
