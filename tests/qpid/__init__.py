"""Running the suite on Apache Qpid Broker-J, and the tests of what is particular to it."""
