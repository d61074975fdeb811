"""Contracts, errors by class, middleware and tracing."""
