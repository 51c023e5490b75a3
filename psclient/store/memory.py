"""Arrays for tables and frames, and a lock that Python shares with the kernels."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import mmap
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

ALIGNMENT = 64
"""The size of a cache line. TensorFlow takes an array that starts on one without a copy."""
Arrays = Sequence[np.ndarray]
"""What a command returns."""

_MAPPED_BYTES = 1 << 16
_HUGE_PAGE_BYTES = 32 << 20  # in a smaller array, a partly used huge page would waste too much
# A virtual machine can take twice as long to give huge pages, and a step that fills one would wait.
_SMALL_PAGES_FIRST = 64 << 20
_MAP_NORESERVE = 0x4000  # Python names it only from 3.13
_libc = ctypes.CDLL(None)
_exit_type = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.py_object] * 3)
_unlock = _exit_type(("pthread_mutex_unlock", _libc))  # it ignores the last three arguments


def aligned(size: int) -> np.ndarray:
    """Returns so many bytes, with any content, that start on a cache line."""
    return aligned_at(size)[0]


def aligned_at(size: int) -> tuple[Any, int]:
    """Does what `aligned` does, and also returns their address."""
    spare: Any = np.empty(size + ALIGNMENT, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(spare))  # `address_of` takes far longer
    start = -address % ALIGNMENT
    return spare[start : start + size], address + start


def address_of(array: np.ndarray) -> int:
    return array.ctypes.data


class Block:
    """An array of zeros that never moves. A large one takes memory only as it is written.

    Args:
        is_dense: Whether most of a large one will be written, so that huge pages suit it.
        grows: Whether steps fill it from its start. Its first bytes then have small pages.

    Raises:
        MemoryError: There is no room for it among the process's addresses.
    """

    def __init__(
        self, shape: Sequence[int], dtype: Any, *, is_dense: bool = True, grows: bool = False
    ) -> None:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        self._map: mmap.mmap | None = None
        if size < _MAPPED_BYTES:
            raw = aligned(size)
            raw[:] = 0
        else:
            try:
                self._map = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
            except (OSError, OverflowError):
                raise MemoryError(f"There is no room for an array of {size:,} bytes.") from None
            with contextlib.suppress(OSError):  # the system may have no huge pages
                self._map.madvise(mmap.MADV_NOHUGEPAGE)
                if is_dense and size >= _HUGE_PAGE_BYTES and size > grows * _SMALL_PAGES_FIRST:
                    self._map.madvise(mmap.MADV_HUGEPAGE, grows * _SMALL_PAGES_FIRST)
            raw = np.frombuffer(self._map, np.uint8)
        self.array = raw.view(dtype).reshape(shape)
        self.address = address_of(raw)

    def clear(self) -> None:
        """Makes it zeros again, and gives its memory back."""
        if self._map is None:
            self.array[...] = 0
        else:
            self._map.madvise(mmap.MADV_DONTNEED)


class Mutex:
    """The C library's lock at an address. Zeros are one that is free.

    Its `__exit__` is C's own function, since Ctrl-C could stop one in Python as it begins.
    """

    def __init__(self, address: int) -> None:
        self._pointer = ctypes.c_void_p(address)
        self._exit = functools.partial(_unlock, address)

    def __enter__(self) -> None:
        try:
            _libc.pthread_mutex_lock(self._pointer)
        except BaseException:  # a signal's handler runs only after the call has got the lock
            self._exit(None, None, None)
            raise

    __exit__: Any = property(operator.attrgetter("_exit"))
