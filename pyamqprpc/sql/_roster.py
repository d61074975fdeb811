"""Queries of our table ``roster``, in which relays vouch for each other. ``_vigil`` has the rules.

Each relay writes only a row of its own, so that relays on several nodes of Galera never conflict.
"""

import uuid
from collections.abc import Sequence

import sqlalchemy as sa

from . import _vigil
from ._backend import Backend, parsed
from ._vigil import RosterEntry, Vigil

_ONE_ENTRY = "type = :type AND relay = :relay"


class Roster:
    """One relay's view of one source's entries. The thread that runs the checks uses it."""

    def __init__(self, backend: Backend, type: str) -> None:
        self._table = f"{backend.prefix}roster"
        self._now = backend.clock_microseconds
        #: The primary key of this relay's entry. It has a name once it has been posted.
        self._key = {"type": type, "relay": ""}

    def others(self, connection: sa.Connection) -> list[RosterEntry]:
        text = f"""
            SELECT relay, token, state, vouched, {self._now} - posted_at FROM {self._table}
            WHERE type = :type AND relay <> :relay"""
        found = connection.execute(parsed(text), self._key)
        return [
            RosterEntry(relay, token, state, vouched.split(), microseconds / 1e6)
            for relay, token, state, vouched, microseconds in found
        ]

    def post(self, connection: sa.Connection, vigil: Vigil, *, is_last: bool) -> None:
        """The last entry of a relay stays, since those for which it vouches have yet to read it."""
        state = _vigil.SOUND if vigil.is_sound else _vigil.WAITING
        values = {
            "token": vigil.token,
            "state": _vigil.CLOSED if is_last else state,
            "vouched": " ".join(vigil.vouched),
        }
        update = f"""
            UPDATE {self._table}
            SET token = :token, state = :state, vouched = :vouched, posted_at = {self._now}
            WHERE {_ONE_ENTRY}"""
        insert = f"""
            INSERT INTO {self._table} (type, relay, token, state, vouched, posted_at)
            VALUES (:type, :relay, :token, :state, :vouched, {self._now})"""
        if not connection.execute(parsed(update), self._key | values).rowcount:
            # A restore may be about to bring the old entry back, and a duplicate would abort it.
            self._key["relay"] = uuid.uuid4().hex
            connection.execute(parsed(insert), self._key | values)

    def tidy(self, connection: sa.Connection, others: Sequence[RosterEntry]) -> None:
        """Delete the entries of relays that are long gone."""
        delete = f"DELETE FROM {self._table} WHERE {_ONE_ENTRY}"
        for relay in _vigil.forgotten(self._key["relay"], others):
            connection.execute(parsed(delete), {**self._key, "relay": relay})
