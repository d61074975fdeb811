"""The test suite. docs/contributing.rst says how to run it."""
