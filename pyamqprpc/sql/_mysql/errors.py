"""The numbers of the server's errors."""

DUPLICATE_KEY = 1062  # An installer gets it while another has the lease.
NO_SUCH_TABLE = 1146
LOCK_WAIT_TIMEOUT = 1205
DEADLOCK = 1213  # Galera also gives it to the loser of a conflict between nodes.
NO_SUCH_ROUTINE = 1305
NO_SUCH_TRIGGER = 1360
TABLE_REBUILT = 1412  # The table is newer than the snapshot.
UNTRUSTED_CREATOR = 1419
NO_SUCH_DEFINER = 1449
TRIGGER_NOT_LOADED = 1602  # The server has a broken copy of the table, until a relay mends that.
TABLE_SKIPPED = 1684  # It is a warning: DDL is changing the table, so the catalog has left it out.
SEVERAL_CHANNELS = 3079  # MySQL has a replication channel beside the one with no name.

BUSY = (LOCK_WAIT_TIMEOUT, DEADLOCK, TABLE_REBUILT, TRIGGER_NOT_LOADED, TABLE_SKIPPED)
DENIED = (1044, 1142, 1143, 1227, 1370)


def number(error: BaseException) -> object:
    """The server's number for an error that SQLAlchemy has raised."""
    return next(iter(getattr(getattr(error, "orig", None), "args", ())), None)
