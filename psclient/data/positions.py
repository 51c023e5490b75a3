"""The record of how far an epoch has got in each shard."""

from __future__ import annotations

import hashlib
import math
import random
from typing import Any, NamedTuple

_GROUP_SHARDS = 4


class Plan(NamedTuple):
    """What is fixed when an epoch begins, so that any shard gives the same batches again.

    Attributes:
        seed: Seeds all that is random.
        shards: How many shards there were. One that is added later is a group of its own.
        groups: How many groups they form, in each of which the rows are mixed. With 0 none are.
        skips_empty: Whether a batch with no rows is left out.
    """

    seed: int
    shards: int
    groups: int
    skips_empty: bool


class ShardPositions:
    """How many batches of each shard have been run in the current epoch.

    A batch counts once it is acknowledged, which means that the client has its outputs. So a shard
    can go on from its position on any worker. Shards whose rows are mixed are read as one *group*,
    which goes by the index of its first. This class has no lock, clock or I/O.

    Args:
        count: How many shards there are.
        seed: Shuffles the shards, differently in each epoch. With `None` they stay in order.

    Attributes:
        plan: It is `None` before the epoch, and in one that a release without plans has begun.
        sizes: See `Reading.sizes`.
    """

    def __init__(self, count: int, seed: int | None = None) -> None:
        self.count = count
        self.seed = seed
        self.epoch = 0
        self.rewind()

    def rewind(self) -> None:
        """Puts every shard at its start."""
        self.batches = 0  # acknowledged in this epoch, over all shards
        self.plan: Plan | None = None
        self.sizes: dict[int, int] = {}
        self._finished: set[int] = set()
        self._positions: dict[int, int] = {}  # only for shards that are partly done

    @property
    def finished_count(self) -> int:
        """How many shards have been read to the end in this epoch."""
        return len(self._finished)

    @property
    def at_end(self) -> bool:
        """Whether every shard has been read to the end in this epoch."""
        return 0 < len(self._finished) == self.count

    @property
    def begun(self) -> bool:
        """Whether any batch or any shard's end has been acknowledged in this epoch."""
        return bool(self._finished or self._positions)

    def prepare(self, seed: int, workers: int, mixes: bool, skips_empty: bool) -> None:
        """Forgets all about shards that are not begun, and plans the epoch unless that is begun."""
        self.sizes = self._begun_sizes()
        if not self.begun:
            groups = min(self.count, workers * math.ceil(self.count / workers / _GROUP_SHARDS))
            groups *= mixes and self.seed is not None
            self.plan = Plan(
                seed if self.seed is None else self.seed, self.count, groups, skips_empty
            )

    def group(self, shard: int) -> list[int]:
        """Returns the shards that are read with `shard`: one from each part of the whole order."""
        if not self.plan or shard >= self.plan.groups:
            return [shard]
        _, count, groups, _ = self.plan
        # Each later run of `groups` shards is turned by a random number of places.
        starts = range(groups, count, groups)
        others = [start + (shard + (self.row_seed(start) or 0)) % groups for start in starts]
        return [shard, *(other for other in others if other < count)]

    def row_seed(self, shard: int) -> int | None:
        """Returns the seed that mixes the rows of a group, or `None` if they stay in order."""
        if not self.plan or not self.plan.groups:
            return None
        text = f"{self.plan.seed}/{self.epoch}/{shard}"
        return int(hashlib.blake2b(text.encode(), digest_size=4).hexdigest(), 16)

    def remaining(self) -> list[int]:
        """Returns the shards or groups that are not finished, in the order in which to run them."""
        order = list(range(self.count))
        if self.seed is not None:
            random.Random(f"{self.seed}/{self.epoch}").shuffle(order)
        led = range(self.plan.groups, self.plan.shards) if self.plan and self.plan.groups else ()
        return [shard for shard in order if shard not in self._finished and shard not in led]

    def position(self, shard: int) -> int:
        """Returns how many batches of an unfinished shard have been acknowledged."""
        return self._positions.get(shard, 0)

    def acknowledge(self, shard: int, batches: int, *, finished: bool) -> None:
        """Records that the next `batches` of `shard` have run, and whether they were its last."""
        if shard in self._finished:
            raise AssertionError(f"Shard {shard} is finished already.")
        self.batches += batches
        for member in self.group(shard):
            position = self._positions.pop(member, 0) + batches
            if finished:
                self._finished.add(member)
            elif position:
                self._positions[member] = position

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
            "plan": self.plan._asdict() if self.plan and self.begun else None,
            "sizes": sorted(self._begun_sizes().items()),
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> ShardPositions:
        """Makes positions from what `to_json` returned."""
        positions = cls(saved["shards"], saved["seed"])
        positions.epoch, positions.batches = saved["epoch"], saved["batches"]
        positions._finished, positions._positions = set(saved["finished"]), dict(saved["positions"])
        positions.plan = Plan(**saved["plan"]) if saved["plan"] else None
        positions.sizes = dict(saved["sizes"])
        return positions

    def _begun_sizes(self) -> dict[int, int]:
        return {n: self.sizes[n] for n in (*self._finished, *self._positions) if n in self.sizes}
