"""Which large values each worker holds a copy of, and what that leaves of its memory."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Sequence


class Blob:
    """A value that is sent to a worker once. The client keeps the original."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders: set[int] = set()


class Holdings:
    """One worker's copies, the least recently used first. Its runner makes the server agree.

    Attributes:
        held: The bytes of the copies.
        reserved: The bytes that its running call needs besides them.
    """

    def __init__(self, worker: int) -> None:
        self._worker = worker
        self.blobs: OrderedDict[Blob, None] = OrderedDict()
        self.held = 0
        self.reserved: float = 0

    def take_in(self, blobs: Collection[Blob], quota: float) -> None:
        """Adds `blobs`, and evicts others until all fit beside what is reserved."""
        for blob in blobs:
            if blob not in self.blobs:
                blob.holders.add(self._worker)
                self.blobs[blob] = None
                self.held += blob.size
            self.blobs.move_to_end(blob)
        while self.held + self.reserved > quota and len(self.blobs) > len(blobs):
            self.drop([next(iter(self.blobs))])

    def drop(self, blobs: Iterable[Blob]) -> None:
        for blob in blobs:
            blob.holders.remove(self._worker)
            del self.blobs[blob]
            self.held -= blob.size


def nearest(blobs: Sequence[Blob], workers: int) -> list[list[int]]:
    """The holders of `blobs`, in groups by bytes held, most first.

    What all of the `workers` hold decides nothing, and is left out.
    """
    held: Counter[int] = Counter()
    for blob in blobs:
        if len(blob.holders) < workers:
            held.update(dict.fromkeys(blob.holders, blob.size))
    groups: dict[int, list[int]] = {}
    for worker, size in held.most_common():
        groups.setdefault(size, []).append(worker)
    return list(groups.values())
