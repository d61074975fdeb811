"""Bytes have a quick reader and writer, which must agree with pydantic's."""

import base64
import random

import pytest

from pyamqprpc import InvalidArguments
from pyamqprpc._rpc.typed.convert import Converter, Misfit

from .kit import echo_api

#: A list of bytes is left to pydantic.
BY_PYDANTIC = Converter(list[bytes], "the list")
SIZES = [0, 1, 2, 3, 49_151, 49_152, 49_153, 200_000]


@pytest.mark.parametrize("annotation", [bytes, bytes | None])
def test_bytes_of_any_size_are_written_as_url_safe_base64(annotation):
    converter = Converter(annotation, "the value")
    for size in SIZES:
        value = random.Random(size).randbytes(size)
        text, _ = converter.encode(value, "value")
        assert text == b'"%b"' % base64.urlsafe_b64encode(value)
        assert converter.decode(text, "value") == value


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "text",
    [
        *('""', '"-_-_"', '"+/+/"', r'"+\/+\/"', '"-_+/"', '"YQ"', '"YR=="', '"YQ==YQ=="'),
        *('"YWJj="', r'"YW\nJj"', '"YW Jj"', '"===="', '"ж"', ' "YWJj" ', '"', "123456", "null"),
    ],
)
def test_a_text_is_read_or_refused_as_within_a_list(text):
    converter = Converter(bytes, "the value")
    try:
        (expected,) = BY_PYDANTIC.decode(f"[{text}]", "value")
    except Misfit:
        with pytest.raises(Misfit):
            converter.decode(text, "value")
    else:
        assert converter.decode(text, "value") == expected


def test_only_optional_bytes_may_be_none(memory_bus):
    optional = echo_api(bytes | None)
    memory_bus.serve("echo", optional())
    client = memory_bus.client("echo")
    # The base64 of these begins with underscores, like a key that needs an envelope.
    for value in (None, b"\xff" * 100_000):
        assert client.call(optional.echo, value) == value
    for value in (None, "text", [1]):
        with pytest.raises(InvalidArguments, match="value"):
            client.call(echo_api(bytes).echo, value)
