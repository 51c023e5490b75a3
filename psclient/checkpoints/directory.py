"""One run's use of a checkpoint directory: which checkpoints it may load, and which delete."""

from __future__ import annotations

import contextlib
import os
import re
import threading
import uuid
import warnings
from collections.abc import Callable, Iterator

import tensorflow as tf
from absl import logging

from psclient import paths
from psclient.checkpoints.directory_lock import DirectoryLock
from psclient.checkpoints.listing import LIST_FILE, UNFINISHED, Listing
from psclient.checkpoints.saved import DamagedCheckpoint, SavedCheckpoint


class CheckpointDirectory:
    """The checkpoints in one directory, as one run sees them.

    The run's *own* checkpoints are those that it saved, and those of the run that it restored. It
    deletes no others, and a recovery loads no others. `claim` must precede a save or a restore.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._own: set[str] = set()
        self._seen: set[str] | None = None  # any other checkpoint is from another live job
        self._damaged: set[str] = set()
        self._lock: DirectoryLock | None = None
        self._claiming = threading.Lock()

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

    def claim(self, *, to_save: bool) -> None:
        """Keeps other jobs out until `release`, or raises if one is here already.

        A URL has no locks. There, a job finds out when it meets a checkpoint of the other.
        """
        with self._claiming:
            if to_save:
                tf.io.gfile.makedirs(self.path)
            if not self._lock and not paths.is_url(self.path):
                self._lock = DirectoryLock(self.path)
            if self._seen is None or not (to_save or self._own):
                self._seen = set(Listing(self.path).finished)

    def announce_leaving(self) -> None:
        """Has a job that wants this directory wait for this process to end."""
        if lock := self._lock:
            with contextlib.suppress(OSError, ValueError):  # it may be released meanwhile
                lock.announce_leaving()

    def release(self) -> None:
        lock, self._lock = self._lock, None
        if lock:
            lock.release()

    @property
    def has_own(self) -> bool:
        """Whether this run has saved or restored a checkpoint here."""
        return bool(self._own)

    def adopt(self, path: str) -> None:
        """Makes this run the heir of the one that saved `path`."""
        self._own |= {path, *Listing(self.path).unpreserved()}

    def disown(self) -> None:
        """Begins a new run, to which the checkpoints so far are those of an earlier one."""
        self._own = set()

    def open_newest(
        self, verify: Callable[[SavedCheckpoint], object] | None, *, own: bool = False
    ) -> SavedCheckpoint | None:
        """Returns the newest whole checkpoint, or `None` if nothing was ever saved.

        Args:
            verify: Reads each candidate through. With `None` only the lengths of its
                files are checked, and there is no warning of those that are passed over.
            own: Whether to consider only this run's own.

        Raises:
            tf.errors.DataLossError: No checkpoint is whole.
        """
        if own and not self._own:
            return None
        listing = self._listing()
        problems: list[str] = []
        for path in listing.newest_first():
            if own and path not in self._own:
                continue
            try:
                saved = SavedCheckpoint(path)
                if verify:
                    verify(saved)
            except DamagedCheckpoint as damage:
                problems.append(str(damage))
                self._damaged.add(path)
                continue
            if problems and verify:
                text = f"Using the older checkpoint {path}, because {'; '.join(problems)}."
                warnings.warn(text, stacklevel=2)
            return saved
        if not (problems or own or listing.has_list):
            return None
        why = "; ".join(problems) or f"{os.path.join(self.path, LIST_FILE)} cannot be read"
        raise tf.errors.DataLossError(
            None, None, f"No checkpoint in {self.path} is whole, so nothing has changed: {why}."
        )

    @contextlib.contextmanager
    def adding(self) -> Iterator[tuple[str, str]]:
        """Gives the path of the next checkpoint and a folder for its unfinished files.

        After the block it lists that checkpoint. If the block fails, it removes what that wrote.
        """
        listing = self._listing()
        for path in () if listing.times else listing.finished:  # the list was lost
            listing.add(path)
        for stale in listing.unfinished:
            listing.clear_unfinished(stale)
        path = listing.next_path()
        self._preserve_others(listing)
        listing.delete_files(path)  # data files that have lost their index
        try:
            tf.io.gfile.makedirs(path + UNFINISHED)
            yield path, path + UNFINISHED
            self._listing()  # another job may have saved meanwhile
            self._seen = {*(self._seen or ()), path}
            listing.add(path)
            listing.write_list()
        except BaseException:
            with contextlib.suppress(tf.errors.OpError):  # the next save then clears it
                (listing := Listing(self.path)).clear_unfinished(path)
                if path in listing.times and path in (self._seen or ()):  # it was listed after all
                    self._own.add(path)
            raise
        self._own.add(path)
        listing.clear_unfinished(path)

    def prune(self, keep: int, deletable: Callable[[list[str]], list[str]]) -> None:
        """Deletes what is `deletable` of the run's own checkpoints, but for the `keep` newest."""
        listing = Listing(self.path)
        own = [path for path in listing.unpreserved() if path in self._own]
        own.sort(key=lambda path: path not in self._damaged)
        listing.discard(gone := deletable(own[:-keep]))
        self._own -= set(gone)

    def _preserve_others(self, listing: Listing) -> None:
        """Marks the checkpoints of a run that this one has not restored, so that none goes."""
        if others := [path for path in listing.unpreserved() if path not in self._own]:
            listing.preserved_until = max(map(listing.times.__getitem__, others))
            logging.warning(
                "This run has not restored %s, so that is kept for good, with those before it. A "
                "later restore() gives this run's checkpoints.",
                others[-1],
            )

    def _listing(self) -> Listing:
        """Returns what is here now, or raises if another job has saved here since `claim`."""
        listing = Listing(self.path)
        if self._seen is not None and (new := set(listing.finished) - self._seen):
            raise RuntimeError(
                f"Another job has saved {max(new)} while this one was using {self.path}, so this "
                "one saves and loads nothing more there. Give each job a directory of its own."
            )
        return listing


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


class JobStorage:
    """The rules for a client that is in no job. The chief of `run` has rules of its own."""

    def locate(self, path: str | os.PathLike[str], *, to_save: bool) -> str:
        """Returns the absolute path of a checkpoint or a directory that the user has named."""
        return paths.for_tensorflow(path)

    def deletable(self, surplus: list[str]) -> list[str]:
        """Returns which of one directory's old checkpoints nobody has yet to read."""
        return surplus
