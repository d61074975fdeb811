.. Written by `make -C benchmarks docs`.

.. image:: /performance/plot.svg
   :alt: Bar charts of call rates and latency for each library, and of the load of each style
