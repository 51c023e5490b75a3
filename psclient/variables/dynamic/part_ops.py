"""The functions that run on the task of one part of a dynamic table.

Each is one op of its caller's graph, and has all its inputs before it takes the part's lock. So no
lock is held across a round trip, and a frozen worker blocks nobody. Cancellation stops a function
only at the start of a call or in a loop, so each makes its changes after the last of those.

The functions take handles and not variables, so that all tables share one trace of each.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from psclient.tfcompat.tracing.graphs import one_task_function
from psclient.variables.dynamic import layout

HANDLE = tf.TensorSpec(None, tf.resource)  # a scatter would take a shape for its variable's
IDS = tf.TensorSpec([None], tf.int64)
NO_SPARE_ROWS = 1 << 62  # as the place in their list

_ops = tf.raw_ops


class Handles(NamedTuple):
    """The handles of one part. `layout` and `working.Index` describe them."""

    entries: Any
    state: Any
    index: Any
    notes: Any
    lock: Any


class Settings(NamedTuple):
    """The size, place and admission settings of one part, sent to its ps as one vector.

    Attributes:
        capacity: Its number of rows.
        number: Which of the table's parts it is.
        count: How many parts the table has.
        new_steps: 1 if this lookup begins a step, and otherwise 0.
    """

    capacity: Any
    number: Any
    count: Any
    admit_after: Any
    expire_after: Any
    new_steps: Any = 0


HANDLES = Handles(*[HANDLE] * len(Handles._fields))
SETTINGS = tf.TensorSpec([len(Settings._fields)], tf.int64)


@functools.cache
def look_up(dtype: tf.DType) -> Any:
    """Returns the function that gives the rows of some ids, or zeros. It changes no row."""

    def function(rows: tf.Tensor, ids: tf.Tensor, part: Handles, settings: tf.Tensor) -> tf.Tensor:
        def refresh() -> tf.Tensor:
            with locked(part):
                return refreshed_step(part, settings)

        step, is_stale = _step_and_staleness(part)
        step = tf.cond(is_stale, refresh, lambda: step)
        with tf.control_dependencies([step]):
            places, marks = find(part, ids)
        in_use = marks >= layout.least_mark(step, Settings(*tf.unstack(settings)).expire_after)
        return admitted_rows(rows, dtype, places, in_use & layout.has(marks, layout.ADMITTED))

    return one_task_function(function, HANDLE, IDS, HANDLES, SETTINGS)


@functools.cache
def write_by_id(dtype: tf.DType) -> Any:
    """Returns the function that sets the rows of ids in `rows` or in a slot, if they have any."""

    def function(
        target: tf.Tensor, ids: tf.Tensor, part: Handles, settings: tf.Tensor, values: tf.Tensor
    ) -> None:
        with locked(part), tf.control_dependencies([refreshed_step(part, settings)]):
            places, marks = find(part, ids)
            kept = tf.where(marks > 0)[:, 0]
            scatter(target, tf.gather(places, kept), tf.gather(values, kept))

    matrix = tf.TensorSpec([None, None], dtype)
    return one_task_function(function, HANDLE, IDS, HANDLES, SETTINGS, matrix)


@functools.cache
def counts(expire_after: int) -> Any:
    """Returns the function that counts a part's rows in use, its admissions and its evictions."""

    def function(entries: tf.Tensor, state_handle: tf.Tensor) -> tf.Tensor:
        state, marks = read(state_handle), read(entries)[:, 1]
        in_use = marks >= layout.least_mark(state[0, layout.STEP], expire_after)
        size = tf.math.count_nonzero(in_use & layout.has(marks, layout.ADMITTED))
        return tf.concat([[size], tf.reduce_sum(state, 0)[layout.ADMISSIONS :]], 0)

    return one_task_function(function, HANDLE, HANDLE)


@contextlib.contextmanager
def locked(part: Handles) -> Iterator[None]:
    """Has the ops of the block run under the part's lock. TensorFlow frees it if one fails."""
    graph, lock = tf.compat.v1.get_default_graph(), _ops.MutexLock(mutex=part.lock)
    first = len(graph.get_operations())
    with tf.control_dependencies([lock]):
        yield
    # A handle that the block has captured is an input of the graph, and not one of its steps.
    added = [op for op in graph.get_operations()[first:] if op.type != "Placeholder"]
    with tf.control_dependencies(added):
        _ops.ConsumeMutexLock(mutex_lock=lock)


def refreshed_step(part: Handles, settings: tf.Tensor) -> tf.Tensor:
    """Returns the part's step, once its index is right. It needs the lock.

    The index is wrong if anything else has written the variables, as `set_weights` does.
    """
    step, is_stale = _step_and_staleness(part)
    return tf.cond(is_stale, lambda: _rebuild()(part, settings), lambda: step)


def find(part: Handles, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the place of each id's row, and its mark. An id that has no row gets a mark of 0."""
    zero = tf.zeros([], tf.int64)
    places = _ops.LookupTableFindV2(table_handle=part.index, keys=ids, default_value=zero)
    places.set_shape([None])
    owners, marks = entries_at(part, places)
    return places, tf.where(owners == ids, marks, zero)


def entries_at(part: Handles, places: tf.Tensor) -> list[tf.Tensor]:
    """Returns the ids and the marks of some rows."""
    return tf.unstack(gather(part.entries, places), 2, axis=1)


def write_entries(part: Handles, places: tf.Tensor, ids: tf.Tensor, marks: tf.Tensor) -> Any:
    return scatter(part.entries, places, tf.stack([ids, marks], 1))


def admitted_rows(rows: tf.Tensor, dtype: tf.DType, places: tf.Tensor, flags: tf.Tensor) -> Any:
    """Returns the rows at `places`, with zeros where `flags` is false."""
    return tf.where(tf.expand_dims(flags, 1), gather(rows, places, dtype), tf.zeros([], dtype))


def read(handle: tf.Tensor) -> tf.Tensor:
    return _ops.ReadVariableOp(resource=handle, dtype=tf.int64)


def gather(handle: tf.Tensor, places: tf.Tensor, dtype: tf.DType = tf.int64) -> tf.Tensor:
    return _ops.ResourceGather(resource=handle, indices=places, dtype=dtype)


def scatter(handle: tf.Tensor, places: tf.Tensor, rows: tf.Tensor) -> Any:
    """Replaces rows. A lookup that takes no lock may see a row that is partly updated.

    `ResourceScatterNdUpdate` would prevent that, but takes eight times as long.
    """
    return _ops.ResourceScatterUpdate(resource=handle, indices=places, updates=rows)


def _step_and_staleness(part: Handles) -> tuple[tf.Tensor, tf.Tensor]:
    state = read(part.state)
    is_stale = tf.reduce_sum(state[:, layout.STAMP]) != read(part.notes)[0]
    return tf.reshape(state[0, layout.STEP], []), is_stale


@functools.cache
def _rebuild() -> Any:
    """Returns the function that makes the index anew from the entries, and gives the step."""

    def function(part: Handles, settings: tf.Tensor) -> tf.Tensor:
        state, (ids, marks) = read(part.state), tf.unstack(read(part.entries), 2, axis=1)
        places, own = tf.where(marks > 0)[:, 0], Settings(*tf.unstack(settings))
        ids = tf.gather(ids, places)
        belong = layout.part_numbers(ids, own.count) == tf.cast(own.number, tf.int32)
        message = (
            "A DynamicEmbedding was given the weights of one on another number of ps tasks. Use a "
            "checkpoint, warm_start or load_weights, which move each row to its new task."
        )
        with tf.control_dependencies(
            [_ops.Assert(condition=tf.reduce_all(belong), data=[message])]
        ):
            filled = _ops.LookupTableImportV2(table_handle=part.index, keys=ids, values=places)
        with tf.control_dependencies([filled]):
            notes = tf.stack([tf.reduce_sum(state[:, layout.STAMP]), NO_SPARE_ROWS])
            _ops.AssignVariableOp(resource=part.notes, value=notes)
        return tf.reshape(state[0, layout.STEP], [])

    return one_task_function(function, HANDLES, SETTINGS)
