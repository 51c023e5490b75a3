"""What goes back with a checkpoint although it is not in it: unsaved state, and positions."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from psclient.checkpoints.saved import SavedCheckpoint
from psclient.variables.entries import Part
from psclient.variables.unsaved import MOST_MOMENTS, Snapshot, UnsavedState


class Rewindable(Protocol):
    """Data with a position, which can go back to one that it has had."""

    def bookmark(self) -> Any:
        """Returns the position of now."""

    def go_back(self, bookmark: Any) -> None: ...

    def rewind(self) -> None:
        """Goes to the start of the current epoch."""


class Moment(NamedTuple):
    """What the client keeps of the moment of one checkpoint."""

    snapshot: Snapshot
    bookmarks: weakref.WeakKeyDictionary[Rewindable, Any]
    progress: dict[str, Any] | None


class _Use(NamedTuple):
    """How some data has been used.

    Attributes:
        first: Its bookmark before its first step.
        trained: The parts that its steps write to. It is `None` if they only read.
    """

    first: Any
    trained: weakref.WeakSet[Part] | None


class Sources:
    """The checkpoints from which a rollback takes each part's value."""

    def __init__(self, oldest_first: Sequence[tuple[SavedCheckpoint, set[Part]]] = ()) -> None:
        self._newest_first = [saved for saved, _ in oldest_first[::-1]]
        self.of_part = {part: saved for saved, parts in oldest_first for part in parts}

    def newest_of(self, parts: Collection[Part]) -> SavedCheckpoint | None:
        """Returns the newest source of any of `parts`, or else of anything."""
        found = [self.of_part[part] for part in parts if part in self.of_part]
        candidates = found or self.of_part.values() or self._newest_first
        return max(candidates, key=lambda saved: saved.saved_at, default=None)

    def path_of(self, parts: Collection[Part]) -> str:
        """Returns the path of `newest_of(parts)`, or an empty one."""
        return saved.path if (saved := self.newest_of(parts)) else ""


class Moments:
    """The moments of one client's latest checkpoints, and the data that its epochs have read."""

    def __init__(self, check_ps: Callable[[], object]) -> None:
        self.unsaved = UnsavedState(check_ps)
        self.sources = Sources()  # of the latest rollback
        self._lock = threading.Lock()
        self._snapshots: weakref.WeakValueDictionary[str, Snapshot] = weakref.WeakValueDictionary()
        self._bookmarks: dict[str, weakref.WeakKeyDictionary[Rewindable, Any]] = {}
        self._progress: dict[str, dict[str, Any] | None] = {}
        self._uses: weakref.WeakKeyDictionary[Rewindable, _Use] = weakref.WeakKeyDictionary()

    def follow(self, data: Rewindable, trained: Iterable[Part] | None) -> None:
        """Has `data` go back in a recovery, with the parts that a step on it is about to train."""
        with self._lock:
            use = self._uses.get(data) or _Use(data.bookmark(), None)
            if trained is not None:
                use = use._replace(trained=weakref.WeakSet([*(use.trained or ()), *trained]))
            self._uses[data] = use

    def take(
        self,
        snapshot: Snapshot,
        progress: dict[str, Any] | None,
        needed: Collection[Snapshot | None],
    ) -> Moment:
        """Returns the moment of `snapshot` and of the positions of now. No step may run.

        Of the older snapshots, only the latest ones and those that are `needed` stay.
        """
        self.unsaved.keep(snapshot, needed)
        with self._lock:
            bookmarks = weakref.WeakKeyDictionary({data: data.bookmark() for data in self._uses})
        return Moment(snapshot, bookmarks, progress)

    def keep(self, path: str, moment: Moment) -> None:
        """Makes `moment` that of the checkpoint `path`, in place of any with the same state."""
        with self._lock:
            self._snapshots[path] = moment.snapshot
            self._bookmarks.pop(path, None)
            self._bookmarks[path], self._progress[path] = moment.bookmarks, moment.progress
            if len(self._bookmarks) > MOST_MOMENTS:  # data then goes back to its first position
                oldest = next(iter(self._bookmarks))
                del self._bookmarks[oldest], self._progress[oldest]

    def is_known(self, path: str) -> bool:
        """Returns whether this client has lately saved or restored the checkpoint `path`."""
        return path in self._bookmarks

    def snapshot_at(self, path: str) -> Snapshot | None:
        return self._snapshots.get(path)

    def progress_at(self, saved: SavedCheckpoint) -> dict[str, Any]:
        """Returns how far each `fit` had got, which a save that wrote nothing may have renewed."""
        return self._progress.get(saved.path) or saved.progress

    @contextlib.contextmanager
    def taking_data_back(self, sources: Sources) -> Iterator[None]:
        """Surrounds a restore, and puts each dataset where it was when what it trains was saved.

        An epoch that only reads starts again, so that all its results are of the same weights. A
        position in a checkpoint counts for such an epoch, and where no moment is known.
        """
        with self._lock:
            uses = list(self._uses.items())
            moments = [self._bookmarks.get(sources.path_of(use.trained or ())) for _, use in uses]
        for data, use in uses:
            if use.trained is None:
                data.rewind()
            else:
                data.go_back(use.first)
        yield
        for (data, use), bookmarks in zip(uses, moments, strict=True):
            if use.trained is not None and bookmarks is not None:
                data.go_back(bookmarks.get(data, use.first))
