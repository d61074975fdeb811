"""pyamqprpc beside its peers. docs/performance.rst gives the method and the figures."""
