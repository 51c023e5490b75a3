"""What a store does about stale gradients: it averages them in rounds, or starts slowly.

A *round* is some batches whose dense gradients are applied as one mean. Rows are always updated at
once. `benchmarks/consistency.py` measures the choices that are made here.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from psclient.store import records, specs
from psclient.store.frames import Frame
from psclient.store.memory import address_of
from psclient.store.specs import COUNT, OWN, RATE
from psclient.store.table import Column

MOST_PLAIN_WORKERS = 2
"""With no more workers than this, "auto" applies each gradient as it comes."""
_MOMENTUM_RULES = specs.MOMENTUM, specs.ADAM, specs.AMSGRAD
_FULL_RATE_WORKERS = 16  # with more, the rows of those rules get a rate that is lower in proportion
_SLOW_BATCHES = 6  # for the other rules, the slow start has so many times the square of the workers


class DenseUpdate(NamedTuple):
    """An update of a whole variable. `task` is an array of its one `records.TASK`."""

    index_in_request: int
    task: np.ndarray
    column: Column
    slots: Sequence[Column]


class UpdateGroup(NamedTuple):
    """The updates of a request that share the array `numbers`. `column` is that of the first."""

    numbers: int
    rule: int
    column: Column
    dense: list[DenseUpdate]


@dataclass(eq=False)
class Pace:
    """How one `fit` has its variables updated.

    Attributes:
        is_sync: Whether only the client ends a round. Otherwise the setting is "auto".
        batches: How many the optimizer had been given when this began.
        planned: How many it will have been given at the end of the `fit`, if that is known.
    """

    is_sync: bool
    batches: int
    planned: int | None

    def slow_start(self, pushes: int, workers: int) -> float:
        """Returns the share of the learning rate for the push of that number, counting from 1."""
        length = min(_SLOW_BATCHES * workers**2, (self.planned or math.inf) / 2)
        return min(1.0, (self.batches + pushes) / length)


class _Mean:
    """The gradients that one dense variable has been sent in this round.

    Adam's moments have one step for each round, but `optimizer.iterations` counts batches. So
    between rounds they are scaled to suit the number of batches. The correction is then right for
    any reader of a checkpoint and for any later number of workers, with no other count to save.
    """

    def __init__(self, update: DenseUpdate) -> None:
        self.slots = update.slots
        self.rule = int(update.task["rule"][0])
        self.has_new_pace = True  # so that `_batches` may no longer be the optimizer's count
        self.held = 0
        self._update = update
        self._sums = self._numbers = np.zeros(0)
        self._batches, self._rounds = 0, 0.0

    def add(self, update: DenseUpdate, numbers: np.ndarray, gradient: np.ndarray) -> None:
        if not self.held or numbers[COUNT] < self._numbers[COUNT]:
            self._update, self._numbers = update, numbers.copy()
        self._sums = np.add(self._sums, gradient, out=self._sums) if self.held else gradient.copy()
        self.held += 1

    def apply(self, workers: int) -> None:
        """Applies the mean, with the learning rate of the round's first batch."""
        from psclient.store.kernels import serving

        if not (held := self.held):
            return
        numbers, mean, self.held, self._sums = self._numbers, self._sums, 0, np.zeros(0)
        mean /= held
        if self.has_new_pace and self._batches != (before := max(0, int(numbers[COUNT]) - 1)):
            self._batches, self._rounds = before, before / max(1, workers)
        self._scale_moments(self._batches, self._rounds)
        self.has_new_pace = False
        self._batches += held
        self._rounds += 1
        numbers[COUNT], task = self._rounds, self._update.task.copy()
        task["array"], task["numbers"] = 0, 1
        room = np.empty(max(records.RUN, len(self._update.column.fill)))
        arrays = np.array([address_of(mean), address_of(numbers)], np.int64)
        sizes, scratch = np.array([mean.nbytes, numbers.nbytes], np.int64), (address_of(room),) * 2
        serving.serve(task, arrays, sizes, np.zeros(0, np.int64), scratch, mean.dtype.type(0))
        self._scale_moments(self._rounds, self._batches)

    def _scale_moments(self, steps: float, new_steps: float) -> None:
        """Turns Adam's moments after `steps` into those that mean the same after `new_steps`."""
        if self.rule in (specs.ADAM, specs.AMSGRAD) and steps and steps != new_steps:
            first, second = self._numbers[OWN : OWN + 2].tolist()
            for slot, beta in zip(self.slots, (first, second, second), strict=False):
                slot.values *= (1 - beta**new_steps) / (1 - beta**steps)


class Rounds:
    """The paces and the held gradients of one store. Any thread may use it.

    Args:
        count_workers: Returns how many workers the store admits now.
    """

    def __init__(self, count_workers: Callable[[], int]) -> None:
        self._count_workers = count_workers
        self._paces: dict[Column, Pace] = {}
        self._pushes: dict[Column, int] = {}  # of each group, since its pace began
        self._means: dict[Column, _Mean] = {}
        self._lock = threading.Lock()

    def set_pace(self, columns: Sequence[Column], pace: Pace | None) -> None:
        """Gives some variables, whose round has ended, another pace or none."""
        with self._lock:
            for column in columns:
                self._paces.pop(column, None)
                self._pushes.pop(column, None)
                if mean := self._means.get(column):
                    mean.has_new_pace = True
            self._paces.update(dict.fromkeys(columns, pace) if pace else {})

    def end(self, column: Column) -> bool:
        """Applies the gradients that are held for a variable, and returns whether it had any."""
        with self._lock, np.errstate(all="ignore"):
            if not (mean := self._means.get(column)) or not mean.held:
                return False
            mean.apply(self._count_workers())
            return True

    def discard(self, column: Column) -> None:
        """Drops the gradients of a variable whose value is being replaced, as in a recovery."""
        with self._lock:
            if (mean := self._means.get(column)) and mean.held:
                del self._means[column]

    def forget(self, column: Column) -> None:
        with self._lock:
            for known in self._paces, self._pushes, self._means:
                known.pop(column, None)

    def has_pace(self, group: UpdateGroup) -> bool:
        return group.column in self._paces

    def take(self, group: UpdateGroup, frame: Frame) -> list[int]:
        """Holds a group's dense gradients or lowers its rate, and returns the held tasks."""
        if not (pace := self._paces.get(group.column)):
            return []
        workers = self._count_workers()
        makes_up = not pace.is_sync and workers > MOST_PLAIN_WORKERS
        has_momentum = group.rule in _MOMENTUM_RULES
        size = math.inf if pace.is_sync else _round_size(workers, has_momentum) if makes_up else 1
        with self._lock:
            pushes = self._pushes[group.column] = self._pushes.get(group.column, 0) + 1
            if not (makes_up or pace.is_sync or self._means):
                return []
            numbers = frame.array(group.numbers, np.float64)
            if makes_up and not has_momentum:
                numbers[RATE] *= pace.slow_start(pushes, workers)
            with np.errstate(all="ignore"):
                for update in group.dense:
                    if size > 1:
                        if (mean := self._add(update, numbers, frame, workers)).held >= size:
                            mean.apply(workers)
                    elif left := self._means.pop(update.column, None):  # workers have gone
                        left.apply(workers)
        if makes_up and has_momentum:
            numbers[RATE] *= min(1.0, _FULL_RATE_WORKERS / workers)
        return [update.index_in_request for update in group.dense] if size > 1 else []

    def _add(self, update: DenseUpdate, numbers: np.ndarray, frame: Frame, workers: int) -> _Mean:
        mean, task = self._means.get(update.column), update.task[0]
        if not mean or mean.slots != update.slots or mean.rule != task["rule"]:
            if mean:  # it is another optimizer's
                mean.apply(workers)
            mean = self._means[update.column] = _Mean(update)
        is_wide = update.column.fill.dtype == np.float64
        mean.add(update, numbers, frame.array(task["array"], np.float64 if is_wide else np.float32))
        return mean


def _round_size(workers: int, has_momentum: bool) -> int:
    """Returns how many batches a round of "auto" has.

    Without momentum, larger rounds cost more in lost updates than they gain: 16 workers do best
    with none, and 64 with about 8 batches.
    """
    return workers if has_momentum else min(workers, math.ceil(workers**2 / 512))
