"""The ops by which a step gives its worker some columns to hold."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from psclient.data.writers import held_rows

PART_SPEC = tf.TensorSpec([2], tf.string)
"""That of the argument which tells a step the part that its rows belong to."""


def add_rows(part: tf.Tensor, columns: Mapping[str, Any], rows: tf.Tensor) -> tf.Tensor:
    """Adds ops that put a batch of so many rows in a part. They return the bytes that it takes.

    A column's type follows from what the trace knows, so it is the same in every file.
    """
    layout, flat = list[Any](), []
    for name, given in columns.items():
        column = _storable(name, given, rows)
        values, *splits = tf.nest.flatten(column, expand_composites=True)
        sizes = column.shape.as_list()[1:]
        layout.append([name, [] if sizes == [1] else sizes, len(splits)])
        flat += [values, *splits]
    inputs = [part, tf.constant(json.dumps(layout)), rows, *flat]
    (size,) = tf.raw_ops.PyFunc(input=inputs, token=held_rows.ADD, Tout=[tf.int64])
    size.set_shape([])
    return size


def _storable(name: str, column: Any, rows: tf.Tensor) -> tf.Tensor | tf.RaggedTensor:
    """Returns a column with a known rank, and with a type that every reader of Parquet has."""
    if isinstance(column, tf.SparseTensor):
        column = tf.ensure_shape(tf.sparse.to_dense(tf.sparse.reorder(column)), column.shape)
    elif not isinstance(column, tf.RaggedTensor):
        column = tf.convert_to_tensor(column)
    if column.shape.rank is None:  # as after `tf.squeeze`
        text = f"{name!r} has no known rank. Give it one with tf.ensure_shape."
        with tf.control_dependencies([tf.debugging.assert_equal(tf.size(column), rows, text)]):
            column = tf.reshape(column, [-1])
    if not column.shape.rank:
        raise ValueError(f"{name!r} is one value for a whole batch, and a column needs rows.")
    if column.dtype.is_complex:
        raise ValueError(f"{name!r} has complex numbers, which Parquet cannot hold.")
    return tf.cast(column, tf.float32) if column.dtype in (tf.float16, tf.bfloat16) else column
