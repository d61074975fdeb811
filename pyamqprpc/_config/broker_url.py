"""Broker URLs. No error raised here quotes the URL, since any part might be a password."""

import contextlib
import encodings.idna  # noqa: F401 (Python would import this codec late, at its first use.)
import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote

from pyamqprpc._errors import ConfigError

_OSLO_SCHEMES = ("rabbit", "kombu")
_SCHEMES = ("amqp", "amqps", "pyamqp", "memory", *_OSLO_SCHEMES)  # kombu writes amqp as pyamqp.
# Documents and files of settings put these characters round a URL.
_QUOTES = "\"'`\u2018\u2019\u201c\u201d<>"
# The rest of a URL is its path and its query.
_URL = re.compile(r"(?P<scheme>[A-Za-z]+)://(?P<hosts>[^/?#]*)(?P<rest>.*)")
# A host is an IPv6 address in brackets or a name, and may have a port.
_HOST = re.compile(r"(?:\[(?P<ipv6>[\w:.%-]+)\]|(?P<name>[\w.-]+))(?::(?P<port>[0-9]{1,5}))?")
# A comma, semicolon or space separates two URLs only if a scheme follows it.
_NEXT_URL = re.compile(rf"[,;\s](?=[{_QUOTES}]?(?:{'|'.join(_SCHEMES)})://)", re.IGNORECASE)
# Copying leaves spaces and invisible characters at either end, and a list leaves its separator.
_PADDING = re.compile(r"\A[\s\ufeff\u200b]+|[\s\u200b,;]+\Z")
_ESCAPING = (
    "in a user name, password or vhost, write / ? # , @ % and a space as %2F %3F %23 %2C %40 %25 "
    "and %20"
)


@dataclass(frozen=True)
class Address:
    """One broker, and how to log in to it."""

    host: str
    port: int
    user: str
    password: str = field(repr=False)
    vhost: str
    tls: bool
    #: Whether the client certificate is the login, in place of the user and the password.
    external: bool = False

    @property
    def in_memory(self) -> bool:
        """Whether it is a ``memory://`` broker. ``host`` is then its name."""
        return not self.port

    def __str__(self) -> str:
        if self.in_memory:
            return f"memory://{self.host}"
        if ":" in self.host:
            return f"[{self.host}]:{self.port}"
        return f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Brokers:
    """All that one or more URLs say."""

    #: The brokers, in the order in which they were written.
    addresses: tuple[Address, ...]
    #: The options of the query, with their names in lower case.
    options: dict[str, str]
    #: Whether the scheme is one of oslo.messaging's, such as rabbit://.
    oslo: bool


def parse(urls: str | Sequence[str]) -> Brokers:
    """Read one URL, several in one string, or a list of them."""
    texts = [urls] if isinstance(urls, str) else urls
    if not isinstance(texts, (list, tuple)) or not all(isinstance(text, str) for text in texts):
        raise ConfigError("the broker URL must be text, or a list of texts")
    parts = [_parse_one(_trim(url)) for text in texts for url in _split(text)]
    if not parts:
        raise ConfigError("the list of broker URLs is empty")
    addresses = tuple(address for part in parts for address in part.addresses)
    if len(addresses) > 1 and any(address.in_memory for address in addresses):
        raise ConfigError("a memory:// URL cannot be one of several")
    if len({(address.vhost, address.tls) for address in addresses}) > 1:
        raise ConfigError("the broker URLs must all have the same vhost, and all use TLS or none")
    first = parts[0]
    if any(part.options != first.options or part.oslo != first.oslo for part in parts):
        raise ConfigError("the broker URLs must all have the same scheme and the same options")
    return Brokers(addresses, first.options, first.oslo)


def _split(text: str) -> list[str]:
    """Split a text into its URLs. Quotes may stand round the whole text, or round each URL."""
    urls = _NEXT_URL.split(_PADDING.sub("", text))
    # If the first URL has an opening quote but no closing one, the quotes go round the whole text.
    if _trim(urls[0]).startswith(tuple(_QUOTES)):
        return _NEXT_URL.split(_trim(text))
    return urls


def _trim(text: str) -> str:
    """Take off what copying, or a file of settings, leaves round a URL."""
    text = _PADDING.sub("", text)
    if len(text) > 1 and text[0] in _QUOTES and text[-1] in _QUOTES:
        return text[1:-1].strip()
    return text


def _parse_one(url: str) -> Brokers:
    if not url.isprintable():
        raise ConfigError("the broker URL has a line break, or a character that cannot be printed")
    match = _URL.fullmatch(url)
    scheme = match["scheme"].lower() if match else ""
    if not match or scheme not in _SCHEMES:
        raise ConfigError(
            "the broker URL must start with amqp://, amqps://, rabbit:// or memory://"
        )
    if scheme == "memory":
        return _parse_memory(match["hosts"] + match["rest"])
    if "@" in match["rest"] or "#" in match["rest"]:
        raise ConfigError(f"the broker URL has @ or # after the end of its host; {_ESCAPING}")
    oslo = scheme in _OSLO_SCHEMES
    path, _, query = match["rest"].partition("?")
    vhost = _parse_vhost(path[1:], oslo)
    hosts = [host.strip() for host in match["hosts"].split(",")]
    if len(hosts) > 1 and not all(hosts):
        raise ConfigError(f"the broker URL has a comma with no host beside it; {_ESCAPING}")
    if len({"@" in host for host in hosts}) > 1:
        raise ConfigError(
            f"some hosts in the broker URL have credentials and some have none: "
            f"give each host its own; {_ESCAPING}"
        )
    addresses = tuple(_parse_host(host, vhost, scheme == "amqps") for host in hosts)
    return Brokers(addresses, _parse_query(query), oslo)


def _parse_query(query: str) -> dict[str, str]:
    options: dict[str, str] = {}
    for raw_key, raw_value in parse_qsl(query, keep_blank_values=True):
        key = raw_key.strip().lower()
        value = raw_value.strip()
        if options.get(key, value) != value:
            raise ConfigError("the broker URL gives an option twice, with different values")
        options[key] = value
    return options


def _parse_memory(name: str) -> Brokers:
    if "@" in name or "?" in name:
        raise ConfigError("a memory:// URL has only a name, and no credentials or options")
    address = Address(host=name.strip(" /"), port=0, user="", password="", vhost="/", tls=False)
    return Brokers((address,), {}, oslo=False)


def _parse_vhost(text: str, oslo: bool) -> str:
    # To oslo, "host//nova" is the vhost "/nova". AMQP's clients disagree about such a URL, so a
    # slash is allowed only with oslo's schemes, and never at the end.
    has_doubtful_slash = text.endswith("/") if oslo else "/" in text
    if has_doubtful_slash and text != "/":
        raise ConfigError(f"the vhost in the broker URL has a slash: remove it, or, {_ESCAPING}")
    if re.search(f"[,;&={_QUOTES}]", text):
        raise ConfigError(
            "the vhost in the broker URL has a quote or one of , ; & =: put hosts before it and "
            "options behind a ?, or percent-encode it"
        )
    vhost = _unescape(text) or "/"
    if len(vhost.encode()) > 255:
        raise ConfigError("the vhost in the broker URL is longer than the limit of 255 bytes")
    return vhost


def _parse_host(text: str, vhost: str, tls: bool) -> Address:
    credentials, at_sign, place = text.rpartition("@")
    if not at_sign:
        credentials = "guest:guest"
    user, colon, password = credentials.partition(":")
    if not user or not colon:
        raise ConfigError(
            f"the credentials in the broker URL must be written user:password@; {_ESCAPING}"
        )
    match = _HOST.fullmatch(place)
    if match:
        default_port = 5671 if tls else 5672
        port = int(match["port"] or default_port)
        host = _normal_host(match["name"], match["ipv6"])
        if host and 0 < port < 65536:
            return Address(host, port, _unescape(user), _unescape(password), vhost, tls)
    raise ConfigError(
        "the broker URL has a bad or missing host or port: write host, host:port or [IPv6]:port, "
        "with a port from 1 to 65535"
    )


def _normal_host(name: str | None, ipv6: str) -> str | None:
    """Return the usual spelling of a name or an IPv6 address, or ``None`` if it is not valid."""
    try:
        if name is None:
            # In a URL, the % before a zone such as eth0 is itself escaped.
            return str(ipaddress.IPv6Address(ipv6.replace("%25", "%", 1)))
        # Digits and dots must be a whole address, since the resolver would even accept "5672".
        if re.fullmatch("[0-9.]+", name):
            return str(ipaddress.IPv4Address(name))
        return name.encode("idna").decode().lower()
    except ValueError:
        return None


def _unescape(text: str) -> str:
    """Percent-decode. A lone % is kept, but text that also has real escapes is refused."""
    if text != text.strip():
        raise ConfigError(f"the broker URL has a stray space; {_ESCAPING}")
    escapes = len(re.findall("%[0-9A-Fa-f]{2}", text))
    if escapes in (0, text.count("%")):
        # A UnicodeError holds the password, so it must not become the cause of our error.
        with contextlib.suppress(UnicodeError):
            return unquote(text, errors="strict")
    raise ConfigError(f"the broker URL has a % that is no escape of UTF-8; {_ESCAPING}")
