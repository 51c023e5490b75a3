"""The layouts of a dataset of files, which are either fixed or followed as they come."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import tensorflow as tf

from psclient.data.data_record import DataSource
from psclient.data.readers import file_systems
from psclient.data.readers.files import File, Pattern, Search, absolute_patterns
from psclient.data.shard_layout import Layouts, Reading, ShardLayout

ANY_RANGES = -1
"""The `range_bytes` that leaves the size of a range to the format."""

_STILL_SECONDS = 1.0  # for which a new file must keep its size
_UNREADABLE_SECONDS = 15.0  # for which a new file that cannot be read may be unfinished


class FileFormat(Protocol):
    """A kind of file, as one dataset reads it. With `needs_a_file`, only files show its types."""

    needs_a_file: bool

    def find(self, pattern: str, hidden: bool) -> tuple[Search, list[File]]:
        """Searches for one pattern, and returns the files to read."""

    def divide(self, files: Sequence[File], range_bytes: int | None) -> ShardLayout:
        """Checks some files, and returns their shards.

        Args:
            range_bytes: The least size of the ranges into which large files are cut. It is 0 if
                none is cut, and `None` for a position of format 1, where even a hidden file counts.
        """

    def read_fn(self) -> Callable[[Any], tf.data.Dataset]:
        """Returns the function that reads what a layout loads. Call it after `divide`."""


class WholeFiles:
    """The `FileFormat` in which each shard is a path, for the user's own `read_fn`."""

    needs_a_file = False

    def __init__(self, read_fn: Callable[[Any], Any]) -> None:
        self.read_fn = lambda: read_fn

    def find(self, pattern: str, hidden: bool) -> tuple[Search, list[File]]:
        return (search := Search(pattern, by_tensorflow=True, hidden=hidden)), search.named

    def divide(self, files: Sequence[File], range_bytes: int | None) -> ShardLayout:
        sizes = {file.name: file.size for file in files}
        saved = {"range_bytes": None if range_bytes is None else 0}
        return ShardLayout([*sizes], DataSource(files=sizes, shard_keys=[*sizes]), None, saved)


class FixedFiles(Layouts):
    """The layouts of the files that match now. A restored epoch keeps the ranges that it had."""

    def __init__(self, pattern: Pattern, file_format: Any) -> None:
        self._patterns, self._format = absolute_patterns(pattern), file_format
        self._files = _find(self._patterns, file_format)
        super().__init__(file_format.divide(self._files, ANY_RANGES))

    def of_position(self, position: dict[str, Any], begun: bool, ended: bool) -> ShardLayout:
        range_bytes = position.get("range_bytes")
        if not begun or range_bytes == self.usual.saved["range_bytes"]:
            return self.usual
        files = _find(self._patterns, self._format, True) if range_bytes is None else self._files
        return self._format.divide(files, range_bytes)


class FollowedFiles(Layouts):
    """The layouts in which each epoch has the files that no earlier epoch had.

    A position holds the size of each file that is `done`, and the name, the size and the number of
    shards of each that is `current`.
    """

    def __init__(self, pattern: Pattern, file_format: FileFormat) -> None:
        self._patterns, self._format = absolute_patterns(pattern), file_format
        self._sizes_since: dict[str, tuple[int | None, float]] = {}  # of the files that are new
        self._next_look = 0.0
        # With the first files a format checks its arguments, and learns its types.
        while not self._new_layout({}, 0) and file_format.needs_a_file:
            time.sleep(_STILL_SECONDS)
        super().__init__(self._layout([], {}, 0))

    def of_position(self, position: dict[str, Any], begun: bool, ended: bool) -> ShardLayout:
        if "done" not in position:
            if begun and not ended:
                raise ValueError(
                    "This checkpoint was saved in the middle of an epoch without follow=True. "
                    "Finish that epoch so, or restore without the dataset."
                )
            return self.usual
        done, current = position["done"], position["current"]
        if ended or not begun:
            return self._layout([], done | {name: size for name, size, _ in current if ended}, 0)
        present = self._look({name: size for name, size, _ in current})
        files = [present[name] for name, *_ in current if name in present]
        layout = self._layout(files, done, position["range_bytes"])
        # A file that has been read may have been deleted since. Its shards keep their places.
        names = [name for name, _, count in current for _ in range(count)]
        places = [place for place, name in enumerate(names) if name in present]
        indexes = {place: index for index, place in enumerate(places)}

        def load(reading: Reading) -> Any:
            if gone := [names[place] for place in reading.shards if place not in indexes]:
                raise FileNotFoundError(f"{gone[0]} was deleted before it had been read.")
            return layout.load(Reading([indexes[p] for p in reading.shards], reading.seed, {}))  # type: ignore[misc]

        source = dataclasses.replace(layout.source, shard_keys=range(len(names)))
        return ShardLayout(names, source, load, layout.saved | {"current": current})

    def after(self, layout: ShardLayout) -> ShardLayout:
        read = {name: size for name, size, _ in layout.saved["current"]}
        saved = self.usual.saved | {"done": layout.saved["done"] | read}
        return dataclasses.replace(self.usual, saved=saved)

    def filled(self, layout: ShardLayout) -> ShardLayout:
        if (began := time.monotonic()) < self._next_look:
            return layout
        found = self._new_layout(layout.saved["done"], _STILL_SECONDS)
        self._next_look = began + max(_STILL_SECONDS / 2, 5 * (time.monotonic() - began)) * (
            not found
        )
        return found or layout

    def whole(self) -> ShardLayout:
        return self._format.divide(_find(self._patterns, self._format), ANY_RANGES)

    def _new_layout(self, done: dict[str, int], still_seconds: float) -> ShardLayout | None:
        """Returns the layout of the new files that have kept their size for a while, if any."""
        new = [file for name, file in self._look(done).items() if file.size and name not in done]
        now, known = time.monotonic(), self._sizes_since
        self._sizes_since = since = {
            name: known[name] if known.get(name, [0])[0] == size else (size, now)
            for name, _, _, size, _ in new
        }
        ready = [file for file in new if now - since[file.name][1] >= still_seconds]
        with contextlib.suppress(ValueError, OSError):
            return self._layout(ready, done, ANY_RANGES) if ready else None
        whole = []
        for file in ready:
            is_young = now - since[file.name][1] < _UNREADABLE_SECONDS
            with contextlib.suppress(*(ValueError, OSError) * is_young):
                self._format.divide([file], 0)
                whole.append(file)
        return self._layout(whole, done, ANY_RANGES) if whole else None

    def _look(self, known: dict[str, int]) -> dict[str, File]:
        """Returns the files that match now, or raises if a `known` one has another size."""
        files = {file.name: file for file in _find(self._patterns, self._format, required=False)}
        for name, file in files.items():
            if known.get(name, file.size) != file.size:
                raise ValueError(
                    f"{name} had {known[name]} bytes when follow=True took it, and has {file.size} "
                    "now. Move it away to go on. Write each file under a name that begins with a "
                    "dot, and rename it when it is whole."
                )
        return files

    def _layout(self, files: list[File], done: dict[str, int], range_bytes: int) -> ShardLayout:
        layout = self._format.divide(files, range_bytes)
        counts = collections.Counter(shard.file.name for shard in layout.shards)
        current = [[file.name, file.size, counts[file.name]] for file in files]
        source = dataclasses.replace(layout.source, shard_keys=range(len(layout.shards)))
        return ShardLayout(
            layout.shards, source, layout.load, layout.saved | {"done": done, "current": current}
        )


def _find(
    patterns: list[str], file_format: FileFormat, hidden: bool = False, required: bool = True
) -> list[File]:
    """Returns the files of all patterns, or raises if one is `required` and has none."""
    files: dict[str, File] = {}
    for pattern in patterns:
        search, found = file_systems.patiently(file_format.find, pattern, hidden)
        if required and not found:
            hint = " Hidden files, markers such as _SUCCESS, and a table's old files do not count."
            raise FileNotFoundError(f"No file matches {search.name}.{hint}")
        files |= {file.name: file for file in found if file.name not in files}
    return [*files.values()]
