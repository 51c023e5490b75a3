"""The variables of the store as a SavedModel holds them, and as a change of one does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from psclient.checkpoints.bundle_index import StoredTensor
from psclient.checkpoints.bundle_writer import BundleWriter
from psclient.checkpoints.frozen_tables import FrozenPart, FrozenTables, row_bytes_of
from psclient.checkpoints.stored_tables import StoredTable
from psclient.store.served_snapshot import IDS
from psclient.store.snapshot import Field
from psclient.variables.stored.variable import StoredVariable

ROWS, REMOVED, IS_WHOLE = "rows", "removed", "is_whole"
"""With `IDS`, the ends of the keys that a table has in a change."""

# Spare rows are slices that all lie on one block of zeros, so they take memory and hardly any disk.
_SPARE_DIVISOR, _LEAST_SPARE_SLICES, _MOST_BLOCK_BYTES = 4, 32, 4 << 20


class ServedTables(FrozenTables):
    """Tables of which only what lookups give is read."""

    def parts(self) -> list[FrozenPart]:
        return [part for parts in self._parts.values() for part in parts]

    def _firsts(self, parts: Sequence[FrozenPart]) -> list[int]:
        return [sum(part.table.spec.sizes[: part.index]) for part in parts]

    def _count(self, table: StoredTable) -> int:
        return sum(part.count for part in self._parts[table])


class ExportedTables(ServedTables):
    """The stored variables of a SavedModel. `variables/stored/served_table.py` has the form.

    Args:
        has_room: Whether a dynamic table gets spare rows, so that new ids need not make it grow.
    """

    def __init__(
        self, variables: Mapping[str, StoredVariable], weights: Mapping[str, str], *, has_room: bool
    ) -> None:
        super().__init__(variables, weights)
        self._has_room = has_room

    def _blank_rows(self, table: StoredTable) -> int:
        return int(table.spec.is_dynamic)

    def _fields(self, table: StoredTable) -> dict[Field, StoredTensor]:
        count, fields = self._blank_rows(table) + self._count(table), dict[Field, StoredTensor]()
        for position, (key, column) in enumerate(zip(table.keys, table.columns, strict=True)):
            shape = (count, *column.spec.shape[1:]) if table.spec.shape else ()
            fields[position] = tensor = StoredTensor(key, column.dtype, shape)
            if self._has_room and table.spec.is_dynamic and not self._must_be_joined(table, tensor):
                block, slices = self._spare_rows(table)
                fields[position] = tensor._replace(shape=(count + block * slices, *shape[1:]))
        if table.entries:
            fields[IDS] = StoredTensor(table.entries, tf.int64, (count,))
        return fields

    def _write_extras(
        self, files: BundleWriter, table: StoredTable, fields: Mapping[Field, StoredTensor]
    ) -> None:
        used, (block, _) = 1 + self._count(table), self._spare_rows(table)
        for tensor in fields.values() if table.spec.is_dynamic else ():
            files.add(tensor.with_rows(range(1)), np.zeros(row_bytes_of(tensor), np.uint8))
            if tensor.shape[0] > used:
                file, size = files.file_of(None), block * row_bytes_of(tensor)
                place = file, file.bytes, size, file.append(np.zeros(size, np.uint8))
                for first in range(used, tensor.shape[0], block):
                    files.note(tensor.with_rows(range(first, first + block)), *place)

    def _spare_rows(self, table: StoredTable) -> tuple[int, int]:
        """Returns the rows of each slice of spare rows, and how many of those there are."""
        spare = self._count(table) // _SPARE_DIVISOR
        block = max(1, min(spare // _LEAST_SPARE_SLICES, _MOST_BLOCK_BYTES // table.spec.row_bytes))
        return block, spare // block


class ChangedTables(ServedTables):
    """The stored variables of a change. A small one is whole, and any other is ids and rows."""

    @property
    def bytes(self) -> int:
        """About how much will be written, once the rows have been chosen."""
        return sum(p.count * (8 + p.table.spec.row_bytes) + p.removed.nbytes for p in self.parts())

    def _fields(self, table: StoredTable) -> dict[Field, StoredTensor]:
        key, dtype, shape = table.keys[0], table.columns[0].dtype, tuple(table.spec.shape)
        if table.is_small:
            return {0: StoredTensor(key, dtype, shape)}
        return {
            0: StoredTensor(f"{key}/{ROWS}", dtype, (self._count(table), *shape[1:])),
            IDS: StoredTensor(f"{key}/{IDS}", tf.int64, (self._count(table),)),
        }

    def _write_extras(
        self, files: BundleWriter, table: StoredTable, fields: Mapping[Field, StoredTensor]
    ) -> None:
        if table.spec.is_dynamic:
            removed = np.unique(np.concatenate([part.removed for part in self._parts[table]]))
            files.add_array(f"{table.keys[0]}/{REMOVED}", removed)
            files.add_array(f"{table.keys[0]}/{IS_WHOLE}", np.array(table not in self._earlier))
