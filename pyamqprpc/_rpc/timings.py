"""The waits and bounds of calling and serving."""

from dataclasses import dataclass


@dataclass
class CallTimings:
    # Calling
    max_pending_bytes: int = 64 * 2**20
    resend_after: float = 0.2  # for a request that found no queue, or that a queue refused
    lost_reply_wait: float = 2.0  # how long to wait for a reply that may have been lost
    reconnect_grace: float = 30.0  # after our own reconnect, servers may be on their way back too

    # Serving
    give_back_after: float = 0.25  # how long a request waits for a worker before others may have it
    suspect_gap: float = 0.25  # between sending back two requests that may crash their server
    rebind_every: float = 300.0  # oslo's callers remake a deleted exchange and tell nobody
    stuck_after: float = 300.0  # a ping fails once no worker has made progress for this long
    unreceivable_pause: float = 600.0  # how long to leave a queue whose next message is too large

    # Streams
    stream_lease: float = 20.0  # either end gives the other up after this long a silence
