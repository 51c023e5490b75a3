"""`ServedTable`: a dynamic table as a SavedModel holds it, which needs only standard ops.

It is two variables. `rows` begins with a row of zeros, which is what an unknown id gives. Then come
the rows in use, and perhaps some spare rows of zeros. `ids` has the id of each but the spare ones.
A hash table from an id to its *place* in those is made as the model loads.

A place never passes to another id. A removed id keeps its place, with zeros there. So a lookup
needs no lock to be right while a change is applied, and the hash table never has an id removed,
after which TensorFlow's can hold one twice.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import tensorflow as tf

from psclient.tfcompat.resourceless import ExportedResource, mark_read_only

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
        _fill(self._handles())

    def look_up(self, ids: tf.Tensor) -> tf.Tensor:
        places = _find(self.handle, ids)
        return tf.stop_gradient(self._rows.sparse_read(places))  # unknown ids share a row

    def change(
        self, ids: tf.Tensor, rows: tf.Tensor, removed: tf.Tensor, is_whole: tf.Tensor
    ) -> tf.Tensor:
        """Gives ids, all different, their rows, and returns its size. Only one may run at once.

        Those of `removed` that are not among them lose theirs, and with `is_whole` all others do.
        """
        return _change(self._handles(), ids, rows, removed, is_whole)

    def _handles(self) -> _Handles:
        return _Handles(self.handle, self._ids.handle, self._rows.handle)


class _Handles(NamedTuple):
    table: tf.Tensor
    ids: tf.Tensor
    rows: tf.Tensor


# All tables of one width share these functions. Inlined, they would take TensorFlow a tenth of a
# second for each table to trace, to load, and to run for the first time.
_shared = tf.function(autograph=False, experimental_attributes={"_noinline": True})


@_shared
def _fill(handles: _Handles) -> None:
    """Inserts the first id once more for each spare row, which sizes the hash table for those."""
    ids = tf.raw_ops.ReadVariableOp(resource=handles.ids, dtype=tf.int64)
    places = tf.maximum(tf.range(tf.size(ids) - _room(handles), tf.size(ids)), 0)
    _insert(handles.table, tf.gather(ids, places), places)


@_shared
def _change(
    handles: _Handles, ids: tf.Tensor, rows: tf.Tensor, removed: tf.Tensor, is_whole: tf.Tensor
) -> tf.Tensor:
    known = tf.raw_ops.ReadVariableOp(resource=handles.ids, dtype=tf.int64)
    count, found = tf.size(known), _find(handles.table, ids)
    is_new = tf.equal(found, 0)
    places = tf.where(is_new, count - 1 + tf.cumsum(tf.cast(is_new, tf.int32)), found)
    new = tf.boolean_mask(ids, is_new)
    total = count + tf.size(new)
    doomed = [_find(handles.table, removed), tf.range(count * tf.cast(is_whole, tf.int32))]
    gone = tf.raw_ops.ListDiff(x=tf.concat(doomed, 0), y=places).out
    zeros = tf.zeros([tf.size(gone), rows.shape[1]], rows.dtype)

    def grow() -> tf.Tensor:
        every = tf.range(total + total // _GROWTH_DIVISOR)
        sources = tf.where(every < count, every, 0)
        grown = tf.raw_ops.ResourceGather(resource=handles.rows, indices=sources, dtype=rows.dtype)
        tf.raw_ops.AssignVariableOp(resource=handles.rows, value=grown)
        return total

    with tf.control_dependencies([tf.cond(total > _room(handles), grow, lambda: total)]):
        noted = tf.raw_ops.AssignVariableOp(resource=handles.ids, value=tf.concat([known, new], 0))
    with tf.control_dependencies([noted]):
        inserted = _insert(handles.table, new, tf.range(count, total))
    with tf.control_dependencies([inserted]):
        write_rows(handles.rows, tf.concat([gone, places], 0), tf.concat([zeros, rows], 0))
    return total


def _room(handles: _Handles) -> tf.Tensor:
    return tf.raw_ops.VariableShape(input=handles.rows)[0]


def _find(table: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
    """Returns each id's place. A search has only one thread, so two run side by side."""
    halves = tf.split(_keys_of(ids), tf.stack([tf.size(ids) // 2, -1]), num=2)
    found = [
        tf.raw_ops.LookupTableFindV2(table_handle=table, keys=keys, default_value=0)
        for keys in halves
    ]
    for each in found:
        mark_read_only(each.op, [0])
    (places := tf.concat(found, 0)).set_shape(ids.shape)
    return places


def _insert(table: tf.Tensor, ids: tf.Tensor, places: tf.Tensor) -> Any:
    return tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=_keys_of(ids), values=places)


def write_rows(variable: tf.Tensor, places: tf.Tensor, rows: tf.Tensor) -> Any:
    """Adds an op that replaces rows under the variable's lock, so that no lookup sees half of it.

    A plain scatter shares that lock with the lookups.
    """
    indices = tf.cast(places, tf.int64)[:, None]
    return tf.raw_ops.ResourceScatterNdUpdate(ref=variable, indices=indices, updates=rows)


def _keys_of(ids: tf.Tensor) -> tf.Tensor:
    """Scrambles ids one to one. TensorFlow hashes a number by its low bits, which ids may share."""
    keys = ids * _GOLDEN_RATIO
    high = tf.bitwise.bitwise_and(tf.bitwise.right_shift(keys, 32), 0xFFFFFFFF)
    return tf.bitwise.bitwise_xor(keys, high)
