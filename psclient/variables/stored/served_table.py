"""`ServedTable`: a dynamic table as a SavedModel holds it, which needs only standard ops.

It is two variables. `rows` begins with a row of zeros, which is what an unknown id gives. Then come
the rows in use, and perhaps some spare rows of zeros. `ids` has the id of each but the spare ones.
A hash table from an id to its *place* in those is made as the model loads.

A place never passes to another id. A removed id keeps its place, with zeros there. So a lookup
needs no lock to be right while a change is applied, and the hash table never has an id removed,
after which TensorFlow's can hold one twice.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from psclient.tfcompat.resourceless import ExportedResource

# The hash table reserves two keys. An id is as unlikely to have one as two strings to collide.
_EMPTY_KEY, _DELETED_KEY = 0x6A09E667F3BCC908, 0x3C6EF372FE94F82B
_GOLDEN_RATIO = -0x61C8864680B583EB
_MOST_LOAD = 0.6
_GROWTH_DIVISOR = 4


class ServedTable(ExportedResource):
    """The hash table of one dynamic table. Its methods add ops to a function that is exported."""

    def __init__(self, rows: Any, ids: Any) -> None:
        super().__init__()
        self._rows, self._ids = rows, ids

    def create(self) -> tf.Tensor:
        return tf.raw_ops.MutableDenseHashTableV2(
            empty_key=tf.constant(_EMPTY_KEY, tf.int64),
            deleted_key=tf.constant(_DELETED_KEY, tf.int64),
            value_dtype=tf.int32,
            shared_name=self.shared_name,
            initial_num_buckets=4,
            max_load_factor=_MOST_LOAD,
        )

    def fill(self) -> None:
        """Inserts the first id once more for each spare row, which sizes the table for those."""
        ids = self._ids.value()
        places = tf.maximum(tf.range(tf.size(ids) - self._room(), tf.size(ids)), 0)
        self._insert(tf.gather(ids, places), places)

    def look_up(self, ids: tf.Tensor) -> tf.Tensor:
        return self._rows.sparse_read(self._find(ids))

    def change(
        self, ids: tf.Tensor, rows: tf.Tensor, removed: tf.Tensor, is_whole: tf.Tensor
    ) -> list[Any]:
        """Gives ids, all different, their rows, and returns the last ops. Only one may run at once.

        Those of `removed` that are not among them lose theirs, and with `is_whole` all others do.
        """
        known, found = self._ids.value(), self._find(ids)
        count, is_new = tf.size(known), tf.equal(found, 0)
        places = tf.where(is_new, count - 1 + tf.cumsum(tf.cast(is_new, tf.int32)), found)
        new = tf.boolean_mask(ids, is_new)
        total = count + tf.size(new)
        doomed = tf.concat([self._find(removed), tf.range(count * tf.cast(is_whole, tf.int32))], 0)
        gone = tf.raw_ops.ListDiff(x=doomed, y=places).out
        zeros = tf.zeros([tf.size(gone), self._rows.shape[1]], self._rows.dtype)

        def grow() -> tf.Tensor:
            every = tf.range(total + total // _GROWTH_DIVISOR)
            grown = self._rows.sparse_read(tf.where(every < count, every, 0))
            tf.raw_ops.AssignVariableOp(resource=self._rows.handle, value=grown)
            return total

        with tf.control_dependencies([tf.cond(total > self._room(), grow, lambda: total)]):
            listed = tf.concat([known, new], 0)
            noted = tf.raw_ops.AssignVariableOp(resource=self._ids.handle, value=listed)
        with tf.control_dependencies([noted]):
            inserted = self._insert(new, tf.range(count, total))
        with tf.control_dependencies([inserted]):
            changed = tf.concat([gone, places], 0)
            return [write_rows(self._rows, changed, tf.concat([zeros, rows], 0))]

    def _room(self) -> tf.Tensor:
        return tf.raw_ops.VariableShape(input=self._rows.handle)[0]

    def _find(self, ids: tf.Tensor) -> tf.Tensor:
        places = tf.raw_ops.LookupTableFindV2(
            table_handle=self.handle, keys=_keys_of(ids), default_value=0
        )
        places.set_shape(ids.shape)
        return places

    def _insert(self, ids: tf.Tensor, places: tf.Tensor) -> Any:
        return tf.raw_ops.LookupTableInsertV2(
            table_handle=self.handle, keys=_keys_of(ids), values=places
        )


def write_rows(variable: Any, places: tf.Tensor, rows: tf.Tensor) -> Any:
    """Adds an op that replaces rows under the variable's lock, so that no lookup sees half of it.

    A plain scatter shares that lock with the lookups.
    """
    indices = tf.cast(places, tf.int64)[:, None]
    return tf.raw_ops.ResourceScatterNdUpdate(ref=variable.handle, indices=indices, updates=rows)


def _keys_of(ids: tf.Tensor) -> tf.Tensor:
    """Scrambles ids one to one. TensorFlow hashes a number by its low bits, which ids may share."""
    keys = ids * _GOLDEN_RATIO
    high = tf.bitwise.bitwise_and(tf.bitwise.right_shift(keys, 32), 0xFFFFFFFF)
    return tf.bitwise.bitwise_xor(keys, high)
