"""Saving and restoring the rows in use of a dynamic table, a few tens of MB at a time.

Each of the table's variables and slots is saved under its usual key, with a row for each id that is
in use, all in one order. Its state is saved as a single row. A slot means nothing without the ids,
so a checkpoint has all three of a table's variables or nothing of it.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from psclient.checkpoints.manifest import SavedItem, TableKeys
from psclient.checkpoints.names import LiveItem
from psclient.checkpoints.saved import SavedCheckpoint
from psclient.checkpoints.transfers import (
    CLIENT_DEVICE,
    CheckpointFiles,
    StoredTensor,
    save_tensors,
    write_entries,
)
from psclient.store.specs import DTYPES
from psclient.tfcompat.keras.state import storage_of
from psclient.variables.entries import Entry, in_ranges, rows_spec
from psclient.variables.registry import variable_registry
from psclient.variables.stored import dynamic
from psclient.variables.stored.dynamic import DynamicTable, DynamicVariable, table_of
from psclient.variables.stored.whole_view import without_fresh_flags

_OWN_ROLES = dynamic.ROWS, dynamic.ENTRIES, dynamic.STATE


def table_with(live: LiveItem) -> DynamicTable | None:
    """Returns the dynamic table that an item is a variable or a slot of, if any."""
    return table_of(storage_of(live.thing)) if live.is_variable else None


def role_of(live: LiveItem) -> str | None:
    """Returns what an item is to its dynamic table, if it has one."""
    return storage_of(live.thing).role if table_with(live) else None


def partial_tables(items: Collection[LiveItem]) -> dict[DynamicTable, LiveItem]:
    """Returns each table of which `items` have something but not all, with one such item."""
    roles: defaultdict[Any, dict[str | None, LiveItem]] = defaultdict(dict)
    for live in filter(table_with, items):
        roles[table_with(live)][role_of(live)] = live
    return {t: [*own.values()][0] for t, own in roles.items() if not own.keys() >= {*_OWN_ROLES}}


def check_whole(items: Collection[LiveItem]) -> None:
    """Raises `ValueError` if `items` have only some of a dynamic table."""
    for table, live in partial_tables(items).items():
        raise ValueError(
            f"{live.name.path} belongs to the DynamicEmbedding {table.name}, and means nothing "
            "without that layer's ids. Give the layer and its optimizer to one checkpoint, as in "
            "client.checkpoint(path, model=model, optimizer=optimizer)."
        )


def keys_of_tables(keys: Mapping[LiveItem, str]) -> dict[LiveItem, TableKeys]:
    """Returns the keys of the table of each item that belongs to one."""
    found = {(table_with(live), role_of(live)): key for live, key in keys.items()}
    return {
        live: TableKeys(*(found[table, role] for role in _OWN_ROLES))
        for live in keys
        if (table := table_with(live))
    }


def write_tables(
    files: CheckpointFiles, variables: Mapping[str, DynamicVariable], *, for_export: bool = False
) -> None:
    """Writes the rows in use of each variable or slot of a dynamic table, under its key."""
    counts_of = functools.cache(lambda table: [each.in_use for each in table.counts_by_part()])
    in_use, small = {}, {}
    for key, variable in variables.items():
        parts = variable.new_parts(counts_of(variable.table))
        if variable.role == dynamic.STATE:
            small[key] = variable.table.state()
        elif variable.role == dynamic.ENTRIES and for_export:
            pieces = (
                part.read_rows(run) for part in parts if part.rows for run in part.ranges(part.rows)
            )
            small[key] = dynamic.export_index(
                [np.zeros((0, 2), np.int64), *map(np.asarray, pieces)]
            )
        elif filled := [part for part in parts if part.rows]:
            in_use[key] = entry = Entry(variable, filled)
            entry.shape = tf.TensorShape([sum(counts_of(variable.table)), *variable.shape[1:]])
        else:
            small[key] = np.zeros([0, *variable.shape[1:]], DTYPES[variable.spec.dtype])
    write_entries(files, in_use, read_whole=for_export)
    if small:
        save_tensors(
            files.device, files.new_prefix(), [*small], [""] * len(small), [*small.values()]
        )


def table_misfit(live: LiveItem, item: SavedItem, saved: SavedCheckpoint) -> str | None:
    """Returns why saved rows in use do not fit an item, in words that follow their name."""
    assert item.table and item.key
    if not (table := table_with(live)):
        return "as part of a DynamicEmbedding"
    width, dtype = saved.shape_of(item.table.rows)[1], saved.dtype_of(item.table.rows).name
    if (width, dtype) != (table.spec.width, table.spec.dtype):
        now = f"{table.spec.width} {table.spec.dtype}"
        return f"with rows of {width} {dtype} values, but the table has rows of {now}"
    if (row := saved.shape_of(item.key)[1:]) != tuple(live.thing.shape[1:]):
        return f"with rows of the shape {row}, but the variable has shape {live.thing.shape}"
    return None


def overflow(live: LiveItem, item: SavedItem, saved: SavedCheckpoint) -> str | None:
    """Returns why not all saved ids find room, if `live` is the rows of a dynamic table."""
    table, keys = table_with(live), item.table
    if table and keys and item.key == keys.rows:
        if (count := saved.shape_of(keys.rows)[0]) > table.capacity:
            return f"with {count:,} ids, but the table has a capacity of {table.capacity:,}"
    return None


def read_tables(
    pairs: Mapping[LiveItem, SavedItem],
    saved: SavedCheckpoint,
    new_ids: Mapping[DynamicTable, np.ndarray],
) -> None:
    """Reads saved values into the variables and slots of dynamic tables.

    Args:
        new_ids: For a table whose ids come from a vocabulary that has changed, what each saved id
            is now, or -1 if it is gone.
    """
    order = dynamic.WRITING_ORDER
    for live, item in sorted(pairs.items(), key=lambda pair: order.index(role_of(pair[0]) or "")):
        variable: DynamicVariable = storage_of(live.thing)
        table, parts = variable.table, variable_registry().entry_of(variable).parts
        assert item.key
        if variable.role == dynamic.STATE or not item.table:  # TensorFlow's own saver writes all
            with tf.device(CLIENT_DEVICE):
                (whole,) = saved.read([StoredTensor(item.key, "", saved.dtype_of(item.key), 0)])
            table.whole_view.write(variable, whole.numpy().astype(variable.spec.dtype))
            continue
        pieces = _pieces(table, saved, item.key, item.table.entries, new_ids.get(table))
        if variable.role == dynamic.ENTRIES:
            table.clear()
            for position, _, entries in _shares(table, _newest(table, saved, item.key, pieces)):
                parts[position].add(entries)  # type: ignore[attr-defined]
            continue
        for position, ids, values in _shares(table, pieces, variable):
            parts[position].write_at(ids, values)


_Piece = tuple[np.ndarray, np.ndarray, Any]
"""Some saved entries, which of them are fresh, and their values, which are still on a ps."""


def _pieces(
    table: DynamicTable,
    saved: SavedCheckpoint,
    key: str,
    entries_key: str,
    new_ids: np.ndarray | None,
) -> Iterator[_Piece]:
    """Yields each slice of a saved tensor. An id that is gone has a mark of 0."""
    devices = itertools.cycle([table.stores.device(task) for task in table.spec.tasks])
    for stored in filter(lambda each: each.rows, saved.slices_of(key)):
        assert stored.rows
        span = rows_spec(saved.shape_of(entries_key), stored.rows)
        with tf.device(saved.io_device or next(devices)):
            entries, *values = saved.read(
                [StoredTensor(entries_key, span, tf.int64, 0), *[stored] * (key != entries_key)]
            )
        entries, is_fresh = without_fresh_flags(entries.numpy())
        if new_ids is not None:
            known = (entries[:, 0] >= 0) & (entries[:, 0] < len(new_ids))
            entries[:, 0] = np.where(known, new_ids[entries[:, 0] * known], -1)
            entries[:, 1] *= entries[:, 0] >= 0
        yield entries, is_fresh, values[0] if values else None


def _newest(
    table: DynamicTable, saved: SavedCheckpoint, key: str, pieces: Iterator[_Piece]
) -> Iterator[_Piece]:
    """Passes on saved entries. If there are more than the capacity, only those used last."""
    if saved.shape_of(key)[0] <= table.capacity:
        yield from pieces
        return
    entries = np.concatenate([entries for entries, *_ in pieces])
    kept = entries[np.argpartition(entries[:, 1], -table.capacity)[-table.capacity :]]
    for run in in_ranges(kept, 16):
        yield run, np.zeros(len(run), bool), None


def _shares(
    table: DynamicTable, pieces: Iterator[_Piece], variable: DynamicVariable | None = None
) -> Iterator[tuple[int, np.ndarray, Any]]:
    """Yields the position of a part, with its ids of one piece and their values for `variable`."""
    for entries, is_fresh, values in pieces:
        wanted = entries[:, 1] > 0
        if variable is not None and variable.role == dynamic.SLOT:
            wanted &= ~is_fresh
        positions = table.positions_of(entries[:, 0])
        for position in np.unique(positions[wanted]).tolist():
            own = np.flatnonzero(wanted & (positions == position))
            if variable is None:
                yield position, entries[own, 0], entries[own]
                continue
            with tf.device(values.device):
                rows = tf.cast(
                    values if len(own) == len(entries) else tf.gather(values, own), variable.dtype
                )
            yield position, entries[own, 0], rows
