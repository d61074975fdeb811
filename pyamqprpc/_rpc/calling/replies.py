"""Where a caller hears its replies: on the bus's one queue, or on a queue for each call."""

import contextlib
import enum
import math
import uuid
from typing import Any, Protocol

from pyamqprpc._amqp.channel import Channel, Delivery, PartialDelivery
from pyamqprpc._amqp.connection import Connection
from pyamqprpc._amqp.entities import AT_LIMIT, Queue, Refused
from pyamqprpc._amqp.io_thread import IOThread
from pyamqprpc._amqp.message import Message
from pyamqprpc._amqp.supervisor import Supervisor
from pyamqprpc._amqp.tasks import Promise, Timer
from pyamqprpc._base import logs
from pyamqprpc._base.clock import monotonic
from pyamqprpc._base.metrics import Metrics
from pyamqprpc._config.settings import Settings
from pyamqprpc._errors import ConfigError, EncodeError, RemoteError, Unavailable
from pyamqprpc._rpc import declare, slow_link, topology, wire

from .calls import PendingCalls, State
from .outgoing import Outgoing, decode_result

_log = logs.CLIENT

# Replies are acked once there are this many of them, or this many bytes, or after this long.
ACK_EVERY = 64
ACK_BYTES = 2**20
ACK_AFTER = 0.5
# The body of a message that is sent to the reply queue only to be its `Witness`.
WITNESS_BODY = b'{"pyamqprpc":"witness"}'
# How long to wait for the first delivery from a queue that is known not to be empty.
WITNESS_WAIT = 2.0


class RepliesHost(Protocol):
    """What reply queues need of the ``Caller``."""

    pending: PendingCalls[Outgoing]

    def send(self, call: Outgoing) -> None: ...

    def schedule_sweep(self) -> None: ...


class Replies:
    """What the two kinds of reply queue have in common. Only the I/O thread uses them."""

    #: What the log calls this kind.
    what: str
    #: Whether this kind serves the calls that have a reply queue of their own.
    per_call: bool

    def __init__(
        self, io: IOThread, settings: Settings, metrics: Metrics, caller: RepliesHost
    ) -> None:
        self._io = io
        self._settings = settings
        self._metrics = metrics
        self._caller = caller
        self._pending = caller.pending
        # The channel is set while replies can be received.
        self._channel: Channel | None = None
        # The calls that are held back until their reply can be received, as an ordered set.
        self._waiting: dict[Outgoing, None] = {}
        # The deliveries that were cut short, which reveal a reply too large for the link.
        self._cuts = slow_link.CutDeliveries()
        self.supervisor = Supervisor(io, self.what, self._maintain, self._on_refusal)

    def address(self, call: Outgoing) -> tuple[bytes, bytes] | None:
        """The message id and reply queue for a call that is about to be written.

        With ``None`` the call is held, and is sent later.
        """
        raise NotImplementedError

    async def _maintain(self, connection: Connection) -> None:
        """Consume replies for as long as the channel lasts."""
        raise NotImplementedError

    def forget(self, call: Outgoing) -> None:
        """The call has ended."""
        self._waiting.pop(call, None)

    def in_doubt(self, call: Outgoing) -> None:
        """The call's request may be lost. If replies can be received, its last wait starts now."""
        if self._channel and self._io.connection:
            self._pending.listening(call, monotonic())

    def _hold(self, call: Outgoing) -> None:
        self._waiting[call] = None
        self.supervisor.start()

    def _resume(self, channel: Channel, lost: bool) -> None:
        """Replies can be received again, though earlier ones may have been ``lost``."""
        self._channel = channel
        self.supervisor.up()
        waiting = self._waiting
        self._waiting = {}
        for call in waiting:
            self._caller.send(call)
        now = monotonic()
        for call in list(self._pending.calls.values()):
            if call.is_cast or call.target.per_call != self.per_call:
                continue
            if lost:
                if call.state is State.WRITTEN:
                    # The outcome of the copy no longer matters, since no reply to it can come.
                    call.message = None
                self._pending.replies_lost(call)
            self._pending.listening(call, now)
        self._caller.schedule_sweep()

    def _on_refusal(self, error: ConfigError) -> None:
        for call in list(self._waiting):
            self._pending.end(call, "not_sent", ConfigError(f"{call.where}: {error}"))
        self._io.soon(self._stop_if_unused)

    def _stop_if_unused(self) -> None:
        # The next call starts the supervisor again, and so does not wait for its pause.
        if not self._pending.calls:
            self.supervisor.stop()

    def _read(self, body: bytes) -> dict[str, Any] | None:
        # For speed, a reply that is too small to prove anything of the link is not reported.
        if len(body) >= slow_link.MIN_BYTES // 2:
            self._cuts.arrived(len(body))
        try:
            return wire.read_reply(body)
        except ValueError as error:
            self._metrics.discarded["malformed"].inc()
            _log.warning("dropped a malformed reply: %s", error)
            return None

    def _give_up(self, call: Outgoing | None, size: int) -> None:
        """A reply is too large for the link. ``call`` is the one that it answers, if known."""
        text = f"its reply of {size} bytes has twice failed to arrive; {slow_link.ADVICE}"
        _log.error("gave up a call, as %s", text)
        if call:
            error = RemoteError("EncodeError", text, "", call.where)
            self._pending.end(call, "remote_error", error)
            return
        # We cannot tell whose reply was too large. Stop resending all calls, or it would come back.
        for other in self._pending.calls.values():
            if not other.is_cast:
                other.idempotent = False

    def _hand_over(self, call: Outgoing, payload: dict[str, Any], size: int) -> None:
        limit = self._settings.max_message_bytes
        if size > limit:
            text = f"its reply of {size} bytes is over the caller's max_message_bytes of {limit}"
            call.on_too_large(self._pending, payload, EncodeError(text))
            return
        if not call.takes_raw_result:
            try:
                payload["result"] = decode_result(payload.get("result"), call.where)
            except RemoteError as error:
                self._pending.end(call, "remote_error", error)
                return
        call.on_reply(self._pending, payload, monotonic())


class WitnessState(enum.Enum):
    #: The queue has no witness, so the next call sends one.
    ABSENT = enum.auto()
    #: A witness is on its way to the queue.
    SENT = enum.auto()
    #: A delivery has come, and has not been acked.
    HELD = enum.auto()
    #: The connection was lost while a witness was held. The next delivery should be that witness.
    EXPECTED = enum.auto()


class Witness:
    """Tells whether the reply queue has lost its contents while the bus was disconnected.

    The queue is durable, as RabbitMQ 4.3 demands, but calls and replies are not. So after a
    broker restart the queue is still there and they are gone. To notice that, the latest delivery
    stays unacked while calls are pending; it is called the witness. After a mere reconnect the
    witness is delivered again. If it is not, the queue has lost its contents.
    """

    def __init__(self) -> None:
        self.state = WitnessState.ABSENT
        # Whether replies were lost, and the pending calls have yet to be told.
        self._loss_untold = False

    def sent(self) -> None:
        self.state = WitnessState.SENT

    def delivered(self, redelivered: bool) -> None:
        """Any delivery can be the witness."""
        # The old witness would have come first. Servers have replied since the broker's restart.
        if self.state is WitnessState.EXPECTED and not redelivered:
            self._loss_untold = True
        self.state = WitnessState.HELD

    def acked(self) -> None:
        self.state = WitnessState.ABSENT

    def queue_missing(self) -> None:
        self._loss_untold = True
        self.state = WitnessState.ABSENT

    def queue_found(self, messages: int, consumers: int) -> None:
        """The queue is still there after the loss of its channel, and has these counts."""
        if self._loss_untold or self.state in (WitnessState.ABSENT, WitnessState.SENT):
            self.state = WitnessState.ABSENT
        elif consumers:
            # Our consumer on a half-open connection has the witness, so the broker has not stopped.
            self.state = WitnessState.HELD
        elif messages:
            self.state = WitnessState.EXPECTED
        else:
            self._loss_untold = True
            self.state = WitnessState.ABSENT

    def take_loss(self) -> bool:
        """Whether replies have been lost since this was last asked."""
        # A witness that is slow to come proves nothing, and neither does a later delivery.
        if self.state is WitnessState.EXPECTED:
            self.state = WitnessState.HELD
        lost = self._loss_untold
        self._loss_untold = False
        return lost


class SharedReplies(Replies):
    """The bus's reply queue, made at the first call. It outlives connections."""

    what = "the reply queue"
    per_call = False

    def __init__(
        self, io: IOThread, settings: Settings, metrics: Metrics, caller: RepliesHost
    ) -> None:
        super().__init__(io, settings, metrics, caller)
        self.witness = Witness()
        # The queue's name, which is empty until the first call.
        self._name = b""
        # A queue that was given to us keeps its name, and is not deleted at the end.
        self._kept: Queue | None = None
        # The name of a queue to delete, since it has a reply that cannot be received.
        self._abandoned = ""
        # The priority of our latest consumer.
        self._priority = 0
        # The channel and tag of each delivery that has not been acked, and their weight in bytes.
        self._unacked: list[tuple[Channel, int]] = []
        self._unacked_bytes = 0
        self._ack_timer = Timer(io.timers, self._ack)
        # This promise is resolved by the first delivery to the latest consumer.
        self._first_delivery: Promise[None] = Promise()

    def keep(self, queue: Queue) -> None:
        self._kept = queue

    def address(self, call: Outgoing) -> tuple[bytes, bytes] | None:
        if self._channel is None:
            self._hold(call)
            return None
        if self.witness.state is WitnessState.ABSENT:
            self._io.default_exchange.put(Message(self._name, WITNESS_BODY, resend=True))
            self.witness.sent()
        return call.id.encode(), self._name

    async def delete(self, connection: Connection) -> None:
        self.supervisor.stop()
        if self._name and not self._kept:
            await connection.delete_queue(self._name.decode())

    async def _maintain(self, connection: Connection) -> None:
        await self._choose_queue(connection)
        name = self._name.decode()
        exchange = topology.reply_exchange(name)
        if self._kept:
            is_first_set_up = self._priority == 0
            if is_first_set_up:
                await _warn_if_in_use(connection, self._kept)
            await declare.ensure_queue(self._io, connection, self._kept, exchange)
        self._first_delivery = Promise()
        # Each consumer outranks the last, which may live on through a half-open connection.
        self._priority += 1
        with connection.channel() as channel:
            try:
                if not self._kept:
                    channel.declare_queue(topology.reply_queue(name, self._settings.flags))
                channel.declare_exchange(exchange)
                channel.bind(name, name, name)
                _, consuming = channel.consume(
                    name, self._on_delivery, priority=self._priority, on_cut=self._on_cut
                )
                await consuming
                if self.witness.state is WitnessState.EXPECTED:
                    await connection.timers.wait(self._first_delivery, WITNESS_WAIT)
                self._resume(channel, self.witness.take_loss())
                await channel.wait()
            finally:
                self._channel = None
                self._unacked = []

    async def _choose_queue(self, connection: Connection) -> None:
        """Go on with the queue if it is still there, and otherwise name a new one."""
        if self._abandoned:
            # If the broker refuses this, the queue will expire.
            with contextlib.suppress(Refused):
                await connection.delete_queue(self._abandoned)
            self._abandoned = ""
        found = None
        if self._name:
            found = await declare.find_promptly(connection, self._name.decode())
        if found:
            self.witness.queue_found(found.message_count, found.consumer_count)
            return
        self.witness.queue_missing()
        # The old queue's node may be down, or oslo servers may have blacklisted its name.
        name = self._kept.name if self._kept else f"reply_{uuid.uuid4().hex}"
        self._name = name.encode()

    def _on_delivery(self, delivery: Delivery) -> None:
        self.witness.delivered(delivery.redelivered)
        if not self._first_delivery.done:
            self._first_delivery.resolve(None)
        self._unacked.append((delivery.channel, delivery.tag))
        # Each delivery weighs a share of the bound besides its size, so one sum keeps both bounds.
        self._unacked_bytes += len(delivery.body) + ACK_BYTES // ACK_EVERY
        if self._unacked_bytes > ACK_BYTES:
            self._ack()
        elif self._ack_timer.at == math.inf:
            self._ack_timer.set_in(ACK_AFTER)
        if delivery.body != WITNESS_BODY:
            for body in wire.unbundle(delivery.body):
                self._on_reply(body, delivery.redelivered)

    def _on_reply(self, body: bytes, redelivered: bool) -> None:
        payload = self._read(body)
        if payload is None:
            return
        msg_id = payload.get("_msg_id")
        call = self._pending.calls.get(msg_id) if type(msg_id) is str else None
        if call:
            self._hand_over(call, payload, len(body))
        elif type(msg_id) is not str:
            self._metrics.discarded["malformed"].inc()
            _log.error(
                "dropped a reply with no message id; if its server is too old for a shared reply "
                'queue, call it with reply_queue="per-call"'
            )
        elif not redelivered:
            self._metrics.discarded["late_reply"].inc()

    def _on_cut(self, delivery: PartialDelivery) -> None:
        """A delivery cannot be refused before all of it has come, so give up the whole queue."""
        if not self._cuts.is_hopeless(delivery.size, monotonic()):
            return
        self._abandoned = self._name.decode()
        self._name = b""
        call_id = wire.reply_id(delivery.head) or ""
        self._give_up(self._pending.calls.get(call_id), delivery.size)

    def _ack(self) -> None:
        """Ack all but the witness, and that too once no call is pending."""
        deliveries = self._unacked
        self._unacked = []
        self._unacked_bytes = 0
        if not deliveries:
            return
        if self._pending.calls:
            self._unacked.append(deliveries.pop())
            self._ack_timer.set_in(ACK_AFTER)
        else:
            self.witness.acked()
        for channel, tag in deliveries:
            channel.ack(tag)


async def _warn_if_in_use(connection: Connection, queue: Queue) -> None:
    found = await connection.find(queue)
    if found and found.consumer_count:
        _log.warning(
            "the reply queue %r already has a consumer; if another service has the same hostname "
            "and processname, they take each other's replies",
            queue.name,
        )


class PerCallReplies(Replies):
    """A queue and an exchange for each call, named by its message id, as the oldest peers need."""

    what = "a reply queue for one call"
    per_call = True

    def __init__(
        self, io: IOThread, settings: Settings, metrics: Metrics, caller: RepliesHost
    ) -> None:
        super().__init__(io, settings, metrics, caller)
        # The name of each call's queue, and the tag of its consumer.
        self._queues: dict[Outgoing, tuple[str, str]] = {}

    def address(self, call: Outgoing) -> tuple[bytes, bytes] | None:
        if call in self._queues:
            name, _ = self._queues[call]
            return name.encode(), name.encode()
        self._hold(call)
        if self._channel and self._io.connection:
            self._io.spawn(self._prepare(self._io.connection, self._channel, call))
        return None

    def forget(self, call: Outgoing) -> None:
        super().forget(call)
        if self._channel and call in self._queues:
            _, tag = self._queues.pop(call)
            # The broker deletes the queue and the exchange along with the consumer.
            self._channel.cancel(tag)

    async def _prepare(self, connection: Connection, channel: Channel, call: Outgoing) -> None:
        if call.state is State.ENDED or channel.error:
            return
        name = uuid.uuid4().hex
        channel.declare_queue(Queue(name, exclusive=True, auto_delete=True))
        channel.declare_exchange(topology.reply_exchange(name))
        channel.bind(name, name, name)
        tag, consuming = channel.consume(
            name,
            lambda delivery: self._on_delivery(call, delivery),
            auto_ack=True,
            on_cut=lambda delivery: self._on_cut(call, delivery),
        )
        try:
            await consuming
        except Refused as refusal:
            # Any other refusal has closed the channel, and the supervisor deals with that.
            if refusal.code == AT_LIMIT:
                self._pending.end(call, "not_sent", Unavailable(f"{call.where}: {refusal}"))
                await connection.delete_queue(name)
            return
        if call in self._waiting and not channel.error:
            del self._waiting[call]
            self._queues[call] = (name, tag)
            self._caller.send(call)
        else:
            channel.cancel(tag)

    async def _maintain(self, connection: Connection) -> None:
        with connection.channel() as channel:
            try:
                self._resume(channel, lost=True)
                await channel.wait()
            finally:
                self._channel = None
                self._queues.clear()

    def _on_delivery(self, call: Outgoing, delivery: Delivery) -> None:
        if call.state is State.ENDED:
            return
        payload = self._read(delivery.body)
        if payload is not None:
            self._hand_over(call, payload, len(delivery.body))

    def _on_cut(self, call: Outgoing, delivery: PartialDelivery) -> None:
        if self._cuts.is_hopeless(delivery.size, monotonic()):
            self._give_up(call, delivery.size)
