"""The files of a checkpoint directory: which checkpoints there are, and their list.

It is laid out as `tf.train.CheckpointManager` would, with the list in the file "checkpoint". That
class is not used, because it takes a path for a pattern, and a list that it cannot read for an
empty one. Nor are `exists` and `isdir` of `tf.io.gfile`, which answer "no" to any error.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterable

import tensorflow as tf
from google.protobuf import text_format

from psclient.tfcompat.checkpoints import CheckpointState

LIST_FILE = "checkpoint"
UNFINISHED = "_temp"
"""A folder with this ending exists while a checkpoint is being written."""

_OWN_FILE = re.compile(rf"(ckpt-(\d+))(\.index|\.data-\d+-of-\d+|{UNFINISHED})/?")


class Listing:
    """What one directory holds now. Making it raises any error of the storage.

    Attributes:
        has_list: Whether there is a list, even a damaged one.
        times: The time of each checkpoint in the list, the newest last.
        preserved_until: Checkpoints up to this time are never deleted, as in TensorFlow's manager.
        finished: The checkpoints that have an index and are not being written, the newest last.
        unfinished: Those that are being written, or whose save was cut short.
    """

    def __init__(self, directory: str) -> None:
        self.directory = directory
        tf.io.gfile.stat(directory)  # `listdir` reports every error as "not found"
        names = tf.io.gfile.listdir(directory)
        own = sorted(filter(None, map(_OWN_FILE.fullmatch, names)), key=lambda name: int(name[2]))
        self.unfinished = [self._path(name[1]) for name in own if name[3] == UNFINISHED]
        indexed = [self._path(name[1]) for name in own if name[3] == ".index"]
        self.has_list = LIST_FILE in names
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

    def next_path(self) -> str:
        """Returns a path that no checkpoint has had, since a crash could spoil what it replaced."""
        numbers = [re.findall(r"\d*$", path)[0] for path in self.newest_first()]
        return self._path(f"ckpt-{max((int(number or 0) for number in numbers), default=0) + 1}")

    def add(self, path: str) -> None:
        """Makes `path` the newest of the list, in memory. Its time is the latest on any clock."""
        self.times[path] = max(time.time(), max(self.times.values(), default=0) + 1e-3)

    def write_list(self) -> None:
        names = [path.removeprefix(self._path("")) for path in self.times]
        state = CheckpointState(
            model_checkpoint_path=names[-1],
            all_model_checkpoint_paths=names,
            all_model_checkpoint_timestamps=self.times.values(),
            last_preserved_timestamp=self.preserved_until or min(self.times.values()) - 1,
        )
        file = self._path(LIST_FILE)
        try:
            tf.io.write_file(f"{file}.new", text_format.MessageToString(state))
            tf.io.gfile.rename(f"{file}.new", file, overwrite=True)
        except tf.errors.OpError:
            with contextlib.suppress(tf.errors.OpError):
                tf.io.gfile.remove(f"{file}.new")
            raise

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
            tf.io.gfile.remove(self._path(LIST_FILE))
        for path in self.finished:
            self.delete_files(path)

    def clear_unfinished(self, path: str) -> None:
        """Deletes a save's scratch folder and, unless its checkpoint is listed, all of that."""
        if path not in self.times:
            self.delete_files(path)
        with contextlib.suppress(tf.errors.OpError):  # a ps that was given up may be writing there
            tf.io.gfile.rmtree(path + UNFINISHED)

    def delete_files(self, path: str) -> None:
        """Deletes a checkpoint's files, the index first, unless it is in another directory."""
        name = path.removeprefix(self._path(""))
        own = re.compile(rf"{re.escape(name)}(\.index|\.data-\d+-of-\d+)")
        for file in sorted(filter(own.fullmatch, tf.io.gfile.listdir(self.directory)))[::-1]:
            with contextlib.suppress(tf.errors.NotFoundError):
                tf.io.gfile.remove(self._path(file))

    def _read_list(self) -> None:
        with tf.io.gfile.GFile(self._path(LIST_FILE), "rb") as file:
            text = file.read()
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


def is_there(path: str) -> bool:
    """Returns whether a file or a directory exists, and raises if the storage cannot tell."""
    try:
        tf.io.gfile.stat(path)
    except tf.errors.NotFoundError:
        return False
    return True
