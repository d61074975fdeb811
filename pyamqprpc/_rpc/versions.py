"""The version and namespace by which a request picks an endpoint."""

import re

from pyamqprpc._errors import ConfigError

_VERSION = re.compile(r"([0-9]{1,9})\.([0-9]{1,9})(?:\.([0-9]{1,9}))?")


def check_scope(version: object, namespace: object) -> None:
    if version is not None and not parse(version):
        raise ConfigError(f'version must be text such as "1.2", not {version!r:.80}')
    if not isinstance(namespace, (str, type(None))):
        raise ConfigError(f"namespace must be text, not {namespace!r:.80}")


def parse(text: object) -> tuple[int, ...] | None:
    match = _VERSION.fullmatch(text) if isinstance(text, str) else None
    return tuple(map(int, match.groups("0"))) if match else None
