"""`Piece`: some rows of a saved table, by where their bytes lie and what they have yet to miss.

The client works the pieces out from a checkpoint's index, and whoever can reach the files reads
them. So a store needs to know nothing of a checkpoint's format.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from psclient.store import plan
from psclient.store.clocks import Clock
from psclient.store.files import Extent, FileReader
from psclient.store.specs import DTYPES


class SavedArray(NamedTuple):
    """One array of a piece. With no extents, each of its elements is `fill`, which is in hex."""

    dtype: str
    width: int
    extents: Sequence[Extent] = ()
    fill: str = ""

    def read(self, count: int, files: FileReader) -> np.ndarray:
        array = np.empty((count, self.width), DTYPES[self.dtype])
        if self.fill:
            array[...] = np.frombuffer(bytes.fromhex(self.fill), array.dtype)
        else:
            files.read_into(array, self.extents)
        return array


class Hop(NamedTuple):
    """Steps that the rows of one part have missed.

    Attributes:
        first: With `stop`, the rows or the buckets of that part.
        history: The position of the clock's history among those that come with the piece.
        age: How many steps each row has missed, besides its own number if `adds_ages`.
    """

    first: int
    stop: int
    clock: Clock
    history: int
    age: int
    adds_ages: bool


class Piece(NamedTuple):
    """Some rows of each column of a saved table.

    Attributes:
        first: The number of its first row, or what `numbers` count from.
        numbers: Those of some rows of a fixed table, in order.
        entries: Those of the rows of a dynamic table. One below `least_mark` has expired since.
    """

    count: int  # type: ignore[assignment]
    first: int
    columns: Sequence[SavedArray]
    numbers: SavedArray | None = None
    entries: SavedArray | None = None
    ages: SavedArray | None = None
    hops: Sequence[Hop] = ()
    least_mark: int = 1

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Piece:
        count, first, columns, *arrays, hops, least_mark = fields
        numbers, entries, ages = (each and SavedArray(*each) for each in arrays)
        hops = [Hop(*hop)._replace(clock=Clock(*hop[2])) for hop in hops]
        columns = [SavedArray(*each) for each in columns]
        return cls(count, first, columns, numbers, entries, ages, hops, least_mark)

    def read_index(self, files: FileReader) -> Any:
        """Returns the numbers of its rows, which may be a range, or else their entries."""
        if self.numbers:
            return self.numbers.read(self.count, files)[:, 0].astype(np.int64) + self.first
        if not self.entries:
            return range(self.first, self.first + self.count)
        entries = self.entries.read(self.count, files)
        if self.least_mark > 1:
            entries[:, 1] *= entries[:, 1] >= self.least_mark
        return entries

    def read_columns(
        self, wanted: Collection[int], histories: Sequence[np.ndarray], files: FileReader
    ) -> list[np.ndarray]:
        """Returns the values of the columns at some positions, as at the checkpoint's moment."""
        if not (self.hops and wanted):
            return [self.columns[position].read(self.count, files) for position in wanted]
        columns = [column.read(self.count, files) for column in self.columns]
        index = self.read_index(files)
        where = plan.buckets_of(index[:, 0]) if self.entries else as_numbers(index)
        for hop in self.hops:
            ages = np.full(self.count, hop.age)
            if hop.adds_ages and self.ages:
                ages += self.ages.read(self.count, files)[:, 0]
            ages *= (hop.first <= where) & (where < hop.stop)
            history = histories[hop.history].view(np.float64).reshape(-1, 3)
            hop.clock.catch_up(history, columns, ages)
        return [columns[position] for position in wanted]


def as_numbers(rows: range | np.ndarray) -> np.ndarray:
    return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
