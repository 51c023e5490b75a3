"""Writes and reads protobuf's wire format, for the messages whose classes TensorFlow does not ship.

A message is a series of fields. Each starts with a tag, which holds the field's number and its wire
type. The wire type says how long the field is, so a reader can skip fields that it does not know.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator

_VARINT, _FIXED_64, _DELIMITED, _FIXED_32 = 0, 1, 2, 5  # TensorFlow's messages have no groups
_FIXED_SIZES = {_FIXED_64: 8, _FIXED_32: 4}
_MAX_VARINT_BYTES = 10


def varint(number: int) -> bytes:
    """Encodes a 64-bit integer with seven bits to a byte, lowest first."""
    number &= (1 << 64) - 1
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def integer(field: int, value: int) -> bytes:
    """Encodes a field of type `int64` or `bool`."""
    return varint(field << 3 | _VARINT) + varint(value)


def fixed64(field: int, value: int) -> bytes:
    """Encodes a field of type `fixed64`."""
    return varint(field << 3 | _FIXED_64) + struct.pack("<Q", value)


@functools.lru_cache(maxsize=4096)
def header(field: int, length: int) -> bytes:
    """Encodes what comes before a string or a message of `length` bytes.

    A caller that joins headers and payloads only once avoids copying large payloads.
    """
    return varint(field << 3 | _DELIMITED) + varint(length)


def delimited(field: int, payload: bytes) -> bytes:
    """Encodes a field that holds a string or a serialized message."""
    return header(field, len(payload)) + payload


def map_entry(field: int, key: bytes, value: bytes) -> bytes:
    """Encodes one entry of a map from strings to messages."""
    return delimited(field, delimited(1, key) + delimited(2, value))


def read_varint(data: bytes | memoryview, offset: int) -> tuple[int, int]:
    """Returns the unsigned number that starts at `offset`, and the offset that follows it.

    Raises:
        ValueError: The data ends within the number, or the number is too long.
    """
    number = shift = 0
    while shift < 7 * _MAX_VARINT_BYTES:
        try:
            byte = data[offset]
        except IndexError:
            raise _truncated(data, "a number") from None
        offset += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, offset
        shift += 7
    raise _malformed(f"a number is longer than {_MAX_VARINT_BYTES} bytes")


def submessages(message: memoryview, field: int) -> Iterator[memoryview]:
    """Yields each string or message in `field` without copying it, and skips all other fields.

    Raises:
        ValueError: The message is truncated or malformed.
    """
    offset, size = 0, len(message)
    while offset < size:
        tag, offset = read_varint(message, offset)
        number, wire_type, length = tag >> 3, tag & 7, 0
        if wire_type == _DELIMITED:
            length, offset = read_varint(message, offset)
        elif wire_type == _VARINT:
            _, offset = read_varint(message, offset)
        elif wire_type in _FIXED_SIZES:
            length = _FIXED_SIZES[wire_type]
        else:
            raise _malformed(f"field {number} has the unknown wire type {wire_type}")
        if offset + length > size:
            raise _truncated(message, f"field {number}")
        if number == field and wire_type == _DELIMITED:
            yield message[offset : offset + length]
        offset += length


def _truncated(data: bytes | memoryview, where: str) -> ValueError:
    return ValueError(
        f"A protobuf message is truncated: it ends within {where}, after {len(data)} bytes."
    )


def _malformed(cause: str) -> ValueError:
    return ValueError(f"A protobuf message is malformed: {cause}.")
