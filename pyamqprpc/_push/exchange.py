"""Declaring a type's exchange, and telling watchers when it has lost its bindings."""

import contextlib

from pyamqprpc._amqp.connection import Connection
from pyamqprpc._amqp.entities import ACCESS_REFUSED, PRECONDITION_FAILED, Refused
from pyamqprpc._amqp.io_thread import IOThread
from pyamqprpc._amqp.message import PublishOutcome

from .events import Route


async def declare_for_watching(io: IOThread, connection: Connection, route: Route) -> None:
    """Declare the exchange, and send the rebind notice if it was missing.

    A watcher does not look for the sentinel. That is restored only after the notice, so each
    watcher that the notice reached would find it missing and send another notice.
    """
    lost = not await connection.find(route.exchange)
    await _declare(io, connection, route, lost)
    if lost:
        with contextlib.suppress(Refused):  # it may lack the rights; a publisher will do it then
            await _bind_sentinel(connection, route)


async def declare_for_publishing(
    io: IOThread, connection: Connection, route: Route, *, lost: bool = False
) -> bool:
    """Declare the exchange and its sentinel, and send the rebind notice if either was missing.

    ``lost`` says that the bindings are already known to be gone. Returns whether it was sent.
    """
    lost = lost or not (
        await connection.find(route.exchange) and await connection.find(route.sentinel)
    )
    await _declare(io, connection, route, lost)
    await _bind_sentinel(connection, route)
    return lost


async def _declare(io: IOThread, connection: Connection, route: Route, lost: bool) -> None:
    try:
        await connection.declare(route.type_exchange)
        if route.exchange != route.type_exchange:
            await connection.declare(route.exchange)
    except Refused as error:
        lost = False
        if error.code != PRECONDITION_FAILED:
            raise
        advice = (
            f"every publisher and watch of a type needs the same routing; ours is {route.routing!r}"
        )
        raise Refused(error.code, f"{error}; {advice}") from None
    finally:
        # Send it even if the connection ends here: our declare may have hidden the loss.
        notice = io.send_notice(route.rebind_key, b'{"kind":"rebind"}') if lost else None
    if notice:
        outcome, reason = await notice
        if outcome is PublishOutcome.FORBIDDEN:
            raise Refused(ACCESS_REFUSED, reason)


async def _bind_sentinel(connection: Connection, route: Route) -> None:
    """This comes after the notice, so that if we die in between, the next publisher sends one."""
    with connection.channel() as channel:
        await channel.declare_sentinel(route.sentinel, route.exchange.name)
