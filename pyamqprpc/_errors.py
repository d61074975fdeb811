"""The error tree. Each branch stands for one thing that a caller can conclude.

::

    Error
    ├── NotExecuted
    │   ├── Unavailable ── SendTimeout, Overloaded
    │   └── NoSuchMethod, UnsupportedVersion, InvalidArguments, EncodeError, Closed
    ├── OutcomeUnknown
    │   └── CallTimeout, ConnectionLost, ServerLost
    ├── RemoteError
    ├── Retry
    ├── ConfigError
    └── NotSubscribed
"""

from dataclasses import dataclass, field
from typing import Any

MAX_RETRY_DELAY = 30 * 24 * 3600


class Error(Exception):
    """The base of every error that this library raises."""


class NotExecuted(Error):
    """No copy of the request has started or ever will, so it is safe to try again."""


class Unavailable(NotExecuted):
    """No broker could be reached, or the topic has no queue."""


class SendTimeout(Unavailable, TimeoutError):
    """The deadline passed before the request could be sent."""


class Overloaded(Unavailable):
    """The servers are behind, and one refused the call since it could not have finished in time."""


class NoSuchMethod(NotExecuted):
    """The server has no method of that name that is marked with ``@rpc``."""


class UnsupportedVersion(NotExecuted):
    """The server has no endpoint for that namespace and version."""


class InvalidArguments(NotExecuted):
    """The arguments do not fit the method's signature, or the annotations of its contract."""


class EncodeError(NotExecuted):
    """A value, id or revision cannot be sent as it is, or the message is too large."""


class Closed(NotExecuted):
    """The object is closed, or stayed with the parent of this forked process."""


class OutcomeUnknown(Error):
    """The request may have run, may be running, or may never run."""


class CallTimeout(OutcomeUnknown, TimeoutError):
    """The request was sent, and no answer came in time."""


class ConnectionLost(OutcomeUnknown):
    """The request or its reply may have been lost on the way."""


class ServerLost(OutcomeUnknown):
    """A server took the request, and then died or lost its connection."""


@dataclass
class OriginalError:
    """What a ``RemoteError`` keeps so that the exception can be rebuilt, or be passed on."""

    #: The module and name of each base class of the exception, the nearest first.
    bases: list[Any] = field(default_factory=list)
    #: The attributes of the exception that JSON can carry.
    attributes: dict[str, Any] = field(default_factory=dict)
    #: The ``id`` of the class that the caller got in place of the ``RemoteError``, if any.
    rebuilt_as: int = 0


class RemoteError(Error):
    """The method ran and raised, or its result could not be sent.

    ``exc_type`` and ``module`` name the exception's class, ``message`` is its text and
    ``traceback`` the server's traceback as one string. ``exc_args`` and ``exc_kwargs`` are its
    ``args`` and ``kwargs``. An error that methods passed on keeps the values of the first.
    """

    def __init__(self, exc_type: str, message: str, traceback: str = "", where: str = "") -> None:
        super().__init__(exc_type, message, traceback, where)
        self.exc_type = exc_type
        self.message = message
        self.traceback = traceback
        self.module = ""
        self.exc_args: tuple[Any, ...] = ()
        self.exc_kwargs: dict[str, Any] = {}
        # The topic and the method that raised.
        self._where = where
        self._original = OriginalError()

    def __str__(self) -> str:
        return f"{self._where or 'the method'} raised {self.exc_type}: {self.message}"


def original_of(error: RemoteError) -> OriginalError:
    """This is for the library's own use. Users have no name for it."""
    return error._original


class Retry(Error):
    """Raise it in a cast or in ``on_change`` to have that run again, ``after`` seconds from now.

    No worker is held meanwhile. A cast outlives a restart of its server, and its tenth ``Retry``
    parks it. ``on_change`` waits at least 10 ms, and runs sooner than asked if its resource, or
    what it used, changes. In a call it is an ordinary error.
    """

    def __init__(self, after: float = 5) -> None:
        is_number = isinstance(after, (int, float)) and not isinstance(after, bool)
        if not is_number or not 0 <= after <= MAX_RETRY_DELAY:
            raise ConfigError(f"after must be a number of seconds up to 30 days, not {after!r:.80}")
        super().__init__(after)
        self.after = after

    def __str__(self) -> str:
        return f"try again in {self.after:g} s"


class ConfigError(Error):
    """A bad URL or option, refused credentials, an unknown vhost or a missing permission."""


class NotSubscribed(Error, KeyError):
    """``Watch.get`` was asked for an id that the watch is not subscribed to."""

    # The text is shown as it is, where KeyError would put it in quotes.
    __str__ = Exception.__str__
