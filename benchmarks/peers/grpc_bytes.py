"""The peer "grpc" with a field of bytes."""

from .grpc_peer import THREAD_SAFE, connect, messages, serve

__all__ = ["THREAD_SAFE", "connect", "convert", "serve"]


def convert(value):
    return messages.Value(data=value.encode())
