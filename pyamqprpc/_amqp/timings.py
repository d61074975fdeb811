"""The waits and bounds of connecting, publishing and closing."""

from dataclasses import dataclass


@dataclass
class ConnectionTimings:
    # Connecting
    dial_head_start: float = 0.25  # how long one host is tried alone before the next joins it
    dial_tick: float = 0.02  # how often a dial looks at commands and timers
    dial_after_refusal: float = 2.0  # how long `connect` waits for other hosts once one refuses
    secrets_wait: float = 10.0  # how long a dial waits for the function that gives the URL
    stable_connection: float = 1.0  # a connection that ends sooner counts as a failed attempt
    max_reconnect_backoff: float = 5.0
    limit_patience: float = 1.0  # how long a limit of the broker must last to be reported

    # Publishing
    max_commands: int = 2000  # beyond this many queued commands, `pace` slows their producers
    unconfirmed_bytes: int = 8 * 2**20  # how much one channel may have written and unconfirmed

    # Closing
    close_silence: float = 1.25  # how long to wait for a silent broker; a process exits within 2 s
    close_reserve: float = 0.3  # the end of the timeout, kept for the last requests to the broker
