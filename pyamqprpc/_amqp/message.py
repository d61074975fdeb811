"""What is published, and what can become of it."""

import enum
from collections.abc import Callable, Sequence

#: A message's headers, as pairs. They are tuples so that their encoding can be cached.
Headers = tuple[tuple[str, int | str], ...]


class PublishOutcome(enum.Enum):
    #: The broker has taken the message.
    CONFIRMED = enum.auto()
    #: The message was mandatory, and no queue took it.
    RETURNED = enum.auto()
    #: The broker refused the exchange or the routing key. No queue took the message.
    FORBIDDEN = enum.auto()
    #: The message is over the broker's own limit. No queue took it.
    TOO_LARGE = enum.auto()
    #: The exchange was gone, or the message was behind a refused one. No queue took it.
    DROPPED = enum.auto()
    #: A queue was full or crashed, perhaps after it had delivered the message.
    NACKED = enum.auto()
    #: The message was written, and then the channel or the connection was lost.
    UNKNOWN = enum.auto()


class Message:
    """A JSON message. The I/O thread calls its methods."""

    __slots__ = (
        "body",
        "deadline",
        "headers",
        "key",
        "mandatory",
        "on_outcome",
        "persistent",
        "resend",
    )

    #: A subclass may give further routing keys, fewer than ``rabbitmq.MAX_KEYS``. A queue that has
    #: bound several may get a copy for each. Such a message can have no option but ``resend``.
    #: It has one outcome, and is ``CONFIRMED`` only if every key is. After any other outcome, the
    #: queues of some keys may have taken it.
    more_keys: Sequence[bytes] = ()

    def __init__(
        self,
        key: bytes,
        body: bytes,
        on_outcome: Callable[[PublishOutcome, str], object] | None = None,
        *,
        mandatory: bool = False,
        persistent: bool = False,
        resend: bool = False,
        deadline: float | None = None,
        headers: Headers = (),
    ) -> None:
        # The routing key.
        self.key = key
        self.body = body
        # This function gets the outcome, and the broker's reason for it.
        self.on_outcome = on_outcome
        # Whether the broker returns the message if no queue takes it.
        self.mandatory = mandatory
        # Whether a durable queue keeps the message through a restart of the broker.
        self.persistent = persistent
        # Whether the message may safely arrive twice. After the outcome `DROPPED` or `UNKNOWN` it
        # is then sent again instead of being settled.
        self.resend = resend
        # A monotonic time. What is left of it at the write becomes the AMQP expiration.
        self.deadline = deadline
        self.headers = headers

    def writing(self, now: float) -> bool:
        """The message is about to be written. Return false to drop it, unsent and unsettled."""
        return True

    def settled(self, outcome: PublishOutcome, reason: str) -> None:
        """The outcome is known, and the ``ConfirmedPublisher`` is done with the message."""
        if self.on_outcome:
            self.on_outcome(outcome, reason)
