"""One open connection: its channels, and the frames that travel on them."""

import contextlib
import itertools
from collections.abc import Iterable
from typing import Any, Protocol

from pyamqprpc._base import logs
from pyamqprpc._base.clock import monotonic
from pyamqprpc._config.broker_url import Address
from pyamqprpc._config.timings import Timings

from . import frames, rabbitmq
from .channel import Channel, Output
from .entities import (
    ACCESS_REFUSED,
    AT_LIMIT,
    LINK_LOST,
    NOT_FOUND,
    PRECONDITION_FAILED,
    Exchange,
    Queue,
    Refused,
)
from .limits import Limits
from .message import Headers
from .tasks import Task, Timers
from .transport import Transport

_log = logs.AMQP

#: How many channels consumers must leave free, so that there are some to publish and declare on.
SPARE_CHANNELS = 2
#: How often a task that waits for a channel looks again.
CHANNEL_POLL = 0.005
#: A large body is written in runs of about this size.
WRITE_BYTES = 2**18


class Borrower(Protocol):
    """A publisher. It can close its channel when asked, and open another when it needs one."""

    @property
    def backlog(self) -> int: ...

    def give_channel_back(self) -> None: ...


class Connection:
    """A connection to RabbitMQ. The dialect of another broker is a subclass that behaves alike.

    The broker limits the number of channels. Consumers keep theirs for good, so they reserve them.
    Publishers only borrow theirs, and take turns with declares when channels are short.

    Only the I/O thread uses it, though any thread may read ``blocked`` and ``heard_at``, and call
    ``why_unsent``.
    """

    #: Whether the broker may hang up over a queue that is neither durable nor exclusive.
    may_forbid_transient_queues = True

    def __init__(
        self,
        transport: Transport,
        address: Address,
        timers: Timers,
        limits: Limits,
        timings: Timings,
    ) -> None:
        self.transport = transport
        self.address = address
        self.timers = timers
        self.timings = timings
        self._limits = limits
        # The running tasks. They are cancelled when the connection ends.
        self.tasks: set[Task] = set()
        # The frames to write at the end of this turn.
        self.output = Output(
            transport.frame_max, rabbitmq.routes_more_keys_quickly(transport.product)
        )
        # The broker's reason for not reading from us, under a memory or disk alarm, or empty.
        self.blocked = ""
        # The time at which the broker last sent more than a heartbeat.
        self.heard_at = monotonic()
        # Whether calls must be persistent, since this broker may otherwise not flag a redelivery.
        self.needs_persistent_requests = rabbitmq.needs_persistent_requests(transport.product)
        # The channels by number. A closed channel stays here until the broker has closed it too.
        self._channels: dict[int, Channel] = {}
        # The channels that can be had back, oldest first.
        self._borrowers: dict[Channel, Borrower] = {}
        # The holders that may each keep one channel for good.
        self._reserved: set[object] = set()
        # The start of a frame whose end has yet to arrive.
        self._partial_frame = b""
        transport.on_blocked = self._on_blocked

    def why_unsent(self, troubles: Iterable[str]) -> str:
        """The likeliest reason for a delay, as a clause. Empty ``troubles`` do not count."""
        if self.blocked:
            return f"the broker at {self.address} blocks publishing ({self.blocked})"
        for trouble in troubles:
            if trouble:
                return trouble
        return f"the broker at {self.address}, or the link to it, is slow or silent"

    def hold_for(self, seconds: float) -> Headers:
        """The headers that have a server's queue hold a message back, if it can do that."""
        return ()

    # Channels

    @property
    def channels_open(self) -> int:
        """The number of channels, as the broker counts them."""
        return sum(channel.opened.done for channel in self._channels.values())

    def channel(self, borrower: Borrower | None = None) -> Channel:
        """Open a channel. If all are in use, ask for one back and raise ``Refused``."""
        if len(self._channels) >= self._most_channels:
            self._reclaim_a_channel()
            raise self._no_channel()
        number = next(n for n in itertools.count(1) if n not in self._channels)
        channel = self._new_channel(number)
        self._channels[number] = channel
        if borrower:
            self._borrowers[channel] = borrower
        return channel

    async def wait_for_channel(self, borrower: Borrower | None = None) -> Channel:
        """Like ``channel``, but it waits a moment for a channel to become free."""
        until = monotonic() + self.timings.limit_patience
        while len(self._channels) >= self._most_channels and monotonic() < until:
            self._reclaim_a_channel()
            await self.timers.sleep(CHANNEL_POLL)
        return self.channel(borrower)

    def reserve_channel(self, holder: object, spare: int) -> None:
        """Raise ``Refused`` unless the holder can keep a channel and leave ``spare`` ones free.

        Those who ask first get the room, however long it takes them to open their channels.
        """
        most_others = self._most_channels - spare - 1
        if holder not in self._reserved and len(self._reserved) > most_others:
            raise self._no_channel()
        self._reserved.add(holder)
        # Some channels are kept without a reservation, so near the limit we count the open ones.
        if len(self._channels) > most_others and self._count_kept_channels() > most_others:
            raise self._no_channel()

    def cancel_reservation(self, holder: object) -> None:
        self._reserved.discard(holder)

    def _new_channel(self, number: int) -> Channel:
        return Channel(number, self.output, self.timers, self._limits, self._release)

    @property
    def _most_channels(self) -> float:
        return min(self.transport.channel_max, self._limits.channels(monotonic()))

    def _count_kept_channels(self) -> int:
        still_open = [channel for channel in self._channels.values() if not channel.error]
        return sum(channel not in self._borrowers for channel in still_open)

    def _no_channel(self) -> Refused:
        most = self._most_channels
        source = "channel_max" if most == self.transport.channel_max else self._limits.reason
        return Refused(AT_LIMIT, f"the bus is at the broker's limit of {most} channels ({source})")

    def _reclaim_a_channel(self) -> None:
        """Ask the oldest idle borrower for its channel, or else the oldest busy one."""
        borrowers = [each for channel, each in self._borrowers.items() if not channel.error]
        idle = [each for each in borrowers if not each.backlog]
        if idle:
            idle[0].give_channel_back()
        elif borrowers:
            borrowers[0].give_channel_back()

    def _release(self, channel: Channel) -> None:
        self._borrowers.pop(channel, None)
        if self._channels.get(channel.number) is channel:
            del self._channels[channel.number]

    # Requests. Each takes a channel of its own, since a refusal closes the channel.

    async def round_trip(self) -> None:
        """Wait until the broker has answered a request, or a moment if no channel is free."""
        with contextlib.suppress(Refused), await self.wait_for_channel() as channel:
            await channel.opened

    async def find(self, entity: Exchange | Queue) -> Any:
        """The broker's answer to a passive declare, or ``None`` if there is no such entity."""
        try:
            return await self._declare(entity, passive=True)
        except Refused as error:
            if error.code != NOT_FOUND:
                raise
            return None

    async def declare(self, entity: Exchange | Queue) -> None:
        await self._declare(entity, passive=False)

    async def ensure(self, entity: Exchange | Queue) -> None:
        """Declare an entity unless it exists. An existing one is used whatever its flags."""
        if await self.find(entity):
            return
        try:
            await self.declare(entity)
        except Refused as error:
            # A peer may just have declared it with other flags.
            if error.code != PRECONDITION_FAILED or not await self.find(entity):
                raise

    async def ensure_shared(self, exchange: Exchange) -> None:
        """Ensure an exchange that other processes bind to, and keep it if auto-deletion is unsafe.

        Its flag must stay as oslo.messaging declares it. So it is bound to itself, which routes
        nothing further and leaves it a binding when its last queue has gone.
        """
        await self.ensure(exchange)
        if exchange.auto_delete and rabbitmq.has_unsafe_auto_delete(self.transport.product):
            with await self.wait_for_channel() as channel:
                try:
                    await channel.bind_exchange(exchange.name, exchange.name)
                except Refused as error:
                    # The bind needs the right to write to the exchange, which a server may lack.
                    if error.code != ACCESS_REFUSED:
                        raise

    async def delete_queue(self, name: str) -> None:
        with await self.wait_for_channel() as channel:
            await channel.delete_queue(name)

    async def _declare(self, entity: Exchange | Queue, passive: bool) -> Any:
        """Declare on a channel of its own, and return the answer."""
        with await self.wait_for_channel() as channel:
            if isinstance(entity, Queue):
                return await channel.declare_queue(entity, passive)
            return await channel.declare_exchange(entity, passive)

    # Frames

    def dispatch(self, now: float) -> None:
        """Hand the frames that the transport has read to their channels.

        A frame is a start of 7 bytes, the payload, and one end byte. Every frame passes through
        this loop, so it works on locals and literal sizes, for speed.
        """
        transport = self.transport
        if not transport.input:
            return
        data = transport.take_input(self._partial_frame)
        size = len(data)
        channels = self._channels
        read_start = frames.START.unpack_from
        start = 0
        while start + 8 <= size:
            kind, number, payload_size = read_start(data, start)
            end = start + payload_size + 8
            # Channel 0 carries the heartbeats, which do not show that the broker does any work.
            if number:
                self.heard_at = now
            if end > size:
                break
            if number in channels:
                channels[number].receive(kind, data[start + 7 : end - 1])
            elif number == 0 and not transport.ended:
                self._receive_control(data[start:end])
            start = end
        self._partial_frame = data[start:]

    def _receive_control(self, frame: bytes) -> None:
        self.transport.receive_control(frame)

    def flush(self) -> None:
        """Write all that this turn has produced. It never waits."""
        output = self.output
        while output.acking:
            output.acking.pop().write_acks()
        if output.has_large_body:
            self._write_in_runs()
        elif output.frames:
            data = b"".join(output.frames)
            output.frames.clear()
            self.transport.write(data)

    def _write_in_runs(self) -> None:
        """For speed, this makes no copy of a whole large body, which would need fresh memory."""
        pieces = self.output.frames.copy()
        self.output.frames.clear()
        self.output.has_large_body = False
        run: list[bytes] = []
        size = 0
        for piece in pieces:
            if size >= WRITE_BYTES:
                self.transport.write(b"".join(run))
                run = []
                size = 0
            run.append(piece)
            size += len(piece)
        self.transport.write(b"".join(run))

    def close(self) -> None:
        self.flush()
        self.transport.close()

    def dispose(self) -> None:
        """End every channel and task, and free the descriptors."""
        self.transport.dispose()
        for channel in list(self._channels.values()):
            channel.cut(self._partial_body(channel))
        for channel in list(self._channels.values()):
            channel.release(Refused(LINK_LOST, f"the connection to {self.address} was lost"))
        while self.tasks:
            self.tasks.pop().cancel()

    def _partial_body(self, channel: Channel) -> bytes:
        """What has arrived of an unfinished body frame for this channel."""
        if len(self._partial_frame) < frames.START.size:
            return b""
        kind, number, _ = frames.START.unpack_from(self._partial_frame)
        if kind != frames.BODY or number != channel.number:
            return b""
        return self._partial_frame[frames.START.size :]

    def _on_blocked(self, reason: str | None) -> None:
        """The broker blocks us for this reason. ``None`` says that it has stopped doing so."""
        if reason is None:
            if self.blocked:
                _log.warning("the broker at %s accepts publishing again", self.address)
            self.blocked = ""
        else:
            if not self.blocked:
                _log.warning("the broker at %s blocks publishing (%s)", self.address, reason)
            self.blocked = reason or "no reason given"
