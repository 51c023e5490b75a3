"""`Frame`, the one kind of message between a store and its callers.

A frame is a head, the size of each array, a JSON text, and the arrays as raw bytes, each of which
starts on a cache line. The receiver knows their types, so nothing is unpickled. All numbers are
little-endian.
"""

from __future__ import annotations

import enum
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from psclient.store.memory import ALIGNMENT, address_of, aligned
from psclient.store.specs import RefusedError

MOST_BYTES = 2 << 30
MOST_TEXT_BYTES = 16 << 20
MOST_ARRAYS = 1 << 20

_MAGIC = b"PSC3"
_HEAD = struct.Struct("<4sIIIQ")  # the magic, the purpose, the arrays, the text's bytes, all bytes


class Purpose(enum.IntEnum):
    """What a frame is for. A store answers each but `PUSH`, with one of the last three."""

    HELLO = 1
    ASK = 2
    PULL = 3
    PUSH = 4
    SYNC = 5
    DONE = 6
    REFUSED = 7
    UNREACHABLE = 8


class MalformedFrameError(RefusedError):
    """Some bytes are not a frame, so nothing that follows them can be read."""


class Frame:
    """One message, in one buffer.

    Attributes:
        sizes: The bytes of each array.
        addresses: Where each array starts, for the kernels.
    """

    def __init__(
        self, purpose: Purpose, text: bytes, sizes: np.ndarray, starts: np.ndarray, buffer: Any
    ) -> None:
        self.purpose, self.text, self.sizes, self.buffer = purpose, text, sizes, buffer
        self.addresses = starts + address_of(buffer)
        self._starts, self._sizes = starts.tolist(), sizes.tolist()

    @classmethod
    def blank(cls, purpose: Purpose, text: bytes, sizes: np.ndarray) -> Frame:
        """Returns a frame whose arrays are yet to be filled, or raises if it would be too large."""
        text_start = _HEAD.size + 8 * len(sizes)
        starts, total = _lay_out(text_start + len(text), sizes)
        _check_limits(len(sizes), len(text), total, RefusedError)
        buffer = aligned(total)
        head = _HEAD.pack(_MAGIC, purpose, len(sizes), len(text), total) + sizes.tobytes() + text
        buffer.data[: len(head)] = head
        return cls(purpose, text, sizes, starts, buffer)

    @classmethod
    def room(cls, sizes: np.ndarray) -> Frame:
        """Returns blank arrays of any size in one buffer, which is never sent."""
        starts, total = _lay_out(0, sizes)
        return cls(Purpose.DONE, b"", sizes, starts, aligned(total))

    @classmethod
    def of(cls, purpose: Purpose, text: bytes = b"", arrays: Sequence[np.ndarray] = ()) -> Frame:
        frame = cls.blank(purpose, text, np.array([each.nbytes for each in arrays], np.int64))
        for number, array in enumerate(arrays):
            frame.array(number, array.dtype).reshape(array.shape)[...] = array
        return frame

    @classmethod
    def read(cls, fill: Callable[[memoryview], object]) -> Frame:
        """Returns the next frame of a stream. `fill` fills a buffer from that, or raises.

        Raises:
            MalformedFrameError: It is no frame, or its head shows that it is past a limit.
        """
        head = bytearray(_HEAD.size)
        fill(memoryview(head))
        magic, purpose, count, text_size, total = _HEAD.unpack(head)
        text_start = _HEAD.size + 8 * count
        if magic != _MAGIC or not 1 <= purpose <= len(Purpose) or total < text_start + text_size:
            raise MalformedFrameError("That is not a frame of this store.")
        _check_limits(count, text_size, total, MalformedFrameError)
        buffer = aligned(total)  # it takes memory only as the bytes arrive
        fill(buffer.data[_HEAD.size :])
        sizes = buffer[_HEAD.size : text_start].view(np.int64)
        starts, expected = _lay_out(text_start + text_size, sizes)
        if expected != total or (count and sizes.view(np.uint64).max() > total):
            raise MalformedFrameError("The sizes of a frame's arrays do not add up to its own.")
        text = buffer[text_start : text_start + text_size].tobytes()
        return cls(Purpose(purpose), text, sizes, starts, buffer)

    def array(self, number: int, dtype: Any = np.uint8) -> np.ndarray:
        """Returns one array as a vector, without a copy."""
        start = self._starts[number]
        return self.buffer[start : start + self._sizes[number]].view(dtype)

    def arrays(self) -> list[np.ndarray]:
        return [*map(self.array, range(len(self._sizes)))]


def _lay_out(first: int, sizes: np.ndarray) -> tuple[np.ndarray, int]:
    """Returns where each array starts if all follow the byte `first`, and where the last ends."""
    padded = (sizes + (ALIGNMENT - 1)) & -ALIGNMENT
    start = (first + ALIGNMENT - 1) & -ALIGNMENT
    ends = padded.cumsum() + start
    return ends - padded, int(ends[-1]) if len(ends) else start


def _check_limits(count: int, text_size: int, total: int, error: type[Exception]) -> None:
    for size, most, unit in (
        (total, MOST_BYTES, "bytes"),
        (text_size, MOST_TEXT_BYTES, "bytes of text"),
        (count, MOST_ARRAYS, "arrays"),
    ):
        if size > most:
            raise error(
                f"One message to or from a ps would have {size:,} {unit}, and the most is "
                f"{most:,}. Use smaller batches, or look up rows and not whole tables."
            )
