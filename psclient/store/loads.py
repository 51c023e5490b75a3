"""`Loads`: the commands by which a store checks the files of a checkpoint, and reads rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from psclient.store import plan
from psclient.store.files import Extent, FileOpener, FileReader
from psclient.store.memory import Arrays
from psclient.store.pieces import Piece
from psclient.store.specs import DTYPES, RefusedError
from psclient.store.table import Column


class Target(NamedTuple):
    """The part that a piece is loaded into.

    Attributes:
        table: The number of any of its columns.
        first: With `stop`, its rows or its buckets.
        positions: Those of the piece's columns to load. `numbers` has the column for each.
        admits: Whether the ids of a dynamic table are loaded too.
    """

    table: int
    first: int
    stop: int
    positions: Sequence[int]
    numbers: Sequence[int]
    admits: bool = False


class Loads:
    """Each method of this that begins with `_do_` is a command of one store.

    Args:
        column_of: Returns the column of a part's number, or raises.
        note_set: Is told of each column that is loaded.
    """

    def __init__(
        self,
        column_of: Callable[[int], Column],
        note_set: Callable[[Column], object],
        opener: FileOpener,
    ) -> None:
        self._column_of, self._note_set, self._opener = column_of, note_set, opener

    def _do_check(self, *, extents: Sequence[Extent]) -> Arrays:
        """Returns the checksum of each extent."""
        with FileReader(self._opener) as files:
            return [np.array([*map(files.checksum_of, extents)], np.int64)]

    def _do_read(self, *histories: np.ndarray, piece: Sequence[Any], position: int) -> Arrays:
        """Returns one column of a piece."""
        with FileReader(self._opener) as files:
            return Piece.from_json(piece).read_columns([position], histories, files)

    def _do_load(self, entries: np.ndarray, *histories: np.ndarray, loads: Sequence[Any]) -> None:
        """Loads each piece into its target. Any `entries` take the place of the piece's own."""
        with FileReader(self._opener) as files:
            for fields, target in loads:
                piece, to = Piece.from_json(fields), Target(*target)
                given = entries.view(np.int64).reshape(-1, 2)
                index = given if len(given) else piece.read_index(files)
                self._put(to, index, piece.read_columns(to.positions, histories, files))

    def _do_put(self, *arrays: np.ndarray, forms: Sequence[Any], target: Sequence[Any]) -> None:
        """Loads a piece that the client has read: its index, and then its columns."""
        index, *columns = (
            array.view(DTYPES[dtype]).reshape(shape)
            for array, (dtype, shape) in zip(arrays, forms, strict=True)
        )
        self._put(Target(*target), index, columns)

    def _put(self, to: Target, index: Any, arrays: Arrays) -> None:
        """Gives a part those of some rows that belong to it. Ids with no marks are removed."""
        table, columns = self._column_of(to.table).table, [*map(self._column_of, to.numbers)]
        if any(column.table is not table for column in columns):
            raise RefusedError("A piece is loaded into one variable and its slots.")
        if table.is_dynamic and index.ndim == 1:
            return table.edit(index, np.zeros_like(index))
        if isinstance(index, range):
            start = max(to.first, index.start)
            stop = max(start, min(to.stop, index.stop))
            own: Any = slice(start - index.start, stop - index.start)
            rows: Any = range(start - to.first, stop - to.first)
        else:
            where = plan.buckets_of(index[:, 0]) if table.is_dynamic else index
            is_own = (to.first <= where) & (where < to.stop)
            if table.is_dynamic:
                is_own &= index[:, 1] > 0
            own = slice(None) if is_own.all() else is_own
            rows = index[own, 0] if table.is_dynamic else index[own] - to.first
            if to.admits and table.is_dynamic:
                table.edit(*index[own].T)
        for column in columns:
            self._note_set(column)
        table.set(rows, {column: each[own] for column, each in zip(columns, arrays, strict=True)})
