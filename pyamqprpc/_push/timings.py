"""The waits and bounds of publishing and watching."""

from dataclasses import dataclass


@dataclass
class WatchTimings:
    # Publishing
    max_buffer_bytes: int = 32 * 2**20  # of unconfirmed events; beyond it watchers resync instead
    notice_retry: float = 5.0  # after the broker has refused a resync notice
    will_renewal_idle: float = 600.0  # well within the broker's limit on an unacked delivery
    will_renewal_busy: float = 1.0  # after an event
    probe_lease: float = 0.25  # part of the protocol: publishers and watchers must agree on it
    probe_rest: float = 5.0  # after a probe that some watch received

    # Watching
    second_fetch_after: float = 1.0  # in a cluster, a new binding takes a moment to reach all nodes
    resync_jitter: float = 3.0  # also the step of the pause after a publisher's repeated loss
    max_backlog_events: int = 10_000  # in the event queue; a watcher resyncs rather than reach it
    max_backlog_bytes: int = 64 * 2**20  # or four times `max_message_bytes`, if that is more
    racing_binds: float = 500.0  # a second, while the broker deletes another queue's bindings
    max_fetch_backoff: float = 5.0
    fetch_timeout: float = 15.0  # at first; it doubles each time that it runs out
