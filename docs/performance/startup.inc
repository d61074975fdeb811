.. Written by `make -C benchmarks docs`.

*Not measured.*
