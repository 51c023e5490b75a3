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

from psclient.store.memory import ALIGNMENT, aligned_at
from psclient.store.specs import RefusedError

MOST_BYTES = 2 << 30
MOST_TEXT_BYTES = 16 << 20
MOST_ARRAYS = 1 << 20

HEAD = np.dtype(
    [*((name, "<u4") for name in ("magic", "purpose", "arrays", "text")), ("total", "<i8")]
)
"""The head of a frame. The last two are the bytes of its text, and of all of it."""
HEAD_BYTES = HEAD.itemsize

_HEAD = struct.Struct("<4sIIIQ")  # the same, which Python reads faster
_MAGIC = b"PSC3"
_TOO_LARGE = 1 << 42  # no sum of `MOST_ARRAYS` of these overflows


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


_PURPOSES = {each.value: each for each in Purpose}


class Frame:
    """One message, in one buffer.

    Python lays its arrays out only when it is asked for one. A kernel does that for a step's.

    Attributes:
        address: Where the buffer starts.
        starts: Where each array starts within that, once it is known.
    """

    def __init__(self, purpose: Purpose, count: int, total: int) -> None:
        self.purpose, self.text, self._count = purpose, b"", count
        self.buffer, self.address = aligned_at(total)  # it takes memory only as it is written
        self.starts: Any = None
        self._sizes = self.buffer.data[HEAD_BYTES : HEAD_BYTES + 8 * count].cast("q")

    @classmethod
    def blank(cls, purpose: Purpose, text: bytes, sizes: np.ndarray, total: int) -> Frame:
        """Returns a frame whose arrays are yet to be filled, or raises if it would be too large."""
        _check_limits(len(sizes), len(text), total, RefusedError)
        frame = cls(purpose, len(sizes), total)
        head = _HEAD.pack(_MAGIC, purpose, len(sizes), len(text), total) + sizes.tobytes() + text
        frame.buffer.data[: len(head)], frame.text = head, text
        return frame

    @classmethod
    def of(cls, purpose: Purpose, text: bytes = b"", arrays: Sequence[np.ndarray] = ()) -> Frame:
        sizes, starts = [each.nbytes for each in arrays], [0] * len(arrays)
        total = lay_out(sizes, starts, 0, len(sizes), len(text))
        frame = cls.blank(purpose, text, np.array(sizes, np.int64), total)
        frame.starts = starts
        for number, array in enumerate(arrays):
            frame.array(number, array.dtype).reshape(array.shape)[...] = array
        return frame

    @classmethod
    def read(cls, fill: Callable[[memoryview], object]) -> Frame:
        """Returns the next frame of a stream. `fill` fills a buffer from that, or raises.

        Raises:
            MalformedFrameError: It is no frame, or its head shows that it is past a limit.
        """
        fill(head := memoryview(bytearray(HEAD_BYTES)))
        magic, purpose, count, text_size, total = _HEAD.unpack(head)
        text_start = HEAD_BYTES + 8 * count
        if magic != _MAGIC or purpose not in _PURPOSES or total < text_start + text_size:
            raise MalformedFrameError("That is not a frame of this store.")
        _check_limits(count, text_size, total, MalformedFrameError)
        frame = cls(_PURPOSES[purpose], count, total)
        content = frame.buffer.data
        content[:HEAD_BYTES] = head
        fill(content[HEAD_BYTES:])
        frame.text = content[text_start : text_start + text_size].tobytes()
        return frame

    def array(self, number: int, dtype: Any = np.uint8) -> np.ndarray:
        """Returns one array as a vector, without a copy."""
        if self.starts is None:
            starts = [0] * self._count
            if lay_out(self._sizes, starts, 0, self._count, len(self.text)) != len(self.buffer):
                raise RefusedError("The sizes of a frame's arrays do not add up to its own.")
            self.starts = starts
        start = self.starts[number]
        return self.buffer[start : start + self._sizes[number]].view(dtype)

    def arrays(self) -> list[np.ndarray]:
        return [*map(self.array, range(self._count))]


def lay_out(sizes: Any, starts: Any, first: int, count: int, text_bytes: int) -> int:
    """Sets the starts of a frame's `count` arrays from `first` on, and returns all of its bytes.

    The kernels compile it too.
    """
    end = HEAD_BYTES + 8 * count + text_bytes
    for number in range(first, first + count):
        starts[number] = end = (end + ALIGNMENT - 1) & -ALIGNMENT
        end += sizes[number] if 0 <= sizes[number] < _TOO_LARGE else _TOO_LARGE
    return (end + ALIGNMENT - 1) & -ALIGNMENT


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
