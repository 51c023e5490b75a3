"""Loading a saved tensor by way of TensorFlow's ops: into an ordinary variable, or rearranged."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from psclient.checkpoints import storage
from psclient.checkpoints.bundle_index import StoredTensor
from psclient.checkpoints.rearranging import Move
from psclient.checkpoints.saved import SavedCheckpoint
from psclient.checkpoints.tables import SavedTable
from psclient.checkpoints.transfers import Job, client_device, shifted
from psclient.store.pieces import Piece, as_numbers
from psclient.store.store import command
from psclient.variables.entries import Entry, VariablePart


class _Run(NamedTuple):
    """Some rows of a saved tensor, in order, and what reads them onto a device."""

    rows: Any
    read: Callable[[str], tf.Tensor]


def reading_jobs(entry: Entry, saved: SavedCheckpoint, key: str) -> Iterator[Job]:
    """Yields the jobs that fill a variable from a saved tensor that has no changes.

    Each device reads each run at most once. Rows beyond the saved ones keep their values, and
    saved rows beyond the variable's are left out.
    """
    io_device, whole = saved.route.io_device, saved.whole_of(key)
    if not any(part.rows for part in entry.parts):
        run = _Run(None, functools.partial(_restore, saved, whole))
        for part in entry.parts if entry.shape.is_compatible_with(whole.shape) else ():
            device = io_device or part.device
            yield device, functools.partial(_fill, run, device, [(part, 0)])
        return
    firsts = entry.first_rows
    for run in _runs(saved, key, firsts):
        if run.rows.start >= entry.shape[0]:
            continue
        takers: dict[str, list[tuple[VariablePart, int]]] = {}
        low = bisect.bisect_right(firsts, run.rows.start) - 1
        for number in range(low, bisect.bisect_left(firsts, run.rows.stop)):
            if (part := entry.parts[number]).rows:
                takers.setdefault(io_device or part.device, []).append((part, firsts[number]))
        for device, parts in takers.items():
            yield device, functools.partial(_fill, run, device, parts)


def moving_job(entry: Entry, saved: SavedCheckpoint, key: str, move: Move | None) -> Job:
    """Returns the job that reads each saved run once, and sends each row to the part that has it.

    With no `move`, each row keeps its number.
    """
    device = saved.route.io_device or entry.parts[0].device
    return device, functools.partial(_move, entry, _runs(saved, key, [0]), device, move)


def _runs(saved: SavedCheckpoint, key: str, firsts: Sequence[int]) -> Iterator[_Run]:
    """Yields the runs of a tensor, of which a later one overrides an earlier.

    Args:
        firsts: Where to cut one whose rows a user's own way of sharding has split.
    """
    table, whole = saved.table_of(key), saved.whole_of(key)
    by_store = key in saved.tables and saved.route.has_store
    if table and (by_store or table.has_changes or not storage.tensorflow_reads(saved.path)):
        with storage.reader() as files:
            for piece in table.pieces():
                read = functools.partial(_read, saved, table, piece, whole)
                yield _Run(piece.read_index(files), read)
        return
    slices = saved.slices_of(key)
    if any(stored.rows is None for stored in slices):
        spans = (
            range(a, min(b, whole.shape[0])) for a, b in itertools.pairwise([*firsts, 1 << 62])
        )
        slices = [whole.with_rows(rows) for rows in spans if rows]
    for stored in filter(lambda each: each.rows, slices):
        yield _Run(stored.rows, functools.partial(_restore, saved, stored))


def _restore(saved: SavedCheckpoint, stored: StoredTensor, device: str) -> tf.Tensor:
    with tf.device(device):
        return saved.bundle_of(stored.key).restore([stored])[0]


def _read(
    saved: SavedCheckpoint, table: SavedTable, piece: Piece, whole: StoredTensor, device: str
) -> tf.Tensor:
    """Returns one column of a piece, which the device's store reads if it can."""
    position, shape = table.keys.index(whole.key), [piece.count, *whole.shape[1:]]
    if holder := saved.route.holder_at(device):
        hops = [hop._replace(history=number) for number, hop in enumerate(piece.hops)]
        text = command("read", piece=piece._replace(hops=hops), position=position)
        histories = [table.histories[hop.history] for hop in piece.hops]
        result = tf.TensorSpec(shape, whole.dtype)
        return holder.stores.ask_by_op(holder.task, text, histories, result)
    with storage.reader() as files, tf.device(client_device()):
        (values,) = piece.read_columns([position], table.histories, files)
        return tf.constant(values.reshape(shape))


def _fill(run: _Run, device: str, parts: Sequence[tuple[VariablePart, int]]) -> None:
    """Reads one run, and gives its rows to these parts, each listed with its first row."""
    with tf.device((value := run.read(device)).device):
        value = tf.cast(value, parts[0][0].dtype)
    for part, first in parts:
        held = run.rows and shifted(run.rows, -first)  # counted from the part's first row
        if not held or (held == part.rows and len(part.ranges(held)) == 1):
            part.write(value)
            continue
        for rows in part.ranges(part.rows[max(held.start, 0) : held.stop]):
            with tf.device(value.device):
                at = shifted(rows, -held.start)
                piece = value if rows == held else value[at.start : at.stop]
            part.write_rows(rows, piece)


def _move(entry: Entry, runs: Iterator[_Run], device: str, move: Move | None) -> None:
    targets: list[Any] = []  # each part, its saved rows in order, and its own in the same order
    for part, first in zip(entry.parts, entry.first_rows, strict=True):
        if not part.has_value():  # as on a ps that has restarted
            with tf.device(part.device):
                part.write(tf.zeros(part.shape, part.dtype))
        if not move:
            targets.append((part, shifted(part.rows, first), part.rows))
            continue
        sources = move.rows[first : first + len(part.rows)]
        order = np.argsort(sources, kind="stable")
        targets.append((part, sources[order], order))
        if move.zeros and len(new := np.flatnonzero(sources < 0)):
            with tf.device(part.device):
                part.write_at(new, tf.zeros([], part.dtype))
    for run in runs:
        with tf.device((value := run.read(device)).device):
            value = tf.cast(value, entry.dtype)
        for part, sources, order in targets:
            picks, places = _pairs(as_numbers(run.rows), sources, order)
            for some in part.ranges(range(len(picks))) if len(picks) else ():
                at = slice(some.start, some.stop)
                with tf.device(value.device):
                    rows = tf.gather(value, picks[at])
                part.write_at(places[at], _with_moved_columns(rows, part, places[at], move))


def _pairs(numbers: np.ndarray, sources: Any, order: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns which of some saved rows a part takes, and where. It may take one several times."""
    if isinstance(sources, range):
        picks = np.flatnonzero((sources.start <= numbers) & (numbers < sources.stop))
        return picks, numbers[picks] - sources.start
    low = sources.searchsorted(numbers)
    counts = sources.searchsorted(numbers, "right") - low
    picks = np.repeat(np.arange(len(numbers)), counts)
    return picks, order[(low - counts.cumsum() + counts)[picks] + np.arange(len(picks))]


def _with_moved_columns(
    rows: tf.Tensor, part: VariablePart, at: np.ndarray, move: Move | None
) -> Any:
    if not move or move.columns is None:
        return rows
    with tf.device(part.device):
        known = tf.gather(rows, np.maximum(move.columns, 0), axis=-1)
        others = tf.zeros([], part.dtype) if move.zeros else part.read_at(at)
        return tf.where(move.columns >= 0, known, others)
