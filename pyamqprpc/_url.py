"""Broker URLs. No error raised here quotes the URL, since any part might be a password."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote

from ._errors import ConfigError

_SCHEMES = ("amqp", "amqps", "rabbit", "kombu")  # the last is oslo's other name for "rabbit"
_URL = re.compile(r"(?P<scheme>[A-Za-z]+)://(?P<hosts>[^/?#]*)(?P<rest>.*)", re.DOTALL)
_HOST = re.compile(r"(?:\[(?P<ipv6>[0-9A-Fa-f:.]+)\]|(?P<name>[\w.-]*))(?::(?P<port>[0-9]{1,5}))?")
_NEXT_URL = re.compile(rf"\s*[,;\s]\s*(?=(?:{'|'.join(_SCHEMES)})://)", re.IGNORECASE)
_ESCAPING = "in a user name, password or vhost, write / ? # , @ % as %2F %3F %23 %2C %40 %25"


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    user: str
    password: str = field(repr=False)
    vhost: str
    tls: bool

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Brokers:
    addresses: tuple[Address, ...]
    options: dict[str, str]
    oslo: bool  # spelled rabbit://


def parse(urls: str | Sequence[str]) -> Brokers:
    """Read one URL, several in one string, or a list of them."""
    texts = [urls] if isinstance(urls, str) else urls
    if not isinstance(texts, (list, tuple)) or not all(isinstance(text, str) for text in texts):
        raise ConfigError("the broker URL must be text, or a list of texts")
    parts = [_parse_one(url) for text in texts for url in _NEXT_URL.split(text.strip())]
    if not parts:
        raise ConfigError("the list of broker URLs is empty")
    addresses = tuple(address for part in parts for address in part.addresses)
    if len({(address.vhost, address.tls) for address in addresses}) > 1:
        raise ConfigError("the broker URLs must all have the same vhost, and all use TLS or none")
    if any((part.options, part.oslo) != (parts[0].options, parts[0].oslo) for part in parts):
        raise ConfigError("the broker URLs must all have the same scheme and the same options")
    return Brokers(addresses, parts[0].options, parts[0].oslo)


def _parse_one(url: str) -> Brokers:
    match = _URL.fullmatch(url)
    scheme = match["scheme"].lower() if match else ""
    if not match or scheme not in _SCHEMES:
        raise ConfigError("the broker URL must start with amqp://, amqps:// or rabbit://")
    if "@" in match["rest"] or "#" in match["rest"]:
        raise ConfigError(f"the broker URL has @ or # after the end of its host; {_ESCAPING}")
    path, _, query = match["rest"].partition("?")
    if path != "//" and "/" in path[1:]:
        raise ConfigError(f"the vhost in the broker URL has a slash; {_ESCAPING}")
    vhost = _unescape(path[1:]) or "/"
    if len(vhost.encode()) > 255:
        raise ConfigError("the vhost in the broker URL is longer than the limit of 255 bytes")
    hosts = [host.strip() for host in match["hosts"].split(",")]
    if len(hosts) > 1 and not all(hosts):
        raise ConfigError("the broker URL has a comma with no host beside it")
    if len({"@" in host for host in hosts}) > 1:
        raise ConfigError(
            f"some hosts in the broker URL have credentials and some have none: "
            f"give each host its own; {_ESCAPING}"
        )
    addresses = tuple(_parse_host(host, vhost, scheme == "amqps") for host in hosts)
    options = dict(parse_qsl(query, keep_blank_values=True))
    return Brokers(addresses, options, oslo=not scheme.startswith("amqp"))


def _parse_host(text: str, vhost: str, tls: bool) -> Address:
    credentials, at, place = text.rpartition("@")
    user, colon, password = credentials.partition(":") if at else ("guest", ":", "guest")
    if not user or not colon:
        raise ConfigError("the credentials in the broker URL must be written user:password@")
    match = _HOST.fullmatch(place)
    port = int(match["port"] or (5671 if tls else 5672)) if match else 0
    if not match or not 0 < port < 65536:
        raise ConfigError(
            "the broker URL has a bad host or port: write host, host:port or [IPv6]:port, "
            "with a port from 1 to 65535"
        )
    host = match["ipv6"] or match["name"] or "localhost"
    try:
        host.encode("idna")
    except UnicodeError:
        raise ConfigError("a host name in the broker URL has an empty or overlong part") from None
    return Address(host, port, _unescape(user), _unescape(password), vhost, tls)


def _unescape(text: str) -> str:
    try:
        return unquote(text.encode(), errors="strict")
    except UnicodeError:
        raise ConfigError(f"the broker URL has a %-escape that is not UTF-8; {_ESCAPING}") from None
