"""Looks up the rows of dense, ragged or sparse ids, and pools them along the last axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

_COMBINERS = (None, "sum", "mean", "sqrtn")


def check_combiner(combiner: Any) -> str | None:
    """Returns `combiner`, or raises if there is none of that name."""
    if combiner not in _COMBINERS:
        raise ValueError(f'combiner must be "sum", "mean", "sqrtn" or None, not {combiner!r}.')
    return combiner


def embed(ids: Any, look_up: Callable[[tf.Tensor], tf.Tensor], combiner: str | None) -> Any:
    """Returns the rows of `ids`. `look_up` gives them for a vector.

    Ragged ids give ragged rows, and sparse ids give zeros where they have none. A vector has one id
    for each example, so there is nothing to pool.
    """
    if isinstance(ids, tf.RaggedTensor):
        if isinstance(ids.values, tf.RaggedTensor) or not combiner or ids.values.shape.rank != 1:
            return ids.with_values(embed(ids.values, look_up, combiner))
        return _pooled(look_up(ids.values), ids.value_rowids(), ids.nrows(), combiner)
    if isinstance(ids, tf.SparseTensor):
        return _embed_sparse(ids, look_up(ids.values), combiner)
    ids = tf.convert_to_tensor(ids)
    if ids.shape.rank == 1:
        return look_up(ids)
    rows = look_up(tf.reshape(ids, [-1]))
    rows = _reshaped(rows, tf.shape(ids, tf.int64), ids.shape)
    if not combiner or ids.shape.rank == 0:
        return rows
    return _scaled(tf.reduce_sum(rows, -2), tf.shape(ids)[-1], combiner)


def _embed_sparse(ids: tf.SparseTensor, rows: tf.Tensor, combiner: str | None) -> tf.Tensor:
    axes = slice(-1 if combiner and ids.shape.rank != 1 else None)
    shape = ids.dense_shape[axes]
    strides = tf.math.cumprod(shape, exclusive=True, reverse=True)
    groups = tf.reduce_sum(ids.indices[:, axes] * strides, 1)
    return _reshaped(_pooled(rows, groups, tf.reduce_prod(shape), combiner), shape, ids.shape[axes])


def _pooled(
    rows: tf.Tensor, groups: tf.Tensor, count: tf.Tensor, combiner: str | None
) -> tf.Tensor:
    sizes = tf.math.unsorted_segment_sum(tf.ones_like(groups), groups, count)
    return _scaled(tf.math.unsorted_segment_sum(rows, groups, count), sizes[:, None], combiner)


def _scaled(sums: tf.Tensor, sizes: tf.Tensor, combiner: str | None) -> tf.Tensor:
    if combiner in (None, "sum"):
        return sums
    sizes = tf.cast(tf.maximum(sizes, 1), sums.dtype)
    return sums / (sizes if combiner == "mean" else tf.sqrt(sizes))


def _reshaped(rows: tf.Tensor, shape: tf.Tensor, known: tf.TensorShape) -> tf.Tensor:
    """Gives a matrix of rows the leading `shape`, of which `known` is what tracing can tell."""
    shaped = tf.reshape(rows, tf.concat([shape, [rows.shape[1]]], 0))
    shaped.set_shape(known.concatenate(rows.shape[1:]))
    return shaped
