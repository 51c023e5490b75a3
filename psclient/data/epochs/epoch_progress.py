"""`EpochProgress`, the public record of how far an epoch has got."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class EpochProgress:
    """How far an epoch has got. The `progress` function of `Client.run_epoch` is given one.

    Attributes:
        epoch: Which epoch this is, counting from 0.
        shards: How many shards there are.
        finished_shards: How many of them have been read to the end.
        batches: How many batches have been run.
        total: The sum of their outputs.
    """

    epoch: int
    shards: int
    finished_shards: int
    batches: int
    total: Any


ProgressFn = Callable[[EpochProgress], object]
