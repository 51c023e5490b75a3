"""Saving and restoring only the rows in use of a dynamic table, a few tens of MB at a time.

Each of the table's variables and slots is saved under its usual key, with a row for each id that is
in use, all in one order. Its state is saved as a single row.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from psclient.checkpoints.manifest import SavedItem, TableKeys
from psclient.checkpoints.names import LiveItem
from psclient.checkpoints.saved import SavedCheckpoint
from psclient.checkpoints.transfers import (
    CLIENT_DEVICE,
    CheckpointFiles,
    Job,
    rows_spec,
    run_by_device,
    save_tensors,
)
from psclient.kinds import Variable
from psclient.tfcompat.keras.state import storage_of
from psclient.variables.dynamic import layout, loading, part_ops
from psclient.variables.dynamic.table import DynamicPart, DynamicTable, table_of
from psclient.variables.entries import VariablePart
from psclient.variables.registry import variable_registry


def table_with(live: LiveItem) -> DynamicTable | None:
    """Returns the dynamic table that an item is a variable or a slot of, if any."""
    if not live.is_variable:
        return None
    owner = live.slot_of[0] if live.slot_of else live
    return table_of(storage_of(owner.thing)) if owner.thing.shape == live.thing.shape else None


def keys_of_tables(keys: Mapping[LiveItem, str | None]) -> dict[LiveItem, TableKeys]:
    """Returns the items to save by rows in use: those of each table that is in `keys` whole."""
    key_of = {id(storage_of(live.thing)): key for live, key in keys.items() if live.is_variable}
    found = {}
    for live in keys:
        if table := table_with(live):
            own = [key_of.get(id(each)) for each in (table.rows, table.entries, table.state)]
            if all(own):
                found[live] = TableKeys(*own)  # type: ignore[arg-type]
    return found


def write_tables(files: CheckpointFiles, keys: Mapping[LiveItem, str]) -> None:
    """Writes the rows in use of each variable or slot of a dynamic table, under its key."""
    by_table: defaultdict[Any, dict[str, Variable]] = defaultdict(dict)
    for live, key in keys.items():
        by_table[table_with(live)][key] = storage_of(live.thing)
    run_by_device(job for pair in by_table.items() for job in _writing_jobs(files, *pair))


def _writing_jobs(
    files: CheckpointFiles, table: DynamicTable, variables: dict[str, Variable]
) -> Iterator[Job]:
    state = np.asarray(table.state)
    merged = state.sum(0, keepdims=True)
    merged[0, layout.STEP] = step = state[:, layout.STEP].max()
    small = {key: merged for key, each in variables.items() if each is table.state}
    parts_by_key = {
        k: variable_registry().entry_of(v).parts for k, v in variables.items() if k not in small
    }
    least = int(layout.least_mark(tf.constant(step), table.expire_after))
    wholes = variable_registry().entry_of(table.rows).parts
    runs = [
        (part, rows, size)
        for part, whole in zip(table.parts, wholes, strict=True)
        for rows in whole.ranges(whole.rows)
        if (size := _count_in_use(part, rows, least))
    ]
    total = sum(size for *_, size in runs)
    if not runs:
        for key, (first, *_) in parts_by_key.items():
            small[key] = np.zeros([0, first.shape[1]], first.dtype.as_numpy_dtype)

    def write_run(part: DynamicPart, rows: range, span: range, prefix: str) -> None:
        pieces: list[VariablePart] = [each[part.settings.number] for each in parts_by_key.values()]
        with tf.device(part.device):
            places = _places_in_use(part, rows, least)
            values = [part_ops.gather(each.owner.handle, places, each.dtype) for each in pieces]
        specs = [rows_spec([total, each.shape[1]], span) for each in pieces]
        files.check([*parts_by_key], values)
        save_tensors(files.io_device or part.device, prefix, [*parts_by_key], specs, values)

    device, specs = files.device, [""] * len(small)
    write_small = functools.partial(save_tensors, device, files.new_prefix(), [*small], specs)
    yield device, functools.partial(write_small, [*small.values()])
    starts = itertools.accumulate((size for *_, size in runs), initial=0)
    for (part, rows, size), start in zip(runs, starts, strict=False):
        job = functools.partial(
            write_run, part, rows, range(start, start + size), files.new_prefix()
        )
        yield files.io_device or part.device, job


def _count_in_use(part: DynamicPart, rows: range, least_mark: int) -> int:
    with tf.device(part.device):
        return int(tf.raw_ops.Size(input=_places_in_use(part, rows, least_mark)))


def _places_in_use(part: DynamicPart, rows: range, least_mark: int) -> tf.Tensor:
    places = tf.range(rows.start, rows.stop, dtype=tf.int64)
    marks = part_ops.entries_at(part.handles, places)[1]
    return tf.reshape(tf.where(marks >= least_mark), [-1]) + rows.start


def table_misfit(live: LiveItem, keys: TableKeys, saved: SavedCheckpoint) -> str | None:
    """Returns why saved rows in use do not fit an item, in words that follow their name."""
    if not (table := table_with(live)):
        return "as part of a DynamicEmbedding"
    width, dtype = saved.shape_of(keys.rows)[1], saved.dtype_of(keys.rows)
    if (width, dtype) != (table.rows.shape[1], table.rows.dtype):
        now = f"{table.rows.shape[1]} {table.rows.dtype.name}"
        return f"with rows of {width} {dtype.name} values, but the table has rows of {now}"
    return None


def overflow(live: LiveItem, item: SavedItem, saved: SavedCheckpoint) -> str | None:
    """Returns why not all saved ids find room, if `live` is the rows of a dynamic table."""
    table, keys = table_with(live), item.table
    if not table or not keys or item.key != keys.rows:
        return None
    if (count := saved.shape_of(keys.rows)[0]) > table.capacity:
        return f"with {count:,} ids, but the table has a capacity of {table.capacity:,}"
    if count <= min(part.settings.capacity for part in table.parts):
        return None
    pieces = _pieces(table, saved, None, keys.entries)
    return loading.lack_of_room(table, (entries for (entries,) in pieces))


def read_tables(
    pairs: Mapping[LiveItem, SavedItem],
    saved: SavedCheckpoint,
    new_ids: Mapping[DynamicTable, np.ndarray],
) -> None:
    """Reads saved rows in use into the variables and slots of dynamic tables.

    Args:
        new_ids: For a table whose ids come from a vocabulary that has changed, what each saved id
            is now, or -1 if it is gone.
    """

    def pieces(table: DynamicTable, *keys: str) -> Iterator[list[tf.Tensor]]:
        return _pieces(table, saved, new_ids.get(table), *keys)

    def with_ids(table: DynamicTable, entries_key: str, key: str) -> Iterator[Any]:
        for entries, values in pieces(table, entries_key, key):
            with tf.device(entries.device):
                ids = entries[:, 0]
            yield ids, values

    todo = [(table_with(live), storage_of(live.thing), item) for live, item in pairs.items()]
    for table, variable, item in todo:
        if table and item.table and variable is table.entries:
            with tf.device(CLIENT_DEVICE):
                state = saved.read(saved.slices_of(item.table.state))[0].numpy()
            loading.load_entries(
                table, (each for (each,) in pieces(table, item.table.entries)), state
            )
    for table, variable, item in todo:
        if table and item.table and item.key and item.key not in item.table[1:]:
            loading.load_rows(table, variable, with_ids(table, item.table.entries, item.key))


def _pieces(
    table: DynamicTable, saved: SavedCheckpoint, new_ids: np.ndarray | None, *keys: str
) -> Iterator[list[tf.Tensor]]:
    """Yields the same rows of each saved tensor in `keys`, of which the entries come first."""
    stored = zip(*map(saved.slices_of, keys), strict=True)
    for part, slices in zip(itertools.cycle(table.parts), stored):
        if slices[0].rows:
            with tf.device(saved.io_device or part.device):
                values = saved.read(list(slices))
                if new_ids is not None:
                    entries = values[0].numpy()
                    known = (entries[:, 0] >= 0) & (entries[:, 0] < len(new_ids))
                    entries[:, 0] = np.where(known, new_ids[entries[:, 0] * known], -1)
                    kept = np.flatnonzero(entries[:, 0] >= 0)
                    values = [tf.gather(each, kept) for each in (entries, *values[1:])]
            yield values
