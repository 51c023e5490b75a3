"""What a store does about stale gradients: it averages them in rounds, or lowers their rate.

A *round* is some batches whose dense gradients are applied as one mean. Rows are always updated at
once. `benchmarks/consistency.py` measures the choices that are made here.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from psclient.store import records, specs
from psclient.store.frames import Frame
from psclient.store.memory import address_of
from psclient.store.specs import BATCH_SIZE, COUNT, DENSE_CUT, OWN, RATE, TURN
from psclient.store.table import Column

MOST_PLAIN_WORKERS = 2
"""With no more workers than this, "auto" applies each gradient as it comes."""
_FULL_RATE_WORKERS = 16  # with more, rows with momentum get a rate that is lower in proportion
# The other rules lose more by the fewer updates of rounds than they gain. They start slowly, and
# with many workers their dense variables get a rate that is lower in proportion.
_SLOW_BATCHES = 3  # times the square of the workers
_FULL_DENSE_RATE_WORKERS = 8


class DenseUpdate(NamedTuple):
    """An update of a whole variable. `task` is an array of its one `records.TASK`."""

    index_in_request: int
    task: np.ndarray
    column: Column
    slots: Sequence[Column]


class UpdateGroup(NamedTuple):
    """The updates of a request that share the array `numbers`.

    Attributes:
        first: The index of the first in its request.
        columns: That of each.
    """

    first: int
    numbers: int
    rule: int
    columns: list[Column]
    dense: list[DenseUpdate]


class _Update(NamedTuple):
    """Tells one update of a step from its others. `column` may be that of the first slot."""

    turn: float
    rule: int
    column: Column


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


class _Clock:
    """The batches and the rounds that Adam's moments of one variable have had.

    The moments have one step for each round, but `optimizer.iterations` counts batches. So between
    rounds they are scaled to suit the number of batches. The correction is then right for any
    reader of a checkpoint and for any later number of workers, with no other count to save.
    """

    def __init__(self) -> None:
        self.is_in_doubt = True  # whether `batches` may no longer be the optimizer's count
        self.batches, self.rounds = 0, 0.0

    @contextlib.contextmanager
    def counting_rounds(
        self, slots: Sequence[Column], numbers: np.ndarray, held: int, workers: int
    ) -> Iterator[None]:
        """Within this, the moments and `numbers` suit the count of rounds, which is one more."""
        if self.is_in_doubt and self.batches != (before := max(0, int(numbers[COUNT]) - 1)):
            self.batches, self.rounds = before, before / workers
        _scale_moments(slots, numbers, self.batches, self.rounds)
        self.is_in_doubt = False
        self.batches += held
        numbers[COUNT] = self.rounds = self.rounds + 1
        yield
        _scale_moments(slots, numbers, self.rounds, self.batches)


class _Mean:
    """The gradients that one update of a dense variable has been sent in this round.

    Each counts in proportion to the rows of its batch.

    Attributes:
        held: How many there are.
        numbers: Those of the earliest batch, whose learning rate the round has.
    """

    def __init__(self, update: DenseUpdate, numbers: np.ndarray, gradient: np.ndarray) -> None:
        self.update, self.numbers, self.held = update, numbers.copy(), 1
        self._sums = gradient.copy()
        # The sums are in units of the first batch, so that equal batches need no multiplying.
        self._rows = self._unit = max(1.0, float(numbers[BATCH_SIZE]))

    def add(self, numbers: np.ndarray, gradient: np.ndarray) -> None:
        if numbers[COUNT] < self.numbers[COUNT]:
            self.numbers = numbers.copy()
        rows = max(1.0, float(numbers[BATCH_SIZE]))
        self._sums += gradient if rows == self._unit else gradient * (rows / self._unit)
        self._rows += rows
        self.held += 1

    def apply(self) -> None:
        from psclient.store.kernels import serving

        mean, numbers, task = self._sums, self.numbers, self.update.task.copy()
        mean /= self._rows / self._unit
        task["array"], task["numbers"] = 0, 1
        room = np.empty(max(records.RUN, len(self.update.column.fill)), np.int64)
        arrays = np.array([address_of(mean), address_of(numbers)], np.int64)
        serving.serve(task, 0, arrays, 0, arrays, room, len(room), mean.dtype.type(0))


class Rounds:
    """The paces and the held gradients of one store. Any thread may use it.

    Args:
        count_workers: Returns how many workers are training now, which is at least one.
    """

    def __init__(self, count_workers: Callable[[], int]) -> None:
        self._count_workers = count_workers
        self._paces: dict[Column, Pace] = {}
        self._pushes: dict[_Update, int] = {}  # of each group's first, since its pace began
        self._means: dict[Column, dict[_Update, _Mean]] = {}  # a step may update a variable twice
        self._clocks: dict[Column, _Clock] = {}  # by the column of the first moment
        self._lock = threading.Lock()

    def set_pace(self, columns: Sequence[Column], pace: Pace | None) -> None:
        """Gives some variables, whose round has ended, another pace or none."""
        with self._lock:
            self._drop_pace(columns)
            self._paces.update(dict.fromkeys(columns, pace) if pace else {})
            for clock in self._clocks.values():
                clock.is_in_doubt = True

    def end(self, column: Column) -> bool:
        """Applies the gradients that are held for a variable, and returns whether it had any."""
        with self._lock, np.errstate(all="ignore"):
            return self._end(column, self._count_workers())

    def note_set(self, column: Column) -> None:
        """Records that a column has been given a value, which may be from a checkpoint."""
        if clock := self._clocks.get(column):
            clock.is_in_doubt = True

    def forget(self, columns: Sequence[Column]) -> None:
        with self._lock:
            self._drop_pace(columns)
            for column in columns:
                self._means.pop(column, None)
                self._clocks.pop(column, None)

    def pace_of(self, group: UpdateGroup) -> Pace | None:
        return next(filter(None, map(self._paces.get, group.columns)), None)

    def take(self, group: UpdateGroup, frame: Frame) -> list[int]:
        """Holds a group's dense gradients or lowers its rate, and returns the held tasks."""
        if not (pace := self.pace_of(group)):
            return []
        workers, numbers = self._count_workers(), frame.array(group.numbers, np.float64)
        makes_up = not pace.is_sync and workers > MOST_PLAIN_WORKERS
        has_momentum, turn = group.rule in specs.MOMENTUM_RULES, float(numbers[TURN])
        size = math.inf if pace.is_sync else workers if makes_up and has_momentum else 1
        with self._lock:
            first = _Update(turn, group.rule, group.columns[0])
            pushes = self._pushes[first] = self._pushes.get(first, 0) + 1
            if not (makes_up or pace.is_sync or self._means or self._clocks):
                return []
            if makes_up and not has_momentum:
                numbers[RATE] *= pace.slow_start(pushes, workers)
                if group.rule != specs.FTRL:  # whose weights would shrink with the rate
                    numbers[DENSE_CUT] = max(0.0, 1 - _FULL_DENSE_RATE_WORKERS / workers)
            dense = [update for update in group.dense if update.column in self._paces]
            with np.errstate(all="ignore"):
                for update in dense:
                    if size > 1:
                        key = _Update(turn, group.rule, next(iter(update.slots), update.column))
                        if self._hold(key, update, numbers, frame).held >= size:
                            self._apply(update.column, key, workers)
                    else:  # workers may have gone. The moments then move on without their clock.
                        self._end(update.column, workers)
                        for slot in update.slots:
                            self._clocks.pop(slot, None)
        if makes_up and has_momentum:
            numbers[RATE] *= min(1.0, _FULL_RATE_WORKERS / workers)
        return [update.index_in_request for update in dense] if size > 1 else []

    # The caller of these has the lock.

    def _drop_pace(self, columns: Sequence[Column]) -> None:
        for column in columns:
            self._paces.pop(column, None)
        self._pushes = {key: n for key, n in self._pushes.items() if key.column in self._paces}

    def _hold(self, key: _Update, update: DenseUpdate, numbers: np.ndarray, frame: Frame) -> _Mean:
        is_wide = update.column.fill.dtype == np.float64
        gradient = frame.array(update.task["array"][0], np.float64 if is_wide else np.float32)
        means = self._means.setdefault(update.column, {})
        if key in means:
            means[key].add(numbers, gradient)
        else:
            means[key] = _Mean(update, numbers, gradient)
        return means[key]

    def _end(self, column: Column, workers: int) -> bool:
        keys = sorted(self._means.get(column, ()), key=lambda key: key.turn)
        for key in keys:
            self._apply(column, key, workers)
        return bool(keys)

    def _apply(self, column: Column, key: _Update, workers: int) -> None:
        mean = self._means[column].pop(key)
        if not self._means[column]:
            del self._means[column]
        if key.rule not in (specs.ADAM, specs.AMSGRAD):
            return mean.apply()
        clock = self._clocks.setdefault(key.column, _Clock())
        with clock.counting_rounds(mean.update.slots, mean.numbers, mean.held, workers):
            mean.apply()


def _scale_moments(slots: Sequence[Column], numbers: np.ndarray, old: float, new: float) -> None:
    """Turns Adam's moments after `old` steps into those that mean the same after `new` steps."""
    if old and old != new:
        first, second = numbers[OWN : OWN + 2].tolist()
        with slots[0].table.lock:
            slots[0].table.touch(None)
            for slot, beta in zip(slots, (first, second, second), strict=False):
                slot.values *= (1 - beta**new) / (1 - beta**old)
