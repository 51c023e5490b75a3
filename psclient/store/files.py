"""Reading and writing the raw bytes of a checkpoint's data files, with their checksums."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import google_crc32c
import numpy as np

from psclient.outages import patiently
from psclient.store.specs import RefusedError

FILE_ERROR = "A ps cannot use a file: "
"""The start of a refusal that is an `OSError` on the ps."""

_CHECKED_BYTES = 4 << 20  # at a time, so that they are still in the processor's cache
_FLUSHED_BYTES = 64 << 20  # an object store's client keeps in memory whatever it has yet to send

Extent = tuple[str, int, int]
"""The address of a file, and the offset and the size of some bytes in it."""


FileOpener = Callable[[str, str], Any]
"""Opens a file by its address, with the mode "rb" or "wb"."""


def open_no_file(address: str, mode: str) -> Any:
    raise RefusedError("This store opens no files.")


class FileReader(contextlib.ExitStack):
    """Keeps open the files that it has read, until the end of a `with` block."""

    def __init__(self, opener: FileOpener) -> None:
        super().__init__()
        self._opener = opener
        self._files: dict[str, Any] = {}

    def read_into(self, array: np.ndarray, extents: Sequence[Extent]) -> None:
        """Fills an array with some extents, one after another."""
        rest = bytes_of(array)
        if sum(size for *_, size in extents) != len(rest):
            raise RefusedError("Some saved bytes are not as many as their rows need.")
        for address, offset, size in extents:
            patiently(self._fill, address, offset, rest[:size])
            rest = rest[size:]

    def checksum_of(self, extent: Extent) -> int:
        (address, offset, size), checksum = extent, 0
        room = np.empty(min(size, _CHECKED_BYTES), np.uint8)
        for done in range(0, size, _CHECKED_BYTES):
            run = room[: size - done]
            self.read_into(run, [(address, offset + done, len(run))])
            checksum = extend_checksum(checksum, run)
        return checksum

    def _fill(self, address: str, offset: int, room: np.ndarray) -> None:
        if address not in self._files:
            self._files[address] = self.enter_context(self._opener(address, "rb"))
        file = self._files[address]
        file.seek(offset)
        if len(room) and file.readinto(room) != len(room):
            raise OSError("A data file has become shorter since it was checked.")


class FileWriter:
    """A new file, which is written from its start to its end."""

    def __init__(self, opener: FileOpener, address: str) -> None:
        self._file = patiently(opener, address, "wb")
        self._unflushed = 0

    def append(self, array: np.ndarray, checksum: int = 0) -> int:
        """Writes an array's bytes, and returns `checksum` extended by them."""
        raw = bytes_of(array)
        checksum = extend_checksum(checksum, raw)
        self._file.write(raw.data)
        self._unflushed += len(raw)
        if self._unflushed >= _FLUSHED_BYTES:
            self._file.flush()
            self._unflushed = 0
        return checksum

    def close(self) -> None:
        self._file.close()


def extend_checksum(checksum: int, data: bytes | np.ndarray) -> int:
    """Returns the CRC-32C of what gave `checksum`, followed by `data`."""
    return google_crc32c.extend(checksum, data)


def bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ravel(array).view(np.uint8)
