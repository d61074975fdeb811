"""Declaring a type's exchange, and telling watchers when it has lost its bindings."""

from .._amqp.channel import ACCESS_REFUSED, PRECONDITION_FAILED, Refused
from .._amqp.connection import Connection
from .._amqp.link import Link
from .._amqp.message import Fate
from .events import Route


async def declare(link: Link, connection: Connection, route: Route, *, lost: bool = False) -> bool:
    """Returns whether the exchange was missing, or else ``lost``; watchers have then been told."""
    lost = lost or not await connection.find(route.exchange)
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
    return lost
