"""Divides files of records into shards. A shard is a whole file, or a range of a large plain one.

A file has a fixed number of ranges, but their offsets are found whenever a shard is opened, because
a program may rewrite its files between epochs. Positions in checkpoints count on those offsets, so
the way in which they are found must stay as it is.
"""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from psclient import outages, paths
from psclient.data.data_record import DataSource
from psclient.data.readers.file_layouts import ANY_RANGES, FileFormat
from psclient.data.readers.files import File
from psclient.data.readers.storage import HEAD_BYTES, Storage, read_head, storage_of
from psclient.data.shard_layout import Reading, ShardLayout
from psclient.units import check_size

WHOLE_FILE = -1
UNREADABLE = (OSError, tf.errors.OpError)  # by the client, though the workers may be able to read

_MOST_RANGES = 64  # in a dataset; a plain server reads through the bytes before each of them
_LEAST_RANGE_BYTES = 1 << 19
_LEAST_RANGE_BATCHES = 8
# Opening a range costs as much as a few batches. So it has more, while that leaves enough ranges.
_GOOD_RANGE_BATCHES, _ENOUGH_RANGES = 32, 16
_SEARCH_BYTES = (1 << 17, 1 << 22)  # in which to look for the start of a record, in turn
_URLS_TO_CHECK = 8

RecordStart = Callable[[bytes], int | None]
"""Returns an offset at which a record starts in bytes from anywhere in a file, if there is one."""


class FileShard(NamedTuple):
    """Range number `part` of the `parts` of a file.

    Attributes:
        in_format_1: Whether it is read for a position of format 1.
        start: The offset of its first byte. It is set when the shard is opened, as are these:
        end: The offset after its last byte, or `WHOLE_FILE`.
        size: The bytes in the file, if `end` is an offset.
    """

    file: File
    storage: Storage
    part: int = 0
    parts: int = 1
    in_format_1: bool = False
    start: int = 0
    end: int = WHOLE_FILE
    size: int = 0

    @property
    def weight(self) -> int:
        return self.end - self.start

    def __str__(self) -> str:
        return self.file.name


class RangedFormat(FileFormat):
    """The base of each `FileFormat` whose large files are cut into ranges of bytes."""

    mixes = "records"

    def __init__(self, reader: str, batch_size: int, compression: str | None) -> None:
        self._reader, self._compression = reader, compression
        self._batch_size = check_size("batch_size", batch_size)
        storage_of("", compression)

    @abc.abstractmethod
    def inspect(self, files: Sequence[File]) -> tuple[list[FileShard], RecordStart]:
        """Checks some files, and returns each as a whole shard, and what finds their records."""

    @abc.abstractmethod
    def pack(self, shards: list[FileShard], seed: int | None) -> Any:
        """Returns what `read_fn` takes to read some shards, and to mix them if there is a seed."""

    def record_bytes(self, head: bytes) -> int:
        """Returns the usual size of a record in a file that begins with `head`."""
        return len(head) // max(1, head.count(b"\n"))

    def divide(self, files: Sequence[File], range_bytes: int | None) -> ShardLayout:
        wholes, record_start = self.inspect(files)
        range_bytes = self._range_bytes(wholes) if range_bytes == ANY_RANGES else range_bytes
        shards = []
        for whole in wholes:
            can_cut = range_bytes and whole.storage == Storage.PLAIN
            parts = max(1, (whole.file.size or 0) // (range_bytes or 1)) if can_cut else 1
            whole = whole._replace(parts=parts, in_format_1=range_bytes is None)
            shards += [whole._replace(part=part) for part in range(parts)]
        ranges = _Ranges(shards, record_start)

        def load(reading: Reading) -> Any:
            opened = [outages.patiently(ranges.at, index, reading) for index in reading.shards]
            return self.pack(opened, reading.seed)

        keys = [(s.file.name, s.part, s.parts) if s.parts > 1 else s.file.name for s in shards]
        sizes = {file.name: file.size for file in files}
        source = DataSource(self._reader, self._batch_size, sizes, keys, self.mixes)
        return ShardLayout(shards, source, load, {"range_bytes": range_bytes})

    def _checked(
        self, files: Sequence[File], check: Callable[[str, bytes], None]
    ) -> list[FileShard]:
        """Returns each file as a whole shard. It checks the plain ones, but few that are remote."""
        wholes = [FileShard(file, storage_of(file.name, self._compression)) for file in files]
        for index, file in enumerate(w.file for w in wholes if w.storage == Storage.PLAIN):
            if index < _URLS_TO_CHECK or not paths.is_url(file.name):
                with contextlib.suppress(*UNREADABLE):
                    check(file.name, read_head(file, Storage.PLAIN))
        return wholes

    def _range_bytes(self, wholes: list[FileShard]) -> int:
        """Returns the least size of a range, or 0 if no file is large enough to be cut."""
        plain = [whole.file for whole in wholes if whole.storage == Storage.PLAIN]
        total = sum(whole.file.size or 0 for whole in wholes)
        least = max(_LEAST_RANGE_BYTES, total // _MOST_RANGES)
        largest = max(plain, key=lambda file: file.size or 0, default=None)
        if largest and (room := (largest.size or 0) // 2) >= least:
            with contextlib.suppress(*UNREADABLE):
                batch = self._batch_size * self.record_bytes(read_head(largest, Storage.PLAIN))
                good = min(_GOOD_RANGE_BATCHES * batch, total // _ENOUGH_RANGES)
                least = max(least, _LEAST_RANGE_BATCHES * batch, good)
                return least if room >= least else 0
        return 0


class _Ranges:
    """Finds the offsets of each shard."""

    def __init__(self, shards: list[FileShard], record_start: RecordStart) -> None:
        self._shards, self._record_start = shards, record_start
        self._offset = functools.lru_cache(2 * _MOST_RANGES)(self._find_offset)

    def at(self, index: int, reading: Reading) -> FileShard:
        """Returns a shard with its offsets, or raises if they have moved within the epoch."""
        shard = self._shards[index]
        if shard.parts == 1 and reading.seed is None:  # which can always go on by skipping batches
            return shard
        status, first = shard.file.system.get_file_info(shard.file.path), index - shard.part
        if status.size is None:
            raise FileNotFoundError(f"{shard} is no longer there.")
        for other in range(first, first + shard.parts):
            if (size := reading.sizes.get(other, status.size)) != status.size:
                raise ValueError(
                    f"{shard} had {size} bytes when this epoch began to read it, and has "
                    f"{status.size} now, so going on would skip or repeat records. Put it back as "
                    "it was, or make the dataset again to start a new epoch."
                )
        reading.sizes[index] = size
        start, end = (self._offset(first, size, status.mtime_ns, shard.part + n) for n in (0, 1))
        return shard._replace(start=start, end=end, size=size)

    def _find_offset(self, index: int, size: int, changed_at: int, part: int) -> int:
        """Returns where a range starts. One in which no record's start is certain is empty."""
        file, parts = self._shards[index].file, self._shards[index].parts
        if part in (0, parts):
            return size if part else 0
        # A header lies within the first bytes, even of a file that has shrunk.
        first, last = (max(HEAD_BYTES, size * each // parts) for each in (part, part + 1))
        with file.open() as source:
            for length in _SEARCH_BYTES if first < size else ():
                found = self._record_start(source.read_at(min(length, size - first), first))
                if found is not None and first + found < last:
                    return first + found
        return self._offset(index, size, changed_at, part + 1)
