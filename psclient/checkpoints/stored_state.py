"""`StoredState`: the variables of the store as a checkpoint or an increment holds them."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from psclient.checkpoints import tables
from psclient.checkpoints.bundle_index import StoredTensor
from psclient.checkpoints.bundle_writer import BundleWriter
from psclient.checkpoints.frozen_tables import FrozenTables
from psclient.checkpoints.manifest import PartRecord, TableRecord, changes_key
from psclient.checkpoints.stored_tables import StoredTable
from psclient.store.snapshot import AGES, ENTRIES, NUMBERS, Field


class StoredState(FrozenTables):
    """The stored variables of one checkpoint, with all that training needs to go on from them."""

    @property
    def has_changed(self) -> bool:
        """Whether any table that is not small differs from what `choose_rows` was given."""
        return not all(map(self._is_unchanged, self._large))

    def records(self) -> list[TableRecord]:
        """Returns what the manifest says of the tables that `write` writes."""
        return [*map(self._record_of, self._large)]

    def _is_unchanged(self, table: StoredTable) -> bool:
        if not (earlier := self._earlier.get(table)) or earlier.keys_of(table) != table.keys:
            return False
        pairs = zip(self._parts[table], earlier.parts, strict=True)
        return not any(p.count or len(p.removed) or p.baseline.now != old.now for p, old in pairs)

    def _fields(self, table: StoredTable) -> dict[Field, StoredTensor]:
        parts, is_changes = self._parts[table], table in self._earlier
        count = sum(part.count for part in parts)

        def tensor(key: str, dtype: Any, row: Sequence[int], *field: str) -> StoredTensor:
            key = changes_key(key, *field) if is_changes else key
            return StoredTensor(key, tf.as_dtype(dtype), (count, *row) if table.spec.shape else ())

        pairs = zip(table.keys, table.columns, strict=True)
        fields: dict[Field, StoredTensor]
        fields = dict(
            enumerate(tensor(key, each.dtype, each.spec.shape[1:]) for key, each in pairs)
        )
        if table.entries:
            fields[ENTRIES] = tensor(table.entries, tf.int64, [2])
        if is_changes and not table.spec.is_dynamic:
            fields[NUMBERS] = tensor(table.keys[0], tf.uint32, [], NUMBERS)
        if is_changes and any(part.clock for part in parts):
            fields[AGES] = tensor(table.keys[0], tf.uint16, [], AGES)
        return fields

    def _must_be_joined(self, table: StoredTable, tensor: StoredTensor) -> bool:
        is_usual = table not in self._earlier and len(table.holders) == 1
        return is_usual and super()._must_be_joined(table, tensor)

    def _write_extras(
        self, files: BundleWriter, table: StoredTable, fields: Mapping[Field, StoredTensor]
    ) -> None:
        parts, key = self._parts[table], table.keys[0]
        if table in self._earlier and table.spec.is_dynamic:
            removed = np.unique(np.concatenate([part.removed for part in parts]))
            files.add_array(changes_key(key, tables.REMOVED), removed)
        for part in (part for part in parts if part.clock and table in self._earlier):
            files.add_array(changes_key(key, tables.HISTORY, part.index), part.history)

    def _record_of(self, table: StoredTable) -> TableRecord:
        parts, earlier = self._parts[table], self._earlier.get(table)
        spans = itertools.pairwise(itertools.accumulate(table.spec.sizes, initial=0))
        own = [PartRecord(*at, p.count, p.baseline.now) for at, p in zip(spans, parts, strict=True)]
        rows, least = sum(p.count for p in parts), min(p.baseline.least_mark for p in parts)
        record = TableRecord(table.keys, table.entries, rows, own, least)
        if not earlier:
            return record
        pairs = zip(own, parts, earlier.parts, strict=True)
        return record._replace(
            rows=sum(p.counters[0] for p in parts) if table.spec.is_dynamic else table.spec.rows,
            parts=[each._replace(since=old.now, clock=p.clock) for each, p, old in pairs],
            earlier=earlier.keys_of(table),
            fills=[each.fill.tobytes().hex() for each in table.columns],
            follows_restore=earlier.is_restored,
        )
