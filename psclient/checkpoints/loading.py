"""Reading saved values into the objects that they have been matched to."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from psclient.checkpoints.dynamic_tables import read_tables, table_misfit, table_with
from psclient.checkpoints.manifest import SavedItem
from psclient.checkpoints.matching import Matching
from psclient.checkpoints.names import LiveItem
from psclient.checkpoints.rearranging import Move
from psclient.checkpoints.saved import SavedCheckpoint
from psclient.checkpoints.transfers import Job, StoredTensor, run_by_device, shifted
from psclient.kinds import Optimizer
from psclient.tfcompat.checkpoints import restore_objects
from psclient.tfcompat.keras.state import build_optimizer, is_keras, storage_of, wraps_optimizers
from psclient.tfcompat.variables import is_plain_variable
from psclient.variables.entries import Entry, VariablePart, rows_spec
from psclient.variables.registry import variable_registry

Pairs = Mapping[LiveItem, SavedItem]
_SLOT_TYPES = {tf.float16, tf.float32}, {tf.bfloat16, tf.float32}


def misfit(
    live: LiveItem, item: SavedItem, saved: SavedCheckpoint, move: Move | None = None
) -> str | None:
    """Returns how a saved value differs from its variable, in words that follow its name."""
    if not live.is_variable:
        return None
    if item.table:
        return table_misfit(live, item, saved)
    if not item.key:
        return "as something other than a variable"
    shape, dtype = tf.TensorShape(live.thing.shape), storage_of(live.thing).dtype
    moved = list(saved.shape_of(item.key))
    if move and moved:
        moved[0] = len(move.rows)
        moved[-1] = moved[-1] if move.columns is None else len(move.columns)
    if not shape.is_compatible_with(moved):
        return f"with shape {saved.shape_of(item.key)}, but the variable has shape {shape}"
    types = {dtype, saved.dtype_of(item.key)}  # the store keeps a half-precision slot as float32
    if len(types) > 1 and not (live.slot_of and types in _SLOT_TYPES):
        return f"as {saved.dtype_of(item.key).name}, but the variable is {dtype.name}"
    return None


def build_optimizers(matching: Matching, enough: Callable[[Iterator[bool]], bool]) -> bool:
    """Builds the optimizers of compiled Keras 3 models, so that their slots can be loaded now.

    Args:
        enough: `all` or `any`: how many of a model's trainable variables must have saved slots.

    Returns:
        Whether it built any.
    """
    slots = [item.slot_of for item in matching.saved.items if item.slot_of]
    keys = {id(live.thing): item.key for live, item in matching.pairs.items()}
    built = False
    for model in [live.thing for live in matching.live if is_keras(live.thing, "Model")]:
        optimizer: Optimizer = getattr(model, "optimizer", None)
        trained = model.trainable_variables
        if is_keras(optimizer, "Optimizer") and not optimizer.built and model.built and trained:
            kinds = "", type(optimizer).__name__
            with_slots = {
                key for key, kind in slots if kind.optimizer in kinds or wraps_optimizers(optimizer)
            }
            if enough(keys.get(id(variable)) in with_slots for variable in trained):
                build_optimizer(optimizer, trained)
                built = True
    return built


def load(
    matching: Matching,
    pairs: Pairs,
    moves: Mapping[LiveItem, Move],
    options: tf.train.CheckpointOptions,
) -> None:
    """Reads saved items into live objects. Each part of a variable is read where it lives."""
    saved, others, new_ids = matching.saved, {}, {}
    jobs: list[Job] = []
    for live, item in pairs.items():
        move = moves.get(live)
        if table := table_with(live):
            if move and item.table:
                new_ids[table] = _inverse(move.rows)
        elif item.key and is_plain_variable(stored := storage_of(live.thing)):
            entry = variable_registry().entry_of(stored)
            if move:
                read = functools.partial(_read_moved, entry, saved, item.key, move)
                jobs.append((saved.io_device or entry.parts[0].device, read))
            else:
                jobs += _reading_jobs(entry, saved, item.key)
        elif item.node is not None:
            others[item.node] = live.thing
    if others:  # first, since a user's own code may refuse its state
        restore_objects(matching.root, saved.path, saved.graph, others, options)
    run_by_device(jobs)
    tables = {live: item for live, item in pairs.items() if table_with(live)}
    read_tables(tables, saved, new_ids)


def _reading_jobs(entry: Entry, saved: SavedCheckpoint, key: str) -> Iterator[Job]:
    """Yields the jobs that fill a variable from the slices of a saved tensor.

    Each device reads each slice at most once. Rows beyond the saved ones keep their values, and
    saved rows beyond the variable's are left out.
    """
    path, io_device = saved.path, saved.io_device
    shape, slices = saved.shape_of(key), saved.slices_of(key)
    if not any(part.rows for part in entry.parts):
        for part in entry.parts if entry.shape.is_compatible_with(shape) else ():
            whole = slices[0]._replace(slice_spec="", rows=None)
            device = io_device or part.device
            yield device, functools.partial(_read, path, whole, device, [(part, 0)])
        return
    firsts = entry.first_rows
    if any(stored.rows is None for stored in slices):  # a user's own way of sharding splits rows
        spans = [range(a, min(b, shape[0])) for a, b in itertools.pairwise([*firsts, shape[0]])]
        slices = [slices[0]._replace(slice_spec=rows_spec(shape, r), rows=r) for r in spans if r]
    for stored in slices:
        if not stored.rows or stored.rows.start >= entry.shape[0]:
            continue
        takers: dict[str, list[tuple[VariablePart, int]]] = {}
        low = bisect.bisect_right(firsts, stored.rows.start) - 1
        for number in range(low, bisect.bisect_left(firsts, stored.rows.stop)):
            if (part := entry.parts[number]).rows:
                takers.setdefault(io_device or part.device, []).append((part, firsts[number]))
        for device, parts in takers.items():
            yield device, functools.partial(_read, path, stored, device, parts)


def _read(
    path: str, stored: StoredTensor, device: str, parts: Sequence[tuple[VariablePart, int]]
) -> None:
    """Reads one slice, and gives its rows to these parts, each listed with its first row."""
    with tf.device(device):
        (value,) = tf.raw_ops.RestoreV2(
            prefix=path,
            tensor_names=[stored.key],
            shape_and_slices=[stored.slice_spec],
            dtypes=[stored.dtype],
        )
        value = tf.cast(value, parts[0][0].dtype)
    for part, first in parts:
        held = stored.rows and shifted(stored.rows, -first)  # counted from the part's first row
        if not held or (held == part.rows and len(part.ranges(held)) == 1):
            part.write(value)
            continue
        for rows in part.ranges(part.rows[max(held.start, 0) : held.stop]):
            with tf.device(device):
                at = shifted(rows, -held.start)
                piece = value if rows == held else value[at.start : at.stop]
            part.write_rows(rows, piece)


def _inverse(saved_ids: np.ndarray) -> np.ndarray:
    """Returns the present id of each saved one, or -1."""
    ids = np.full(max(saved_ids.max(initial=0), 0) + 1, -1)
    ids[saved_ids[saved_ids >= 0]] = np.flatnonzero(saved_ids >= 0)
    return ids


def _read_moved(entry: Entry, saved: SavedCheckpoint, key: str, move: Move) -> None:
    """Reads each saved slice once, and sends each of its rows to the part that has it now."""
    slices, device = saved.slices_of(key), saved.io_device or entry.parts[0].device
    if any(stored.rows is None for stored in slices):  # a user's own way of sharding splits rows
        slices = [slices[0]._replace(slice_spec="", rows=range(saved.shape_of(key)[0]))]
    targets = []  # each part, its saved rows in order, and its own rows in the same order
    for part, first in zip(entry.parts, entry.first_rows, strict=True):
        sources = move.rows[first : first + len(part.rows)]
        order = np.argsort(sources, kind="stable")
        targets.append((part, sources[order], order))
        if not part.has_value():  # as on a ps that has restarted
            with tf.device(part.device):
                part.write(tf.zeros(part.shape, part.dtype))
        if move.zeros and len(new := np.flatnonzero(sources < 0)):
            with tf.device(part.device):
                part.write_at(new, tf.zeros([], part.dtype))
    for stored in slices:
        if not stored.rows:
            continue
        with tf.device(device):
            value = tf.cast(saved.read([stored])[0], entry.dtype)
        for part, sources, order in targets:
            low, high = np.searchsorted(sources, [stored.rows.start, stored.rows.stop])
            for run in part.ranges(range(low, high)) if high > low else ():
                at = slice(run.start, run.stop)
                with tf.device(device):
                    rows = tf.gather(value, sources[at] - stored.rows.start)
                part.write_at(order[at], _with_moved_columns(rows, part, order[at], move))


def _with_moved_columns(rows: tf.Tensor, part: VariablePart, at: np.ndarray, move: Move) -> Any:
    if move.columns is None:
        return rows
    with tf.device(part.device):
        known = tf.gather(rows, np.maximum(move.columns, 0), axis=-1)
        others = tf.zeros([], part.dtype) if move.zeros else part.read_at(at)
        return tf.where(move.columns >= 0, known, others)
