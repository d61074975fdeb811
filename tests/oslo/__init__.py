"""The driver for oslo.messaging."""
