"""The error tree. Each branch stands for one thing that a caller can conclude.

::

    Error
    ├── NotExecuted
    │   ├── Unavailable ── SendTimeout
    │   └── NoSuchMethod, UnsupportedVersion, InvalidArguments, EncodeError, Closed
    ├── OutcomeUnknown
    │   └── CallTimeout, ConnectionLost, ServerLost
    ├── RemoteError
    ├── ConfigError
    └── NotSubscribed
"""


class Error(Exception):
    """The base of every error that this library raises."""


class NotExecuted(Error):
    """No copy of the request has started or ever will, so it is safe to try again."""


class Unavailable(NotExecuted):
    """No broker could be reached, or the topic has no queue."""


class SendTimeout(Unavailable, TimeoutError):
    """The deadline passed before the request could be sent."""


class NoSuchMethod(NotExecuted):
    """The server has no method of that name that is marked with ``@rpc``."""


class UnsupportedVersion(NotExecuted):
    """The server has no endpoint for that namespace and version."""


class InvalidArguments(NotExecuted):
    """The arguments do not fit the method's signature."""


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


class RemoteError(Error):
    """The method ran and raised, or its result could not be sent.

    ``exc_type`` is the name of the exception's class, ``message`` its text and ``traceback`` the
    server's traceback as one string.
    """

    def __init__(self, exc_type: str, message: str, traceback: str = "", where: str = "") -> None:
        super().__init__(exc_type, message, traceback, where)
        self.exc_type = exc_type
        self.message = message
        self.traceback = traceback
        self._where = where

    def __str__(self) -> str:
        return f"{self._where or 'the method'} raised {self.exc_type}: {self.message}"


class ConfigError(Error):
    """A bad URL or option, refused credentials, an unknown vhost or a missing permission."""


class NotSubscribed(Error, KeyError):
    """``Watch.get`` was asked for an id that the watch is not subscribed to."""

    __str__ = Exception.__str__  # KeyError would quote the sentence
