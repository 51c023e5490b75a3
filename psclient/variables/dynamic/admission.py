"""The lookup of training, which gives rows to new ids. `part_ops` says how such functions run.

A new id takes the row that has been unused for longest, and a free row counts as the oldest of all.
Finding those takes a scan of the part. So one scan lists a sixteenth of the rows as *spare*, each
with its mark, and a listed row is passed over if its mark has changed since.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import tensorflow as tf

from psclient.tfcompat.tracing.graphs import one_task_function
from psclient.variables.dynamic import layout, part_ops
from psclient.variables.dynamic.part_ops import HANDLE, HANDLES, IDS, SETTINGS, Handles, Settings

SAMPLE_ROWS = 1021
"""How many rows of initial values a table keeps. It is a prime."""

_SPARE_SHARE = 16
_LEAST_LISTED = 1024
_ops = tf.raw_ops


class Supplies(NamedTuple):
    """The spare rows, initial values and error text that a part needs in order to admit ids.

    Attributes:
        spare: The handle of the list of spare rows, which has a place and a mark in each row.
        samples: The handle of `SAMPLE_ROWS` rows from the initializer, as one vector.
        too_many: The error for a step with more ids than the part has rows.
    """

    spare: Any
    samples: Any
    too_many: Any


_SUPPLIES = Supplies(HANDLE, HANDLE, tf.TensorSpec([], tf.string))
_SIGHTINGS = tf.TensorSpec(None, tf.int32)


@functools.cache
def look_up_and_admit(dtype: tf.DType) -> Any:
    """Returns the function that counts a use of some distinct ids, and gives their rows.

    Its `sightings` say how often the batch has each id. An id that is not yet admitted gets zeros.
    """

    def function(
        rows: tf.Tensor,
        ids: tf.Tensor,
        part: Handles,
        settings: tf.Tensor,
        sightings: tf.Tensor,
        supplies: Supplies,
    ) -> tf.Tensor:
        own = Settings(*tf.unstack(settings))
        with part_ops.locked(part):
            step = part_ops.refreshed_step(part, settings) + own.new_steps
            with tf.control_dependencies([step]):
                _add_to_state(part, {layout.STEP: own.new_steps})
                places, marks = part_ops.find(part, ids)
            in_use = marks >= layout.least_mark(step - 1, own.expire_after)
            lows = tf.where(in_use, tf.bitwise.bitwise_and(marks, layout.LOW_BITS), 0)

            def use() -> tf.Tensor:
                part_ops.write_entries(part, places, ids, _marks(step, lows))
                return part_ops.gather(rows, places, dtype)

            def admit() -> tf.Tensor:
                found = _Found(places, marks > 0, lows, step)
                return _admit(dtype)(rows, ids, part, settings, sightings, supplies, found)

            return tf.cond(tf.reduce_all(lows >= layout.ADMITTED), use, admit)

    return one_task_function(function, HANDLE, IDS, HANDLES, SETTINGS, _SIGHTINGS, _SUPPLIES)


class _Found(NamedTuple):
    """The result of a lookup in one part. `lows` are each mark's low bits, or 0 once expired."""

    places: Any
    has_row: Any
    lows: Any
    step: Any


_FOUND = _Found(IDS, tf.TensorSpec([None], tf.bool), IDS, tf.TensorSpec([], tf.int64))


@functools.cache
def _admit(dtype: tf.DType) -> Any:
    """Returns the function that does the work if any of the ids is not admitted."""

    def function(
        rows: tf.Tensor,
        ids: tf.Tensor,
        part: Handles,
        settings: tf.Tensor,
        sightings: tf.Tensor,
        supplies: Supplies,
        found: _Found,
    ) -> tf.Tensor:
        own, (places, has_row, lows, step) = Settings(*tf.unstack(settings)), found
        known, new = tf.where(has_row)[:, 0], tf.where(~has_row)[:, 0]
        # First the known ids count as used, so that none of them makes way.
        kept = [tf.gather(each, known) for each in (places, ids, _marks(step, tf.maximum(lows, 1)))]
        with tf.control_dependencies([part_ops.write_entries(part, *kept)]):
            taken, listed = _oldest_rows(part, supplies.spare, own, tf.size(new, tf.int64))
        old_ids, old_marks = part_ops.entries_at(part, taken)
        enough = (tf.size(taken) == tf.size(new)) & tf.reduce_all(old_marks < _marks(step, 0))
        with tf.control_dependencies([_ops.Assert(condition=enough, data=[supplies.too_many])]):
            places = tf.tensor_scatter_nd_update(places, tf.expand_dims(new, 1), taken)

        seen = lows + tf.cast(sightings, tf.int64)
        admitted = (lows < layout.ADMITTED) & (seen >= own.admit_after)
        lows = tf.where(lows < layout.ADMITTED, seen, lows)
        lows = tf.where(admitted, tf.constant(layout.ADMITTED | layout.FRESH, tf.int64), lows)
        was_in_use = old_marks >= layout.least_mark(step - 1, own.expire_after)
        digest = tf.fingerprint(tf.expand_dims(tf.concat([ids, places], 0), 0))
        changes = {
            layout.STAMP: tf.reshape(tf.bitcast(digest, tf.int64), []),
            layout.ADMISSIONS: tf.math.count_nonzero(admitted),
            layout.EVICTIONS: tf.math.count_nonzero(
                was_in_use & layout.has(old_marks, layout.ADMITTED)
            ),
        }
        # The notes get the new stamp last, so the index is rebuilt if this stops on the way. A
        # lookup that takes no lock finds a new id only when its row has been written.
        with tf.control_dependencies([_add_to_state(part, changes)]):
            gone = tf.gather(old_ids, tf.where(old_marks > 0)[:, 0])
            removed = _ops.LookupTableRemoveV2(table_handle=part.index, keys=gone)
        with tf.control_dependencies([removed]):
            chosen = tf.where(admitted)[:, 0]
            values = _initial_rows(supplies.samples, tf.gather(ids, chosen), dtype)
            written = part_ops.scatter(rows, tf.gather(places, chosen), values)
        with tf.control_dependencies([written]):
            marked = part_ops.write_entries(part, places, ids, _marks(step, lows))
        with tf.control_dependencies([marked]):
            keys = tf.gather(ids, new)
            added = _ops.LookupTableInsertV2(table_handle=part.index, keys=keys, values=taken)
        with tf.control_dependencies([added]):
            notes = tf.stack([part_ops.read(part.notes)[0] + changes[layout.STAMP], listed])
            _ops.AssignVariableOp(resource=part.notes, value=notes)
            return part_ops.admitted_rows(rows, dtype, places, lows >= layout.ADMITTED)

    specs = HANDLE, IDS, HANDLES, SETTINGS, _SIGHTINGS, _SUPPLIES, _FOUND
    return one_task_function(function, *specs)


def _oldest_rows(
    part: Handles, spare: tf.Tensor, own: Settings, count: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the places of up to `count` of the oldest rows, and how far the list is used."""
    length = _ops.VariableShape(input=spare, out_type=tf.int64)[0]

    def take_more(listed: tf.Tensor, taken: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        wanted = count - tf.size(taken, tf.int64)
        stop = tf.minimum(length, listed + 2 * wanted + 64)
        places, marks = tf.unstack(part_ops.gather(spare, tf.range(listed, stop)), 2, axis=1)
        good = tf.where(part_ops.entries_at(part, places)[1] == marks)[:wanted, 0]
        end = tf.where(tf.size(good, tf.int64) == wanted, listed + tf.reduce_max(good) + 1, stop)
        more = tf.reshape(tf.gather(places, good), [-1])
        return tf.reshape(end, []), tf.concat([taken, more], 0)

    def list_anew() -> tuple[tf.Tensor, tf.Tensor]:
        size = tf.reduce_max([count, own.capacity // _SPARE_SHARE, _LEAST_LISTED])
        places, marks = _scan(part, own.capacity, tf.minimum(size, own.capacity))
        # From the start, so that no row is passed over if the caller goes no further.
        _ops.AssignVariableOp(resource=spare, value=tf.stack([places, marks], 1))
        part_ops.scatter(part.notes, tf.constant([1]), tf.zeros([1], tf.int64))
        return places[:count], count

    listed, taken = tf.while_loop(
        lambda listed, taken: (tf.size(taken, tf.int64) < count) & (listed < length),
        take_more,
        (tf.reshape(part_ops.read(part.notes)[1], []), tf.zeros([0], tf.int64)),
        shape_invariants=(tf.TensorShape([]), tf.TensorShape([None])),
    )
    return tf.cond(tf.size(taken, tf.int64) < count, list_anew, lambda: (taken, listed))


def _scan(part: Handles, capacity: tf.Tensor, size: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the places and the marks of the `size` oldest rows, the oldest first.

    It reads a few rows at a time, because TensorFlow's allocator keeps the memory of a large copy.
    """

    def add_block(start: tf.Tensor, places: tf.Tensor, marks: tf.Tensor) -> tuple[tf.Tensor, ...]:
        block = tf.range(start, tf.minimum(start + size, capacity))
        places = tf.concat([places, block], 0)
        marks = tf.concat([marks, tf.reshape(part_ops.entries_at(part, block)[1], [-1])], 0)
        newest = _ops.NthElement(input=marks, n=tf.cast(size - 1, tf.int32))
        kept = tf.concat([tf.where(marks < newest), tf.where(marks == newest)], 0)[:size, 0]
        return start + size, tf.gather(places, kept), tf.gather(marks, kept)

    nothing, vector = tf.zeros([0], tf.int64), tf.TensorShape([None])
    _, places, marks = tf.while_loop(
        # No row is older than a free one, so a list of free rows is complete.
        lambda start, _, marks: (start < capacity) & (tf.reduce_max(marks) != 0),
        add_block,
        (tf.zeros([], tf.int64), nothing, nothing),
        shape_invariants=(tf.TensorShape([]), vector, vector),
        parallel_iterations=1,
    )
    negated, order = tf.math.top_k(-marks, tf.size(marks))
    return tf.gather(places, order), -negated


def _initial_rows(samples: tf.Tensor, ids: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Returns a row for each id. Each column comes from a sample that the id picks for it.

    So any initializer works, a seeded one gives different ids different rows, and an id starts
    with the same row whichever worker meets it first.
    """
    width = _ops.VariableShape(input=samples, out_type=tf.int64)[0] // SAMPLE_ROWS
    hashes, columns = tf.expand_dims(layout.scrambled(ids), 1), tf.range(width)
    first, stride = (tf.bitwise.right_shift(hashes, bits) % SAMPLE_ROWS for bits in (24, 44))
    return part_ops.gather(
        samples, (first + stride * columns) % SAMPLE_ROWS * width + columns, dtype
    )


def _marks(step: tf.Tensor, lows: tf.Tensor | int) -> tf.Tensor:
    return step * (1 << layout.STEP_SHIFT) + lows


def _add_to_state(part: Handles, changes: dict[int, tf.Tensor]) -> Any:
    cells = [[0, column] for column in changes]
    return _ops.ResourceScatterNdAdd(ref=part.state, indices=cells, updates=[*changes.values()])
