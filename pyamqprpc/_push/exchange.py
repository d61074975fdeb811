"""Declaring a type's exchange, and telling watchers when it has lost its bindings."""

import contextlib

from .._amqp.channel import ACCESS_REFUSED, PRECONDITION_FAILED, Refused
from .._amqp.connection import Connection
from .._amqp.link import Link
from .._amqp.message import Fate
from .events import Route


async def for_watching(link: Link, connection: Connection, route: Route) -> None:
    """A watcher ignores the seal, or each that a notice woke would send another."""
    lost = not await connection.find(route.exchange)
    await _declare(link, connection, route, lost)
    if lost:
        with contextlib.suppress(Refused):  # it may lack the rights; a publisher will do it then
            await _seal(connection, route)


async def for_publishing(
    link: Link, connection: Connection, route: Route, *, lost: bool = False
) -> bool:
    """Returns whether the bindings were ``lost`` or found to be; watchers have then been told."""
    lost = lost or not (await connection.find(route.exchange) and await connection.find(route.seal))
    await _declare(link, connection, route, lost)
    await _seal(connection, route)
    return lost


async def _declare(link: Link, connection: Connection, route: Route, lost: bool) -> None:
    try:
        await connection.declare(route.marker)
        if route.exchange != route.marker:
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
        # Also if the connection ends here: we may have made it, and nobody else would know.
        notice = link.notify(route.rebind_key, b'{"kind":"rebind"}') if lost else None
    if notice:
        fate, reason = await notice
        if fate is Fate.FORBIDDEN:
            raise Refused(ACCESS_REFUSED, reason)


async def _seal(connection: Connection, route: Route) -> None:
    """Only after the notice: if we die before that, the next publisher sends it."""
    with connection.channel() as channel:
        channel.declare_exchange(route.seal)
        await channel.bind_exchange(route.exchange.name, route.seal.name)
