"""Telling the user how far an epoch has got."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import rich.progress


@dataclass(frozen=True)
class EpochProgress:
    """What the `progress` function of `Client.run_epoch` is given.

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


Reporter = Callable[[EpochProgress], object]


@contextlib.contextmanager
def epoch_progress(progress: bool | Reporter | None) -> Iterator[Reporter | None]:
    if callable(progress) or progress is None or progress is False:
        yield progress or None
        return
    if progress is not True:
        raise ValueError(f"progress must be True, False or a function, not {progress!r}.")
    columns = (
        "{task.description}",
        rich.progress.BarColumn(),
        "{task.completed:,}/{task.total:,} shards, {task.fields[batches]:,} batches",
        rich.progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with rich.progress.Progress(*columns) as bar:
        task = bar.add_task("", total=1, batches=0, visible=False)
        yield lambda now: bar.update(
            task,
            description=f"Epoch {now.epoch + 1}",
            completed=now.finished_shards,
            total=now.shards,
            batches=now.batches,
            visible=True,
        )
