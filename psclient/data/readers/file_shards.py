"""Divides files into shards. A shard is a whole file, or one range of a large plain file.

A file has a fixed number of ranges, but their offsets are found whenever a shard is opened, because
a program may rewrite its files between epochs. Positions in checkpoints count on those offsets, so
the way in which they are found must stay as it is.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from psclient import paths
from psclient.data.data_record import DataSource
from psclient.data.readers import files
from psclient.data.readers.storage import HEAD_BYTES, Storage, read_head
from psclient.data.shard_layout import ShardLayout
from psclient.tfcompat.data import dataset_steps

WHOLE_FILE = -1

_MOST_RANGES = 64  # in a dataset; a plain server reads through the bytes before each of them
_LEAST_RANGE_BYTES = 1 << 19
_LEAST_RANGE_BATCHES = 8
_SEARCH_BYTES = (1 << 17, 1 << 22)  # in which to look for the start of a record, in turn
_URLS_TO_CHECK = 8


class FileShard(NamedTuple):
    """What a worker is told of its shard. Within a `read_fn` each field is a tensor.

    Attributes:
        path: The file.
        storage: A `Storage` number.
        skip_lines: How many of the shard's lines come before its data.
        start: The offset of its first byte.
        end: The offset after its last byte, or `WHOLE_FILE`.
        size: The bytes in the file. It is set if `end` is.
    """

    path: Any
    storage: Any
    skip_lines: Any = 0
    start: Any = 0
    end: Any = WHOLE_FILE
    size: Any = 0


class FileFormat(Protocol):
    """A kind of file, as it applies to the files of one dataset.

    Attributes:
        files: Each file as a whole shard.
    """

    files: Sequence[FileShard]

    def record_bytes(self, head: bytes) -> int:
        """Returns the usual size of a record in a file that begins with `head`."""

    def record_start(self, data: bytes) -> int | None:
        """Returns an offset at which a record starts in bytes from anywhere in a file, if any."""

    def read(self, shard: FileShard, ranges: bool) -> tf.data.Dataset:
        """Returns a shard's batches. `ranges` says whether any shard of the dataset has an end."""


def whole_files(pattern: files.Pattern, read_fn: Callable[[Any], Any]) -> ShardLayout:
    """Returns the layout in which each shard is a path, for the user's own `read_fn`."""
    patterns = files.absolute_patterns(pattern)

    def layout(range_bytes: int | None) -> ShardLayout:
        sizes = files.matching_files(patterns, hidden=range_bytes is None)
        source = DataSource(files=sizes, shard_keys=[*sizes])
        return ShardLayout([*sizes], read_fn, source, None, range_bytes, layout)

    return layout(0)


def files_in_ranges(
    reader: str,
    pattern: files.Pattern,
    batch_size: int,
    format_of: Callable[[list[str], bool], FileFormat],
) -> ShardLayout:
    """Returns the layout in which large plain files are cut into ranges.

    Args:
        reader: The name of the constructor.
        pattern: Its argument.
        batch_size: Its argument.
        format_of: Takes the paths, and whether to read them for a position of format 1.
    """
    patterns = files.absolute_patterns(pattern)
    sizes = files.matching_files(patterns)
    file_format = format_of([*sizes], False)

    def layout(range_bytes: int | None) -> ShardLayout:
        found, form = sizes, file_format
        if range_bytes is None:
            found = files.matching_files(patterns, hidden=True)
            form = format_of([*found], True)
        ranges = _Ranges(form, found, range_bytes or 0)
        source = DataSource(reader, batch_size, files=found, shard_keys=ranges.keys)
        return ShardLayout(ranges.files, ranges.read_fn(), source, ranges.at, range_bytes, layout)

    return layout(_range_bytes(file_format, sizes, batch_size))


def check_heads(shards: Sequence[FileShard], check: Callable[[str, bytes], None]) -> None:
    """Calls `check` with the start of each plain file, but of only a few if they are remote."""
    plain = [shard.path for shard in shards if shard.storage == Storage.PLAIN]
    for index, path in enumerate(plain):
        if index < _URLS_TO_CHECK or not paths.is_url(path):
            try:
                head = read_head(path, Storage.PLAIN)
            except tf.errors.OpError:  # only the workers need to be able to read it
                continue
            check(path, head)


def _range_bytes(file_format: FileFormat, sizes: Mapping[str, int | None], batch_size: int) -> int:
    """Returns the least size of a range, or 0 if no file is large enough to be cut."""
    plain = [file.path for file in file_format.files if file.storage == Storage.PLAIN]
    largest = max(plain, key=lambda path: sizes[path] or 0, default="")
    room = (sizes.get(largest) or 0) // 2
    least = max(_LEAST_RANGE_BYTES, sum(filter(None, sizes.values())) // _MOST_RANGES)
    if room < least:
        return 0
    try:
        record_bytes = file_format.record_bytes(read_head(largest, Storage.PLAIN))
    except tf.errors.OpError:  # the client cannot read it, so it could not find offsets either
        return 0
    least = max(least, _LEAST_RANGE_BATCHES * batch_size * record_bytes)
    return least if room >= least else 0


class _Ranges:
    """Divides files into shards by byte ranges of one size, and finds each shard's offsets.

    Attributes:
        files: The whole file of each shard.
        keys: What identifies each shard in a position.
    """

    def __init__(self, form: FileFormat, sizes: Mapping[str, int | None], range_bytes: int) -> None:
        self._format = form
        self.files: list[FileShard] = []
        self.keys: list[Any] = []
        self._parts: list[tuple[int, int]] = []  # each shard's number in its file, and of how many
        for file in form.files:
            can_cut = range_bytes and file.storage == Storage.PLAIN
            count = max(1, (sizes[file.path] or 0) // range_bytes) if can_cut else 1
            for part in range(count):
                self.files.append(file)
                self.keys.append((file.path, part, count) if count > 1 else file.path)
                self._parts.append((part, count))
        self._offset = functools.lru_cache(2 * _MOST_RANGES)(self._find_offset)

    def read_fn(self) -> Callable[[FileShard], tf.data.Dataset]:
        """Returns the function that reads what `at` returns."""
        form, ranges = self._format, any(map(self._has_end, range(len(self.files))))

        @tf.autograph.experimental.do_not_convert
        def read(shard: FileShard) -> tf.data.Dataset:
            numbers = [tf.convert_to_tensor(number, tf.int64) for number in shard[1:]]
            batches = form.read(FileShard(tf.convert_to_tensor(shard.path), *numbers), ranges)
            return dataset_steps.untuned(batches)

        return read

    def at(self, index: int) -> FileShard:
        """Returns a shard, with the offsets that it has in its file now."""
        file, (part, count) = self.files[index], self._parts[index]
        if not self._has_end(index):
            return file
        status = tf.io.gfile.stat(file.path)
        start, end = (
            self._offset(file.path, status.length, status.mtime_nsec, each, count)
            for each in (part, part + 1)
        )
        skip_lines = 0 if part else file.skip_lines
        return file._replace(skip_lines=skip_lines, start=start, end=end, size=status.length)

    def _has_end(self, index: int) -> bool:
        return self._parts[index][1] > 1 or self.files[index].storage == Storage.CR_LINES

    def _find_offset(self, path: str, size: int, changed_at: int, part: int, count: int) -> int:
        """Returns where a range starts. One in which no record's start is certain is empty."""
        if part in (0, count):
            return size if part else 0
        # A header lies within the first bytes, even of a file that has shrunk.
        first, last = (max(HEAD_BYTES, size * each // count) for each in (part, part + 1))
        with tf.io.gfile.GFile(path, "rb") as file:
            for length in _SEARCH_BYTES if first < size else ():
                file.seek(first)
                found = self._format.record_start(file.read(length))
                if found is not None and first + found < last:
                    return first + found
        return self._offset(path, size, changed_at, part + 1, count)
