"""Both ends of giving ids their rows from outside a step, as when pretrained rows are loaded."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from psclient.store import plan
from psclient.store.memory import Arrays
from psclient.store.specs import RefusedError, VariableSpec
from psclient.store.table import Column

_COUNTED_IDS = 1 << 16  # at a time, under the table's lock
_PUT_ROWS = 1 << 14  # the same

Ask = Callable[..., Arrays]
"""Runs a command. It takes the index of a store, the command's name, its arrays and its options."""


class Census(NamedTuple):
    """How some ids would fit into one part of a table.

    Attributes:
        new: How many different ones have no row in a dynamic table.
        in_use: All the ids that it has, which count towards the capacity.
        repeats: How many come again.
    """

    new: int
    in_use: int
    repeats: int


class Destination(NamedTuple):
    """A table that is given rows, as any process can reach it.

    Attributes:
        copies: The number of each slot that starts as a copy of its row.
        expected: How many ids each part of a dynamic table will have, if that is known.
        save: The name of an open save, with whose end the stores refuse more rows.
    """

    spec: VariableSpec
    copies: Sequence[int] = ()
    expected: Sequence[int] = ()
    save: str = ""

    def shares(self, ids: np.ndarray) -> Iterator[tuple[int, Any, np.ndarray]]:
        """Yields the position of each part that has some ids, which those are, and its own ids."""
        spec, firsts = self.spec, np.cumsum([0, *self.spec.sizes])
        where = plan.buckets_of(ids) if spec.is_dynamic and spec.tasks[1:] else ids
        low = high = 0
        if len(ids) and spec.tasks[1:]:
            low, high = (firsts.searchsorted([where.min(), where.max()], "right") - 1).tolist()
        for position in range(low, high + bool(len(ids))):
            first, stop = firsts[position : position + 2]
            at: Any = (
                np.flatnonzero((first <= where) & (where < stop)) if low < high else slice(None)
            )
            if len(own := ids[at]):
                yield position, at, own if spec.is_dynamic else own - first

    def census(self, ask: Ask, position: int, ids: np.ndarray) -> Census:
        """Counts ids that belong in one part. It sorts them in place."""
        if (ids[1:] < ids[:-1]).any():
            ids.sort()
        is_first = np.ones(len(ids), bool)
        is_first[1:] = ids[1:] != ids[:-1]
        given, known, in_use = int(is_first.sum()), 0, 0
        if self.spec.is_dynamic:
            task, number = self.spec.tasks[position], self.spec.number + position
            in_use = int(ask(task, "counts", numbers=[number])[0].view(np.int64)[1])
            for at in range(0, len(ids) if in_use else 0, _COUNTED_IDS):
                run = ids[at : at + _COUNTED_IDS][is_first[at : at + _COUNTED_IDS]]
                known += int(ask(task, "count_known", run, number=number)[0].view(np.int64)[0])
        return Census(given - known, in_use, len(ids) - given)

    def put(self, ask: Ask, ids: np.ndarray, vectors: np.ndarray) -> None:
        """Gives ids, which are all different, their rows and fresh slots."""
        for position, at, own in self.shares(ids):
            ask(
                self.spec.tasks[position],
                "put_rows",
                own,
                vectors[at] if isinstance(at, slice) else vectors.take(at, 0),
                numbers=[number + position for number in (self.spec.number, *self.copies)],
                expected=self.expected[position] if self.expected else 0,
                save=self.save,
            )


class RowEdits:
    """Each method of this that begins with `_do_` is a command of one store.

    Args:
        column_of: Returns the column of a part's number, or raises.
        note_set: Is told of each column that is changed.
        within: Returns a context in which a save stays open, or raises.
    """

    def __init__(
        self,
        column_of: Callable[[int], Column],
        note_set: Callable[[Column], object],
        within: Callable[[str], contextlib.AbstractContextManager[Any]],
    ) -> None:
        self._column_of, self._note_set, self._within = column_of, note_set, within

    def _do_count_known(self, ids: np.ndarray, *, number: int) -> Arrays:
        return [np.array([self._column_of(number).table.count_known(ids.view(np.int64))])]

    def _do_put_rows(
        self,
        ids: np.ndarray,
        vectors: np.ndarray,
        *,
        numbers: Sequence[int],
        expected: int = 0,
        save: str = "",
    ) -> None:
        """Writes vectors to each of some columns of one table, whose other slots start again."""
        columns, ids = [*map(self._column_of, numbers)], ids.view(np.int64)
        table, fill = columns[0].table, columns[0].fill
        vectors = vectors.view(fill.dtype).reshape(len(ids), len(fill))
        if any(each.table is not table or each.fill.shape != fill.shape for each in columns):
            raise RefusedError(f"Those are not all columns of {table.name}.")
        with self._within(save) if save else contextlib.nullcontext():
            self._note_set(columns[0])
            for at in range(0, len(ids), _PUT_ROWS):
                run = slice(at, at + _PUT_ROWS)
                table.put(ids[run], columns, vectors[run], max(0, min(int(expected), table.rows)))
