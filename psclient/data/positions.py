"""The record of how far an epoch has got in each shard."""

from __future__ import annotations

import random
from typing import Any


class ShardPositions:
    """How many batches of each shard have been run in the current epoch.

    A batch counts once it is acknowledged, which means that the client has its outputs. So a shard
    can go on from its position on any worker. This class has no lock, clock or I/O.

    Args:
        count: How many shards there are.
        seed: Shuffles the shards, differently in each epoch. With `None` they stay in order.
    """

    def __init__(self, count: int, seed: int | None = None) -> None:
        self.count = count
        self.seed = seed
        self.epoch = 0
        self.rewind()

    def rewind(self) -> None:
        """Puts every shard at its start."""
        self.batches = 0  # acknowledged in this epoch, over all shards
        self._finished: set[int] = set()
        self._positions: dict[int, int] = {}  # only for shards that are partly done

    @property
    def finished_count(self) -> int:
        """How many shards have been read to the end in this epoch."""
        return len(self._finished)

    @property
    def at_end(self) -> bool:
        """Whether every shard has been read to the end in this epoch."""
        return len(self._finished) == self.count

    def remaining(self) -> list[int]:
        """Returns the shards that are not finished, in the order in which to run them."""
        order = list(range(self.count))
        if self.seed is not None:
            random.Random(f"{self.seed}/{self.epoch}").shuffle(order)
        return [shard for shard in order if shard not in self._finished]

    def position(self, shard: int) -> int:
        """Returns how many batches of an unfinished shard have been acknowledged."""
        return self._positions.get(shard, 0)

    def acknowledge(self, shard: int, batches: int, *, finished: bool) -> None:
        """Records that the next `batches` of `shard` have run, and whether they were its last."""
        if shard in self._finished:
            raise AssertionError(f"Shard {shard} is finished already.")
        self.batches += batches
        position = self._positions.pop(shard, 0) + batches
        if finished:
            self._finished.add(shard)
        elif position:
            self._positions[shard] = position

    def next_epoch(self) -> None:
        """Goes to the start of the next epoch."""
        self.epoch += 1
        self.rewind()

    def to_json(self) -> dict[str, Any]:
        """Returns the positions as JSON values. Checkpoints hold these keys, so they must stay."""
        return {
            "shards": self.count,
            "seed": self.seed,
            "epoch": self.epoch,
            "batches": self.batches,
            "finished": sorted(self._finished),
            "positions": sorted(self._positions.items()),
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> ShardPositions:
        """Makes positions from what `to_json` returned."""
        positions = cls(saved["shards"], saved["seed"])
        positions.epoch, positions.batches = saved["epoch"], saved["batches"]
        positions._finished, positions._positions = set(saved["finished"]), dict(saved["positions"])
        return positions
