"""A directory of numbered checkpoints: which there are, which is newest, and which to delete.

It is laid out as `tf.train.CheckpointManager` would, with a list in the file "checkpoint". That
class is not used, because it takes a path for a pattern and a damaged list for an empty one.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from psclient.checkpoints.saved import DamagedCheckpoint, SavedCheckpoint

_LIST_FILE = "checkpoint"
_UNFINISHED = "_temp"  # a folder with this ending exists while a checkpoint is being written
_OWN_FILE = re.compile(rf"(ckpt-(\d+))(\.index|\.data-\d+-of-\d+|{_UNFINISHED})/?")
_DATA_ENDING = r"\.data-\d+-of-\d+"


class CheckpointDirectory:
    """The checkpoints in one directory. Only `probe` and `adding` write there."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._damaged: set[str] = set()

    @contextlib.contextmanager
    def probe(self) -> Iterator[str]:
        """Makes the directory, checks that it can be used, and gives a file that is in it."""
        check_readable_name(self.path)
        probe = os.path.join(self.path, f".psclient-probe-{uuid.uuid4().hex}")
        try:
            tf.io.gfile.makedirs(self.path)
            tf.io.write_file(probe, "")
        except tf.errors.OpError as error:
            raise OSError(f"Cannot write checkpoints in {self.path}: {error.message}") from None
        try:
            yield probe
        finally:
            tf.io.gfile.remove(probe)

    def ever_saved(self) -> bool:
        """Returns whether a save has been finished here, whatever has become of its files."""
        return bool(self._newest_first()) or _LIST_FILE in self._files()

    def open_newest(self, devices: Callable[[str], Sequence[str]]) -> SavedCheckpoint | None:
        """Returns the newest whole checkpoint, or `None` if nothing was ever saved.

        It reads each candidate through on its `devices`, and warns of each that it passes over.

        Raises:
            tf.errors.DataLossError: No checkpoint is whole.
        """
        problems: list[str] = []
        for path in self._newest_first():
            try:
                saved = SavedCheckpoint(path)
                saved.verify(devices(path))
            except DamagedCheckpoint as damage:
                problems.append(str(damage))
                self._damaged.add(path)
                continue
            if problems:
                text = f"Using the older checkpoint {path}, because {'; '.join(problems)}."
                warnings.warn(text, stacklevel=2)
            return saved
        if not self.ever_saved():
            return None
        why = "; ".join(problems) or f"{os.path.join(self.path, _LIST_FILE)} cannot be read"
        raise tf.errors.DataLossError(
            None, None, f"No checkpoint in {self.path} is whole, so nothing has changed: {why}."
        )

    @contextlib.contextmanager
    def adding(
        self, keep: int | None, may_delete: Callable[[str], bool]
    ) -> Iterator[tuple[str, str]]:
        """Gives the path of the next checkpoint, and a folder for its unfinished files.

        After the block it lists that checkpoint, and deletes all but the `keep` newest. The number
        is always a new one, since a crash while overwriting a checkpoint would lose it.
        """
        listed = self._listed() or dict.fromkeys(self._unlisted()[::-1], time.time())
        for stale in self._unfinished():
            self._clear_unfinished(stale, listed)
        numbers = [re.search(r"\d*$", path) for path in [*listed, *self._unlisted()]]
        number = max((int(found[0] or 0) for found in numbers if found), default=0) + 1
        path = os.path.join(self.path, f"ckpt-{number}")
        self._delete(path)  # data files that have lost their index
        tf.io.gfile.makedirs(path + _UNFINISHED)
        yield path, path + _UNFINISHED

        oldest_first = [*sorted(listed, key=lambda old: old not in self._damaged), path]
        listed[path] = time.time()
        self._write_list(listed)
        self._clear_unfinished(path, listed)
        if surplus := list(filter(may_delete, oldest_first[:-keep] if keep else [])):
            for old in surplus:  # while they are listed, so that a crash leaves none for good
                self._delete(old)
                del listed[old]
            self._write_list(listed)

    def _newest_first(self) -> list[str]:
        listed = list(self._listed())[::-1]
        return [*listed, *(path for path in self._unlisted() if path not in listed)]

    def _listed(self) -> dict[str, float]:
        """Returns each checkpoint in the list with its time, the one that it calls newest last."""
        try:
            state = tf.train.get_checkpoint_state(self.path)
        except ValueError:  # the list is empty, or is not text
            state = None
        if not state:
            return {}
        times = dict(
            zip(
                state.all_model_checkpoint_paths,
                state.all_model_checkpoint_timestamps,
                strict=False,
            )
        )
        newest = state.model_checkpoint_path
        paths = [*(path for path in state.all_model_checkpoint_paths if path != newest), newest]
        return {path: times.get(path, time.time()) for path in paths}

    def _unlisted(self) -> list[str]:
        """Returns the finished checkpoints that have an index here, listed or not, newest first."""
        found = [
            own for own in map(_OWN_FILE.fullmatch, self._files()) if own and own[3] == ".index"
        ]
        paths = [os.path.join(self.path, own[1]) for own in sorted(found, key=lambda o: -int(o[2]))]
        unfinished = self._unfinished()
        return [path for path in paths if path not in unfinished]

    def _unfinished(self) -> list[str]:
        found = filter(None, map(_OWN_FILE.fullmatch, self._files()))
        return [os.path.join(self.path, own[1]) for own in found if own[3] == _UNFINISHED]

    def _clear_unfinished(self, path: str, listed: dict[str, float]) -> None:
        if path not in listed:
            self._delete(path)
        with contextlib.suppress(tf.errors.OpError):  # a ps that was given up may be writing there
            tf.io.gfile.rmtree(path + _UNFINISHED)

    def _write_list(self, times: dict[str, float]) -> None:
        names = [path.removeprefix(os.path.join(self.path, "")) for path in times]
        state = tf.compat.v1.train.generate_checkpoint_state_proto(
            "/", names[-1], names, list(times.values()), min(times.values()) - 1
        )
        file = os.path.join(self.path, _LIST_FILE)
        tf.io.write_file(f"{file}.new", str(state))
        tf.io.gfile.rename(f"{file}.new", file, overwrite=True)

    def _delete(self, path: str) -> None:
        """Deletes a checkpoint's files, the index first, unless it is in another directory."""
        name = path.removeprefix(os.path.join(self.path, ""))
        own = re.compile(rf"{re.escape(name)}(\.index|{_DATA_ENDING})")
        for file in sorted(filter(own.fullmatch, self._files()), reverse=True):
            with contextlib.suppress(tf.errors.NotFoundError):
                tf.io.gfile.remove(os.path.join(self.path, file))

    def _files(self) -> list[str]:
        return tf.io.gfile.listdir(self.path) if tf.io.gfile.isdir(self.path) else []


def check_readable_name(path: str) -> None:
    """Raises for a path from which TensorFlow could not read a checkpoint back.

    TensorFlow looks for an index by taking its path as a pattern, in which "[" and a backslash do
    not stand for themselves. See `test_a_directory_name_works_or_is_refused_at_once`.
    """
    if unusable := re.search(r"[\[\\\0\ud800-\udfff]", path):
        raise ValueError(
            f"TensorFlow cannot read checkpoints from {path!r}, because of the {unusable[0]!r} in "
            "it. Use another name, or a symbolic link to it."
        )
