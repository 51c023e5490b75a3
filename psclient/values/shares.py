"""Which worker reads which share of a per-worker dataset, and how far each share has been read.

It has no TensorFlow and no threads, so it is tested without processes. A worker *owns* one share.
While it is away, a live worker reads that share too.
"""

from __future__ import annotations

import enum
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple


class Sharing(enum.Enum):
    """What a dataset depends on, which says what its shares are."""

    NOTHING = enum.auto()
    """Each worker reads all the data, so there is nothing to hand on."""

    WORKER_INDEX = enum.auto()
    """It divides itself among its first workers, so their shares outlive them."""

    CONTEXT = enum.auto()
    """It is divided among the workers of now, and again when one is added or removed."""


class Share(NamedTuple):
    """The part of the data that one worker owns: pipeline `number` of `pipelines`.

    If the data is not divided by its context, `number` is the worker's index and `pipelines` is 0.
    """

    number: int
    pipelines: int


@dataclass(eq=False)
class Place:
    """How far one reading of a share has got.

    Attributes:
        position: The elements that finished steps are known to have taken, over all passes.
        is_exact: Whether steps can have taken no more than that.
        is_carried: Whether it stands for a position in an earlier division of the data.
        draw: Chooses the random numbers. It changes when old numbers would come again.
    """

    position: int = 0
    is_exact: bool = True
    is_carried: bool = False
    draw: int = 0

    def draw_again(self) -> None:
        """Chooses new numbers, alike for all datasets that have been read alike."""
        self.draw = hash((self.draw, self.position))


class Bookmark(NamedTuple):
    """The places of all the shares at one moment."""

    pipelines: int
    start: Place
    places: dict[Share, Place]


class ShareLedger:
    """The shares of one iterator over a per-worker dataset. The caller holds a lock."""

    def __init__(self, sharing: Sharing, workers: Collection[int]) -> None:
        self._sharing = sharing
        self._first_workers = frozenset(workers)
        self._owners: dict[Share, int] = {}
        self._pipelines = 0
        self._start = Place()  # of each share that nobody has begun
        self._places: dict[Share, Place] = {}
        self.set_workers(workers)

    def set_workers(self, workers: Collection[int]) -> None:
        """Gives a share to each of the workers, live or not, that are in the cluster."""
        if self._sharing is not Sharing.CONTEXT:
            lasting = self._first_workers if self._sharing is Sharing.WORKER_INDEX else ()
            self._owners = {Share(worker, 0): worker for worker in sorted({*workers, *lasting})}
            self._places = {s: place for s, place in self._places.items() if s in self._owners}
        elif workers:
            count = len(workers)
            self._owners = {Share(n, count): worker for n, worker in enumerate(sorted(workers))}
            if count != self._pipelines:
                self._divide_again(count)

    def shares_of(self, worker: int, live: Collection[int]) -> list[Share]:
        """Returns the shares that a live worker reads, with its own first.

        Each absent owner has its own ranking of the workers. So the shares are spread, and a share
        moves only if its reader goes or a worker comes.
        """
        own = [share for share, owner in self._owners.items() if owner == worker]
        if self._sharing is Sharing.NOTHING or not own:
            return own
        readers = {worker, *(owner for owner in self._owners.values() if owner in live)}
        return own + [
            share
            for share, owner in self._owners.items()
            if owner not in readers and max(readers, key=lambda w: hash((owner, w))) == worker
        ]

    def owner_of(self, share: Share) -> int | None:
        return self._owners.get(share)

    def begin(self, share: Share, worker: int, live: Collection[int]) -> Place:
        """Returns the place of a new reading. An earlier one that still goes on counts no more.

        If the share has moved on meanwhile, it is the new reading that does not count.
        """
        place = replace(self._places.get(share, self._start))
        if share in self.shares_of(worker, live):
            self._places[share] = place
        return place

    def is_current(self, share: Share, place: Place) -> bool:
        """Returns whether `place` is that of the latest reading of `share`."""
        return self._places.get(share) is place

    def bookmark(self) -> Bookmark:
        places = {share: replace(place) for share, place in self._places.items()}
        return Bookmark(self._pipelines, self._start, places)

    def go_back(self, bookmark: Bookmark) -> None:
        """Ends every reading. Call `set_workers` next, since they may have changed."""
        self._pipelines, self._start = bookmark.pipelines, bookmark.start
        self._places = {share: replace(place) for share, place in bookmark.places.items()}

    def _divide_again(self, pipelines: int) -> None:
        """Has each new share start as far into the data as the slowest of the old ones was."""
        old = [Share(number, self._pipelines) for number in range(self._pipelines)]
        if places := [self._places.get(share, self._start) for share in old]:
            slowest = min(place.position for place in places)
            self._start = Place(slowest * len(old) // pipelines, is_carried=True)
            self._start.draw = hash(tuple((place.draw, place.position) for place in places))
        self._pipelines, self._places = pipelines, {}
