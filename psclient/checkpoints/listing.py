"""The files of a checkpoint directory: which checkpoints there are, and their list.

It is laid out as `tf.train.CheckpointManager` would, with the list in the file "checkpoint". That
class is not used, because it takes a path for a pattern, and a list that it cannot read for an
empty one. The increments of a checkpoint are in a folder of their own, which is laid out alike.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterable

from google.protobuf import text_format

from psclient.checkpoints import storage
from psclient.tfcompat.checkpoints import CheckpointState

UNFINISHED = "_temp"
"""A folder with this ending exists while a checkpoint is being written."""
INCREMENTS = "_increments"
"""The ending of the folder that has a checkpoint's increments."""

_FILE_ENDING = r"\.index|\.data-\d+-of-\d+"


class Listing:
    """What one directory holds now. Making it raises any error of the storage.

    Attributes:
        is_empty: Whether it has no file at all, or does not exist.
        has_list: Whether there is a list, even a damaged one.
        times: The time of each checkpoint in the list, the newest last.
        preserved_until: Checkpoints up to this time are never deleted, as in TensorFlow's manager.
        finished: The checkpoints that have an index and are not being written, the newest last.
        unfinished: Those that are being written, or whose save was cut short.
    """

    LIST_FILE, STEM = "checkpoint", "ckpt"

    def __init__(self, directory: str) -> None:
        self.directory = directory
        names = storage.names_in(directory)
        pattern = re.compile(rf"({self.STEM}-(\d+))({_FILE_ENDING}|{UNFINISHED})")
        own = sorted(filter(None, map(pattern.fullmatch, names)), key=lambda name: int(name[2]))
        self.is_empty = not names
        self.unfinished = [self._path(name[1]) for name in own if name[3] == UNFINISHED]
        indexed = [self._path(name[1]) for name in own if name[3] == ".index"]
        self.has_list = self.LIST_FILE in names
        self.times: dict[str, float] = {}
        self.preserved_until = 0.0
        if self.has_list:
            self._read_list()
        self.finished = [p for p in indexed if p in self.times or p not in self.unfinished]

    def newest_first(self) -> list[str]:
        """Returns every checkpoint, whatever has become of its files. The listed ones lead."""
        return [*dict.fromkeys([*reversed(self.times), *reversed(self.finished)])]

    def unpreserved(self) -> list[str]:
        """Returns the listed checkpoints that newer ones may replace, the newest last."""
        return [path for path, at in self.times.items() if at > self.preserved_until]

    def next_path(self, also_after: Iterable[str] = ()) -> str:
        """Returns a path that no checkpoint has had, since a crash could spoil what it replaced."""
        number = max(map(number_of, [*self.newest_first(), *also_after]), default=0) + 1
        return self._path(f"{self.STEM}-{number}")

    def add(self, path: str, at: float | None = None) -> None:
        """Makes `path` the newest of the list, in memory. Its time is the latest on any clock."""
        self.times[path] = max(at or time.time(), max(self.times.values(), default=0) + 1e-6)

    def write_list(self) -> None:
        names = [path.removeprefix(self._path("")) for path in self.times]
        state = CheckpointState(
            model_checkpoint_path=names[-1],
            all_model_checkpoint_paths=names,
            all_model_checkpoint_timestamps=self.times.values(),
            last_preserved_timestamp=self.preserved_until or min(self.times.values()) - 1,
        )
        storage.replace(self._path(self.LIST_FILE), text_format.MessageToString(state).encode())

    def discard(self, paths: Iterable[str]) -> None:
        """Deletes checkpoints, and then takes them off the list, so that a crash hides none."""
        if paths := [path for path in paths if path in self.times]:
            for path in paths:
                self.delete_files(path)
                del self.times[path]
            self.write_list()

    def delete_all(self) -> None:
        """Deletes every checkpoint. A crash leaves the newest whole, or no sign that one was."""
        if self.has_list:
            storage.delete(self._path(self.LIST_FILE))
        for path in self.finished:
            self.delete_files(path)

    def mark_unfinished(self, path: str) -> None:
        storage.make_folder(path + UNFINISHED)
        storage.write(os.path.join(path + UNFINISHED, "begun"), b"")  # a bucket has no empty folder

    def clear_unfinished(self, path: str) -> None:
        """Deletes a save's scratch folder and, unless its checkpoint is listed, all of that."""
        if path not in self.times:
            self.delete_files(path)
        with contextlib.suppress(*storage.ERRORS):  # a ps that was given up may be writing there
            storage.delete_folder(path + UNFINISHED)

    def delete_files(self, path: str) -> None:
        """Deletes a checkpoint, the index first, unless it is in another directory."""
        name, names = path.removeprefix(self._path("")), storage.names_in(self.directory)
        own = re.compile(rf"{re.escape(name)}({_FILE_ENDING})")
        for file in sorted(filter(own.fullmatch, names))[::-1]:
            storage.delete(self._path(file))
        if name + INCREMENTS in names:
            storage.delete_folder(path + INCREMENTS)

    def _read_list(self) -> None:
        text = storage.read(self._path(self.LIST_FILE))
        try:
            state = text_format.Parse(text, CheckpointState())
        except (text_format.ParseError, UnicodeDecodeError):
            return
        names, newest = state.all_model_checkpoint_paths, state.model_checkpoint_path
        times = dict(zip(names, state.all_model_checkpoint_timestamps, strict=False))
        for name in filter(None, [*(name for name in names if name != newest), newest]):
            self.add(path := self._path(name))
            self.times[path] = times.get(name, self.times[path])
        self.preserved_until = state.last_preserved_timestamp

    def _path(self, name: str) -> str:
        return name if "://" in name else os.path.join(self.directory, name)


class IncrementListing(Listing):
    """The increments of the checkpoint `full`. The time of each is that of its moment."""

    LIST_FILE, STEM = "increments", "increment"

    def __init__(self, full: str) -> None:
        super().__init__(full + INCREMENTS)

    def in_order(self) -> list[str]:
        return sorted(self.newest_first(), key=number_of)


def number_of(path: str) -> int:
    return int(re.findall(r"\d*$", path)[0] or 0)
