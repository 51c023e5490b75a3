"""The rows that a batch used in several tables on one ps, as a single matrix.

The worker sums the gradients of each repeated id, so a row crosses the network once. The ps gathers
the rows, does the arithmetic for all the tables at once, and scatters the changes. That is faster
than TensorFlow's fused sparse kernels, which do not prefetch rows as its gather does.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

_ID_BITS = 40  # an id and the number of its table share one int64
_ops = tf.raw_ops


class PartUpdate(NamedTuple):
    """The gradient of a whole variable or of one part, and what it changes.

    Attributes:
        slots: That part of each slot, by the name of the optimizer's list of such slots.
    """

    part: tf.Variable
    slots: Mapping[str, tf.Variable]
    gradient: Any


class SummedGradients(NamedTuple):
    """A sparse gradient as the worker sends it, with each id once, in the order of appearance.

    Attributes:
        repeated: The places of the ids that came more than once, as a column.
        repeated_squares: The sum of the squared gradients of each of those. The ps can square the
            gradient of an id that came once.
    """

    ids: Any
    sums: Any
    repeated: Any
    repeated_squares: Any

    @classmethod
    def of(cls, ids: tf.Tensor, values: tf.Tensor) -> SummedGradients:
        ids, places, counts = tf.unique_with_counts(ids)
        size, repeated = tf.size(ids), tf.cast(tf.where(counts > 1), tf.int32)
        sums, squares = (
            tf.math.unsorted_segment_sum(each, places, size) for each in (values, tf.square(values))
        )
        return cls(ids, sums, repeated, tf.gather(squares, tf.reshape(repeated, [-1])))

    def without_squares(self) -> SummedGradients:
        """Returns a copy that is smaller to send, and whose `all_squares` must not be used."""
        nothing = tf.zeros([0, 1], tf.int32), tf.zeros([0, 1], self.sums.dtype)
        return SummedGradients(self.ids, self.sums, *nothing)

    def all_squares(self) -> tf.Tensor:
        """Returns the sum of the squared gradients of each id."""
        return tf.tensor_scatter_nd_update(tf.square(self.sums), *self[2:])


class UsedRows:
    """The `Rows` of parts that have one task, one type and one shape of row.

    Making it adds the worker's ops. Use it within `tf.device` of that task.

    Attributes:
        sums: The sum of the gradients of each row.
    """

    def __init__(self, updates: Sequence[PartUpdate]) -> None:
        self._updates = updates
        self.dtype = updates[0].part.dtype
        keys = [
            tf.cast(update.gradient.indices, tf.int64) + (number << _ID_BITS)
            for number, update in enumerate(updates)
        ]
        values = tf.concat([tf.cast(update.gradient.values, self.dtype) for update in updates], 0)
        self._summed = SummedGradients.of(tf.concat(keys, 0), values)
        self.sums, distinct = self._summed.sums, self._summed.ids  # each table's stay together
        tables = tf.bitwise.right_shift(distinct, _ID_BITS)
        ones = tf.ones_like(tables, tf.int32)
        self._sizes = tf.math.unsorted_segment_sum(ones, tables, len(updates))
        small = all((update.part.shape[0] or 1 << 31) < 1 << 31 for update in updates)
        ids = tf.bitwise.bitwise_and(distinct, (1 << _ID_BITS) - 1)
        self._all_ids = tf.cast(ids, tf.int32 if small else tf.int64)

    @functools.cached_property
    def squares(self) -> tf.Tensor:
        """The sum of the squared gradients of each row."""
        return self._summed.all_squares()

    def read(self, state: str | None) -> tf.Tensor:
        """Returns the rows of the tables, or of their slots of one kind."""
        rows = [
            _ops.ResourceGather(resource=handle, indices=ids, dtype=self.dtype)
            for handle, ids in zip(self._handles(state), self._ids, strict=True)
        ]
        return tf.concat(rows, 0)

    def add(self, state: str | None, change: tf.Tensor) -> None:
        """Adds to those rows atomically."""
        self._write(_ops.ResourceScatterNdAdd, state, change)

    def overwrite(self, state: str | None, value: tf.Tensor) -> None:
        """Replaces those rows."""
        self._write(_ops.ResourceScatterNdUpdate, state, value)

    def _write(self, op: Any, state: str | None, rows: tf.Tensor) -> None:
        """Writes to each variable, just after a gather that brings its rows into the CPU's cache.

        Unlike `scatter_add`, `op` locks the variable. See test_no_sum_of_a_row_is_lost. It waits
        for each row that is not in the cache, while a gather fetches several at once.
        """
        pieces = self._handles(state), self._ids, self._id_columns, self._split(rows)
        for handle, ids, id_column, own in zip(*pieces, strict=True):
            with tf.control_dependencies([own]):
                cached = _ops.ResourceGather(resource=handle, indices=ids, dtype=self.dtype)
            with tf.control_dependencies([cached]):
                op(ref=handle, indices=id_column, updates=own)

    def _handles(self, state: str | None) -> list[tf.Tensor]:
        return [(each.slots[state] if state else each.part).handle for each in self._updates]

    @functools.cached_property
    def _ids(self) -> list[tf.Tensor]:
        return self._split(self._all_ids)

    @functools.cached_property
    def _id_columns(self) -> list[tf.Tensor]:
        return self._split(tf.expand_dims(self._all_ids, 1))

    def _split(self, tensor: tf.Tensor) -> list[tf.Tensor]:
        return tf.split(tensor, self._sizes, num=len(self._updates))
