"""Calls and casts, in the wire format of oslo.messaging."""
