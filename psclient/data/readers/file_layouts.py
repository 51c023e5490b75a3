"""What a kind of file must provide, and the layouts of a fixed set of files."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from psclient import outages
from psclient.data.data_record import DataSource
from psclient.data.readers.files import File, Pattern, Search, absolute_patterns
from psclient.data.shard_layout import Layouts, ShardLayout

ANY_RANGES = -1
"""The `range_bytes` that leaves the size of a range to the format."""


class FileFormat(abc.ABC):
    """A kind of file, as one dataset reads it. With `needs_a_file`, only files show its types."""

    needs_a_file = False
    by_tensorflow = True  # whether TensorFlow's ops may have to open the files

    def find(self, pattern: str, hidden: bool) -> tuple[Search, list[File]]:
        """Searches for one pattern, and returns the files to read."""
        search = Search(pattern, by_tensorflow=self.by_tensorflow, hidden=hidden)
        return search, search.named

    @abc.abstractmethod
    def divide(self, files: Sequence[File], range_bytes: int | None) -> ShardLayout:
        """Checks some files, and returns their shards.

        Args:
            range_bytes: The least size of the ranges into which large files are cut. It is 0 if
                none is cut, and `None` for a position of format 1, where even a hidden file counts.
        """

    @abc.abstractmethod
    def read_fn(self) -> Callable[[Any], tf.data.Dataset]:
        """Returns the function that reads what a layout loads. Call it after `divide`."""


class WholeFiles(FileFormat):
    """The `FileFormat` in which each shard is a path, for the user's own `read_fn`."""

    def __init__(self, read_fn: Callable[[Any], Any]) -> None:
        self._read_fn = read_fn

    def read_fn(self) -> Callable[[Any], tf.data.Dataset]:
        return self._read_fn

    def divide(self, files: Sequence[File], range_bytes: int | None) -> ShardLayout:
        sizes = {file.name: file.size for file in files}
        saved = {"range_bytes": None if range_bytes is None else 0}
        return ShardLayout([*sizes], DataSource(files=sizes, shard_keys=[*sizes]), None, saved)


class FixedFiles(Layouts):
    """The layouts of the files that match now. A restored epoch keeps the ranges that it had."""

    def __init__(self, pattern: Pattern, file_format: FileFormat) -> None:
        self._patterns, self._format = absolute_patterns(pattern), file_format
        self._files = find_files(self._patterns, file_format)
        super().__init__(file_format.divide(self._files, ANY_RANGES))

    def of_position(self, position: dict[str, Any], begun: bool, ended: bool) -> ShardLayout:
        range_bytes = position["range_bytes"]
        if not begun or range_bytes == self.usual.saved["range_bytes"]:
            return self.usual
        files = (
            find_files(self._patterns, self._format, True) if range_bytes is None else self._files
        )
        return self._format.divide(files, range_bytes)


def find_files(
    patterns: list[str], file_format: FileFormat, hidden: bool = False, required: bool = True
) -> list[File]:
    """Returns the files of all patterns, or raises if one is `required` and has none.

    Each file's `below` is given the number of its pattern in front.
    """
    files: dict[str, File] = {}
    for number, pattern in enumerate(patterns):
        search, found = outages.patiently(file_format.find, pattern, hidden)
        if required and not found:
            hint = " Hidden files, markers such as _SUCCESS, and a table's old files do not count."
            raise FileNotFoundError(f"No file matches {search.name}.{hint}")
        for file in found:
            files.setdefault(file.name, file._replace(below=f"{number}{file.below}"))
    return [*files.values()]
