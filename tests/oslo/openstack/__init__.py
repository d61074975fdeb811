"""Neutron, as it is on PyPI, on the stock driver and on ours."""
