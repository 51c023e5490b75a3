"""The layouts of `follow=True`, in which each epoch has the files that no earlier epoch had.

A position holds the key, the size and the number of shards of each file that is `current`, the
`stamps` of those that have been opened, and the size and the stamp of each that is `done`. A file's
*key* is its `below`, so the folder may move. Its *stamp* is its time and a checksum of its ends,
which tell it from another file of that name and size.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import time
import zlib
from typing import Any, NoReturn

from psclient.data.readers.file_layouts import ANY_RANGES, FileFormat, find_files
from psclient.data.readers.file_shards import UNREADABLE
from psclient.data.readers.files import File, Pattern, absolute_patterns, map_files
from psclient.data.shard_layout import Layouts, Reading, ShardLayout

_STILL_SECONDS = 1.0  # for which a new file must keep its size
_UNREADABLE_SECONDS = 15.0  # for which a new file that cannot be read may be unfinished
_END_BYTES = 1 << 12


class FollowedFiles(Layouts):
    """The layouts of a dataset that follows its files. The `usual` one has no shards yet."""

    def __init__(self, pattern: Pattern, file_format: FileFormat) -> None:
        self._patterns, self._format = absolute_patterns(pattern), file_format
        self._since: dict[tuple[str, int | None], float] = {}  # when each new file got its size
        self._next_look = 0.0
        self._copies: dict[str, int | None] = {}  # the time at which each matched its checksum
        # With the first files a format checks its arguments, and learns its types.
        while not self._new_layout({}, 0) and file_format.needs_a_file:
            time.sleep(_STILL_SECONDS)
        super().__init__(self._layout([], {}, 0))

    def of_position(self, position: dict[str, Any], begun: bool, ended: bool) -> ShardLayout:
        done, current = position.get("done", {}), position.get("current", [])
        stamps = position.get("stamps", {})
        sizes = {key: [size] for key, size, _ in current}
        if ended or not begun:
            read = {key: size + stamps[key] for key, size in sizes.items()}
            saved = self.usual.saved | {"done": done | read if ended else done}
            return dataclasses.replace(self.usual, saved=saved)
        present = self._look(sizes)
        files = [present[key] for key in sizes if key in present]
        layout = self._layout(files, done, position["range_bytes"], current)
        if not current or layout.saved["current"] != current:
            raise ValueError(
                "This checkpoint was saved in the middle of an epoch, with another batch size or "
                "without follow=True. Finish that epoch as it was begun."
            )
        layout.saved["stamps"].update(stamps)
        return layout

    def filled(self, layout: ShardLayout) -> ShardLayout:
        if (began := time.monotonic()) < self._next_look:
            return layout
        if found := self._new_layout(layout.saved["done"], _STILL_SECONDS):
            return found
        self._next_look = began + max(_STILL_SECONDS / 2, 5 * (time.monotonic() - began))
        return layout

    def whole(self) -> ShardLayout:
        return self._format.divide(find_files(self._patterns, self._format), ANY_RANGES)

    def _new_layout(self, done: dict[str, list[int]], still_seconds: float) -> ShardLayout | None:
        """Returns the layout of the new files that have kept their size for a while, if any."""
        new = [file for key, file in self._look(done).items() if file.size and key not in done]
        now, keys = time.monotonic(), [(file.below, file.size) for file in new]
        self._since = {key: self._since.get(key, now) for key in keys}
        ages = [now - self._since[key] for key in keys]
        ready = [(file, age) for file, age in zip(new, ages, strict=True) if age >= still_seconds]
        with contextlib.suppress(ValueError, OSError):
            return self._layout([file for file, _ in ready], done, ANY_RANGES) if ready else None
        whole = []
        for file, age in ready:
            with contextlib.suppress(*(ValueError, OSError) * (age < _UNREADABLE_SECONDS)):
                self._format.divide([file], 0)
                whole.append(file)
        return self._layout(whole, done, ANY_RANGES) if whole else None

    def _look(self, known: dict[str, list[int]]) -> dict[str, File]:
        """Returns the files that match now, or raises if one differs from its `known` self."""
        found = find_files(self._patterns, self._format, required=False)
        files = {file.below: file for file in found if file.size is not None}
        touched = []
        for key in sorted(files.keys() & known.keys()):
            file, (size, *stamp) = files[key], known[key]
            if file.size != size:
                _refuse(file, f"had {size} bytes when follow=True took it, and has {file.size}")
            if stamp and file.changed_at not in (stamp[0], self._copies.get(key)):
                touched.append(file)
        for file, checksum in zip(touched, map_files(_checksum, touched), strict=True):
            if checksum != known[file.below][2]:
                _refuse(file, "has been read by follow=True, and has other content")
            self._copies[file.below] = file.changed_at
        return files

    def _layout(
        self, files: list[File], done: Any, range_bytes: Any, saved: Any = ()
    ) -> ShardLayout:
        """Returns the layout of `files`, in which a `saved` one that is gone keeps its places."""
        layout = self._format.divide(files, range_bytes)
        counts = collections.Counter(shard.file.below for shard in layout.shards)
        entries = {entry[0]: entry for entry in saved}
        entries |= {file.below: [file.below, file.size, counts[file.below]] for file in files}
        keys = [key for key, _, count in entries.values() for _ in range(count)]
        indexes = dict(
            zip((n for n, key in enumerate(keys) if key in counts), range(len(keys)), strict=False)
        )
        shards = [layout.shards[indexes[n]] if n in indexes else key for n, key in enumerate(keys)]

        by_key = {file.below: file for file in files}
        stamps: dict[str, list[int | None]] = {key: [] for key in entries}

        def load(reading: Reading) -> Any:
            if gone := [keys[n] for n in reading.shards if n not in indexes]:
                raise FileNotFoundError(
                    f"The followed file {gone[0].partition('/')[2]} is gone, but has not been read "
                    "to its end. Put it back, and restore again."
                )
            for key in {keys[n] for n in reading.shards}:  # as it is now, since it may be mended
                with contextlib.suppress(*UNREADABLE):
                    stamps[key] = [by_key[key].changed_at, _checksum(by_key[key])]
            assert layout.load
            return layout.load(Reading([indexes[n] for n in reading.shards], reading.seed, {}))

        source = dataclasses.replace(layout.source, shard_keys=range(len(shards)))
        fields = {"done": done, "current": [*entries.values()], "stamps": stamps}
        check = (lambda shard: inner(indexes[shard])) if (inner := layout.check) else None
        return ShardLayout(shards, source, load, layout.saved | fields, check)


def _checksum(file: File) -> int:
    with file.open() as source:
        ends = 0, max(0, source.size() - _END_BYTES)
        return zlib.crc32(b"".join(source.read_at(_END_BYTES, start) for start in ends))


def _refuse(file: File, change: str) -> NoReturn:
    raise ValueError(
        f"{file.name} {change} now. Move it away to go on. Write each file under a name that "
        "begins with a dot, and give it a new name when it is whole."
    )
