"""The server's end of a stream: it joins the rules of ``flow`` to a worker and the broker."""

import threading
from collections.abc import Callable

from pyamqprpc._amqp.io_thread import IOThread
from pyamqprpc._amqp.message import Message, PublishOutcome
from pyamqprpc._amqp.tasks import Timer
from pyamqprpc._base.clock import monotonic
from pyamqprpc._config.settings import Settings
from pyamqprpc._errors import ConnectionLost, Error
from pyamqprpc._rpc.flow import SIGNS_PER_LEASE, SendWindow, StreamBatch
from pyamqprpc._rpc.wire import Incoming

ACK_AFTER = 60.0  # The request is acked after this, or the consumer timeout would end a stream.


class StreamSender:
    """Sends the items of one generator to their reader, in batches.

    A worker runs ``put``, the I/O thread the rest. ``_room`` guards the window and ``_busy``.

    An item is sent at once if no batch is unconfirmed, and otherwise with the next confirm. So
    batches grow with the rate, and no item waits for a later one.
    """

    def __init__(
        self,
        io: IOThread,
        settings: Settings,
        incoming: Incoming,
        server_id: str,
        ack: Callable[[], None],
        count: Callable[[int], None],
    ) -> None:
        # The reason why the stream must end early, if it must.
        self.error: Error | None = None
        self._began = monotonic()
        # The time at which the generator last yielded an item.
        self.yielded_at = self._began
        self._io = io
        # The longest that the reader may be silent.
        self._lease = settings.timings.stream_lease
        self._incoming = incoming
        # The id to which the reader addresses its credit.
        self._server_id = server_id
        # This function acks the request, and may be called again.
        self._ack = ack
        # This function adds a number of items to the metrics.
        self._count = count
        # An envelope can double the items. Dividing by five leaves room for the rest of the reply.
        batch_bytes = min(incoming.stream_bytes, settings.max_message_bytes) // 5
        self._window = SendWindow(batch_bytes, self._began)
        # The condition on which the worker waits for credit.
        self._room = threading.Condition(threading.Lock())
        # Whether a flush will come without `put` asking for one.
        self._busy = False
        # The number of batches that the broker has yet to confirm.
        self._unconfirmed = 0
        self._timer = Timer(io.timers, self._keep_alive)
        self._keep_alive()  # The first, empty batch tells the reader where to send credit.

    def put(self, item: bytes) -> None:
        """Add an item, and wait while the reader is far behind. Raises if the stream is over."""
        with self._room:
            self._window.add(item)
            was_busy = self._busy
            self._busy = True
            is_full = self._window.is_full
        self.yielded_at = monotonic()
        if not was_busy:
            self._io.soon(self._flush)
        if is_full:
            with self._room:
                while self._window.is_full and not self.error:
                    self._room.wait()
        if self.error:
            raise self.error

    def credit(self, offset: int) -> None:
        """The reader has come this far."""
        with self._room:
            self._window.credit(offset, monotonic())
            self._room.notify()

    def abort(self, error: Error) -> None:
        """End the stream early. The worker's next ``put`` raises the first such error."""
        self._timer.cancel()
        with self._room:
            self.error = self.error or error
            self._room.notify()

    def finish(self) -> None:
        """The generator has ended. Send what is left, ahead of the final reply."""
        self._timer.cancel()
        self._flush()

    @property
    def offset(self) -> int:
        """Where the last item so far ends."""
        return self._window.produced

    def _keep_alive(self) -> None:
        """Show the reader that the server is alive, and give up a reader that is silent."""
        now = monotonic()
        lease = self._lease
        if now > self._window.heard_at + lease:
            self.abort(ConnectionLost(f"the server heard nothing of the reader for {lease:g} s"))
            return
        if now > self._began + ACK_AFTER:
            self._ack()
        if not self._unconfirmed:
            self._flush(even_if_empty=True)
        self._timer.set_in(lease / SIGNS_PER_LEASE)

    def _flush(self, even_if_empty: bool = False) -> None:
        window = self._window
        batches: list[StreamBatch] = []
        with self._room:
            while window.sent < window.produced or (even_if_empty and not batches):
                batches.append(window.take())
            self._busy = bool(batches or self._unconfirmed)
        for batch in batches:
            self._count(len(batch.items))
            self._send(self._incoming.batch(self._server_id, batch))

    def _send(self, body: bytes) -> None:
        assert self._incoming.reply_to
        # The reader knows a repeated batch by its offsets, so the batch may be sent again.
        batch = Message(
            self._incoming.reply_to, body, self._on_outcome, mandatory=True, resend=True
        )
        self._unconfirmed += 1
        self._io.default_exchange.put(batch)

    def _on_outcome(self, outcome: PublishOutcome, reason: str) -> None:
        self._unconfirmed -= 1
        if outcome is PublishOutcome.TOO_LARGE:
            self.abort(ConnectionLost(f"the broker refused an item: {reason}"))
        elif outcome is not PublishOutcome.CONFIRMED:
            self.abort(ConnectionLost("the reader's reply queue did not take some items"))
        elif not self._unconfirmed:
            self._flush()
