"""The record of how far an epoch has got in each shard."""

from __future__ import annotations

import random
from typing import Any


class ShardPositions:
    """Positions in `count` shards, as a plain object with no threads, clock or I/O.

    A position counts acknowledged batches, so a shard can resume from it on any worker.

    Args:
        seed: Shuffles the shards, differently in each epoch. With `None` they stay in order.
    """

    def __init__(self, count: int, seed: int | None = None) -> None:
        self.count = count
        self.seed = seed
        self.epoch = 0
        self._begin()

    def _begin(self) -> None:
        self.batches = 0
        self._finished: set[int] = set()
        self._positions: dict[int, int] = {}

    @property
    def finished(self) -> int:
        return len(self._finished)

    def remaining(self) -> list[int]:
        """The shards that are not finished, in the order in which to hand them out."""
        order = list(range(self.count))
        if self.seed is not None:
            random.Random(f"{self.seed}/{self.epoch}").shuffle(order)
        return [shard for shard in order if shard not in self._finished]

    def position(self, shard: int) -> int:
        return self._positions.get(shard, 0)

    def acknowledge(self, shard: int, batches: int, *, finished: bool) -> None:
        """Notes that the next `batches` of `shard` have been run, and whether any are left."""
        if shard in self._finished:
            raise AssertionError(f"Shard {shard} is finished already.")
        self.batches += batches
        position = self._positions.pop(shard, 0) + batches
        if finished:
            self._finished.add(shard)
        elif position:
            self._positions[shard] = position

    def next_epoch(self) -> None:
        self.epoch += 1
        self._begin()

    def to_json(self) -> dict[str, Any]:
        """Part of the checkpoint format: see `ShardedDataset.serialize` before changing it."""
        return {
            "shards": self.count,
            "seed": self.seed,
            "epoch": self.epoch,
            "batches": self.batches,
            "finished": sorted(self._finished),
            "positions": sorted(self._positions.items()),
        }

    @classmethod
    def from_json(cls, state: dict[str, Any]) -> ShardPositions:
        positions = cls(state["shards"], state["seed"])
        positions.epoch, positions.batches = state["epoch"], state["batches"]
        positions._finished, positions._positions = set(state["finished"]), dict(state["positions"])
        return positions
