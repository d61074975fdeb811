"""Devices, and the sites where they stand."""
