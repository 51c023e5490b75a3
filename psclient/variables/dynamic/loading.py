"""Fills a dynamic table from saved rows, which may have been in any number of parts.

Saved values come in *pieces*, each of some rows. Whoever reads a piece chooses the device on which
it is sent on to the parts, so no process holds the whole table.
"""

from __future__ import annotations

import secrets
from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from psclient.kinds import Variable
from psclient.variables.dynamic import layout, part_ops
from psclient.variables.dynamic.table import DynamicTable, split_by_part
from psclient.variables.entries import VariablePart
from psclient.variables.registry import variable_registry


def lack_of_room(table: DynamicTable, pieces: Iterable[tf.Tensor]) -> str | None:
    """Says why saved entries do not all fit, in words that follow the table's name.

    Ids do not spread over parts quite evenly. So a table that was nearly full may not fit in as
    many rows on another number of ps tasks.
    """
    count = len(table.parts)
    shares = np.zeros(count, np.int64)
    for entries in pieces:
        with tf.device(entries.device):
            homes = layout.part_numbers(entries[:, 0], count)
            shares += tf.math.bincount(homes, minlength=count, dtype=tf.int64).numpy()
    if all(shares <= [part.settings.capacity for part in table.parts]):
        return None
    return (
        f"with {shares.sum():,} ids, which need a capacity of {shares.max() * count:,} on these ps "
        f"tasks, but the table has {table.capacity:,}"
    )


def load_entries(table: DynamicTable, pieces: Iterable[tf.Tensor], state: np.ndarray) -> None:
    """Makes the saved entries the table's only ones. `load_rows` must then give them their rows.

    A part that is too small keeps the ids that were used last. `lack_of_room` tells beforehand.
    """
    parts = table.parts
    shares: list[list[tf.Tensor]] = [[] for _ in parts]
    for entries in pieces:
        with tf.device(entries.device):
            for share, (_, own) in zip(
                shares, split_by_part(len(parts), entries[:, 0], entries), strict=True
            ):
                share.append(own)
    for part, share in zip(parts, shares, strict=True):
        with tf.device(part.device):
            entries = tf.concat([tf.zeros([0, 2], tf.int64), *share], 0)
            share.clear()
            if (room := part.settings.capacity - int(tf.shape(entries)[0])) < 0:
                newest = tf.math.top_k(entries[:, 1], part.settings.capacity).indices
                entries = tf.gather(entries, newest)
            entries = tf.pad(entries, [[0, max(room, 0)], [0, 0]])
            tf.raw_ops.AssignVariableOp(resource=part.entries.handle, value=entries)
            counters = np.zeros(part.state.shape, np.int64)
            counters[0] = state.sum(0) * (part.settings.number == 0)
            counters[0, [layout.STAMP, layout.STEP]] = secrets.randbits(63), state[0, layout.STEP]
            tf.raw_ops.AssignVariableOp(resource=part.state.handle, value=counters)


def load_rows(
    table: DynamicTable, variable: Variable, pieces: Iterable[tuple[tf.Tensor, tf.Tensor]]
) -> None:
    """Writes pieces of ids and their values into the table's `rows`, or into a slot of those."""
    parts, targets = table.parts, variable_registry().entry_of(variable).parts
    write = part_ops.write_by_id(table.rows.dtype)
    for target in targets:
        _give_a_value(target)
    for ids, values in pieces:
        with tf.device(values.device):
            shares = split_by_part(len(parts), ids, values)
        for part, target, share in zip(parts, targets, shares, strict=True):
            with tf.device(part.device):
                own_ids, rows = map(tf.identity, share)  # a function cannot fetch them itself
                write(target.owner.handle, own_ids, part.handles, part.numbers(), rows)


def _give_a_value(part: VariablePart) -> None:
    """Makes sure that a part has a value, which it lacks on a ps that has restarted."""
    if not part.has_value():
        rows = part.rows[:1] if part.is_large else part.rows
        with tf.device(part.device):
            zeros = tf.zeros([len(rows), *part.shape[1:]], part.dtype)
        if part.is_large:  # its other rows then take no memory until they are used
            part.write_rows(rows, zeros)
        else:
            part.write(zeros)
