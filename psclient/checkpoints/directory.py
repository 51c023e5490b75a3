"""One run's use of a checkpoint directory: which checkpoints it may load, and which delete."""

from __future__ import annotations

import contextlib
import os
import re
import threading
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf
from absl import logging

from psclient import paths
from psclient.checkpoints import storage
from psclient.checkpoints.bundle import DamagedCheckpoint
from psclient.checkpoints.directory_lock import DirectoryLock
from psclient.checkpoints.listing import INCREMENTS, UNFINISHED, IncrementListing, Listing
from psclient.checkpoints.saved import SavedCheckpoint

Verify = Callable[[SavedCheckpoint], object]


class NewCheckpoint(NamedTuple):
    """The place of a checkpoint that is being written.

    Attributes:
        scratch: A folder for its unfinished files.
        commit: Lists it, once it is whole. It is given the time of its moment.
    """

    path: str
    scratch: str
    commit: Callable[[float], None]


class CheckpointDirectory:
    """The checkpoints in one directory, as one run sees them.

    The run's *own* checkpoints are those that it saved, and those of the run that it restored. It
    deletes no others, and a recovery loads no others. `claim` must precede a save or a restore.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._own: set[str] = set()
        self._seen: set[str] | None = None  # any other checkpoint is from another live job
        self._watched: list[str] = []  # the newest full checkpoint, if there is one
        self._damaged: set[str] = set()
        self._spoiled: set[str] = set()  # the URLs of the saves that have been cut short
        self._lock: DirectoryLock | None = None
        self._claiming = threading.Lock()

    @contextlib.contextmanager
    def probe(self) -> Iterator[str]:
        """Makes the directory, checks that it can be used, and gives a file that is in it."""
        check_readable_name(self.path)
        probe = os.path.join(self.path, f".psclient-probe-{uuid.uuid4().hex}")
        try:
            storage.make_folder(self.path)
            storage.write(probe, b"probe")
        except storage.ERRORS as error:
            why = getattr(error, "message", error)
            raise OSError(f"Cannot write checkpoints in {self.path}: {why}") from None
        try:
            yield probe
        finally:
            storage.delete(probe)

    def claim(self, *, to_save: bool) -> None:
        """Keeps other jobs out until `release`, or raises if one is here already.

        A URL has no locks. There, a job finds out when it meets a checkpoint of the other.
        """
        with self._claiming:
            if to_save:
                storage.make_folder(self.path)
            if not self._lock and not paths.is_url(self.path):
                self._lock = DirectoryLock(self.path)
            if self._seen is None or not (to_save or self._own):
                listing = Listing(self.path)
                self._watched = listing.newest_first()[:1]
                self._seen = self._saves_in(listing)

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

    def open_newest(self, verify: Verify | None, *, own: bool = False) -> SavedCheckpoint | None:
        """Returns the end of the newest whole chain, or `None` if nothing was ever saved.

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
        candidates = [path for path in listing.newest_first() if path in self._own or not own]
        for path, before in zip(candidates, [*candidates[1:], ""], strict=False):
            if not (saved := self._open_chain(path, verify, problems)):
                continue
            saved.is_last = not problems and path == listing.newest_first()[0]
            # The chain before has gone on while this full checkpoint was written.
            if before in listing.unpreserved() and _last_moment_of(before) > saved.saved_at:
                other = self._open_chain(before, verify, problems)
                saved = other if other and other.saved_at > saved.saved_at else saved
            if problems and verify:
                text = f"Using the older checkpoint {saved.path}, because {'; '.join(problems)}."
                warnings.warn(text, stacklevel=2)
            return saved
        if not (problems or own or listing.has_list):
            return None
        why = "; ".join(problems) or f"{os.path.join(self.path, Listing.LIST_FILE)} cannot be read"
        raise tf.errors.DataLossError(
            None, None, f"No checkpoint in {self.path} is whole, so nothing has changed: {why}."
        )

    @contextlib.contextmanager
    def adding(self, chain: Sequence[str] | None) -> Iterator[NewCheckpoint]:
        """Gives the place of the next full checkpoint, or of the increment after some paths.

        Unless the block commits that, it removes whatever has been written there.
        """
        listing = self._listing()
        listing = IncrementListing(chain[0]) if chain else listing
        for path in () if listing.times else listing.finished:  # the list was lost
            listing.add(path, 1 if chain else None)
        for stale in listing.unfinished:
            listing.clear_unfinished(stale)
        # An object store may yet get the rest of a file from a ps that was given up.
        self._spoiled.update(filter(paths.is_url, listing.unfinished))
        path = listing.next_path(
            p for p in [*self._spoiled] if os.path.dirname(p) == listing.directory
        )
        if not chain:
            self._preserve_others(listing)
        listing.delete_files(path)  # data files that have lost their index
        committed = []

        def commit(saved_at: float) -> None:
            self._listing()  # another job may have saved meanwhile
            with self._claiming:
                self._seen = {*(self._seen or ()), path}
            listing.add(path, saved_at if chain else None)
            listing.write_list()
            committed.append(path)
            self._watched = self._watched if chain else [path]

        try:
            listing.mark_unfinished(path)
            yield NewCheckpoint(path, path + UNFINISHED, commit)
        except BaseException:
            self._spoiled.update(filter(paths.is_url, [path]))
            raise
        finally:
            with contextlib.suppress(*storage.ERRORS):  # the next save then clears it
                if not committed:
                    listing = IncrementListing(chain[0]) if chain else Listing(self.path)
                if not chain and path in listing.times and path in (self._seen or ()):
                    self._own.add(path)
                listing.clear_unfinished(path)
                if chain and not listing.newest_first():
                    storage.delete_folder(listing.directory)

    def ends_with(self, chain: Sequence[str], *, or_later: bool) -> bool:
        """Returns whether a full checkpoint and its increments are all there, and are the newest.

        Args:
            or_later: Whether a later full checkpoint may be there too.
        """
        listing = self._listing()
        is_newest = or_later or listing.newest_first()[:1] == [chain[0]]
        is_same = IncrementListing(chain[0]).finished == [*chain[1:]]
        return is_newest and is_same and chain[0] in listing.finished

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

    def _open_chain(
        self, path: str, verify: Verify | None, problems: list[str]
    ) -> SavedCheckpoint | None:
        """Returns a checkpoint's last increment before any damage, and lists that damage."""
        saved = None
        try:
            for saved in open_chain(path, verify):  # noqa: B007
                pass
        except DamagedCheckpoint as damage:
            problems.append(str(damage))
            self._damaged.update(() if saved else [path])
        return saved

    def _listing(self) -> Listing:
        """Returns what is here now, or raises if another job has saved here since `claim`."""
        listing = Listing(self.path)
        if listing.is_empty and (self._lock or self._own) and not storage.is_there(self.path):
            raise tf.errors.NotFoundError(None, None, f"The directory {self.path} has vanished.")
        if self._seen is not None and (new := self._saves_in(listing) - self._seen):
            raise RuntimeError(
                f"Another job has saved {max(new)} while this one was using {self.path}, so this "
                "one saves and loads nothing more there. Give each job a directory of its own."
            )
        return listing

    def _saves_in(self, listing: Listing) -> set[str]:
        """Returns the full checkpoints, and the increments of the one that a run may add to."""
        watched = [path for path in listing.finished if path in self._watched]
        return {
            *listing.finished,
            *(p for full in watched for p in IncrementListing(full).finished),
        }


def open_chain(full: str, verify: Verify | None) -> Iterator[SavedCheckpoint]:
    """Yields a full checkpoint and then each increment, or raises `DamagedCheckpoint` for one."""
    saved = None
    for path in full, *IncrementListing(full).in_order():
        saved = SavedCheckpoint(path, saved)
        if verify:
            verify(saved)
        yield saved


def open_checkpoint(path: str, verify: Verify) -> SavedCheckpoint:
    """Returns what a user's path stands for: one checkpoint, or the newest in a directory."""
    check_readable_name(path)
    if (status := storage.status_of(path)) and status.is_folder:
        if saved := CheckpointDirectory(path).open_newest(verify):
            return saved
        raise FileNotFoundError(f"There is no checkpoint in {path}.")
    path = path.removesuffix(".index")
    if not storage.is_there(f"{path}.index"):
        raise FileNotFoundError(f"{path} is neither a directory nor a checkpoint, such as ckpt-3.")
    folder, name = os.path.split(path)
    is_increment = folder.endswith(INCREMENTS) and name.startswith(IncrementListing.STEM)
    try:
        chain = open_chain(folder.removesuffix(INCREMENTS) if is_increment else path, verify)
        if saved := next((each for each in chain if each.path == path), None):
            return saved
        raise DamagedCheckpoint(f"{path} was never finished")
    except DamagedCheckpoint as damage:
        raise tf.errors.DataLossError(None, None, f"Nothing was loaded: {damage}.") from None


def _last_moment_of(full: str) -> float:
    """Returns the time of a checkpoint's last increment, or 0."""
    return max(IncrementListing(full).times.values(), default=0)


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
        return storage.locate(path)

    def deletable(self, surplus: list[str]) -> list[str]:
        """Returns which of one directory's old checkpoints nobody has yet to read."""
        return surplus
