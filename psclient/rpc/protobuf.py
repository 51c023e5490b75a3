"""Just enough of the protobuf wire format for messages whose classes TensorFlow does not ship."""

from __future__ import annotations

import functools
from collections.abc import Iterator

_DELIMITED = 2


def varint(number: int) -> bytes:
    number &= (1 << 64) - 1
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def read_varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    """Returns the number that starts at `at`, and where it ends."""
    number = shift = 0
    while True:
        byte = data[at]
        at += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, at
        shift += 7


def integer(field: int, value: int) -> bytes:
    return varint(field << 3) + varint(value)


@functools.lru_cache(maxsize=4096)
def header(field: int, length: int) -> bytes:
    """What precedes `length` bytes of a string or message. Lets large payloads go uncopied."""
    return varint(field << 3 | _DELIMITED) + varint(length)


def delimited(field: int, payload: bytes) -> bytes:
    return header(field, len(payload)) + payload


def submessages(message: memoryview, field: int) -> Iterator[memoryview]:
    """Each occurrence of `field`, in a message that has length-delimited fields only."""
    at = 0
    while at < len(message):
        tag, at = read_varint(message, at)
        length, at = read_varint(message, at)
        if tag == field << 3 | _DELIMITED:
            yield message[at : at + length]
        at += length
