"""Looks up the rows of dense, ragged or sparse ids, and pools them along the last axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

_COMBINERS = (None, "sum", "mean", "sqrtn")


def check_combiner(combiner: Any) -> str | None:
    """Returns `combiner`, or raises if there is none of that name."""
    if combiner not in _COMBINERS:
        raise ValueError(f'combiner must be "sum", "mean", "sqrtn" or None, not {combiner!r}.')
    return combiner


class Pooling(NamedTuple):
    """How the rows of some ids are found and joined.

    Attributes:
        look_up: Returns the rows of a vector of ids.
        skips_padding: Whether 0 and the empty string give zeros, and count for nothing in a mean.
    """

    look_up: Callable[[tf.Tensor], tf.Tensor]
    combiner: str | None
    skips_padding: bool

    def embed(self, ids: Any, weights: Any) -> Any:
        """Returns the rows of `ids`, each times its weight. `weights` is like `ids`, or is `None`.

        Ragged ids give ragged rows, and sparse ids give zeros where they have none. A vector has
        one id for each example, so there is nothing to pool.
        """
        kinds = tf.RaggedTensor, tf.SparseTensor
        if weights is not None and any(isinstance(ids, k) != isinstance(weights, k) for k in kinds):
            raise ValueError("The weights must be dense, ragged or sparse, just as the ids are.")
        if isinstance(ids, kinds):
            inner = None if weights is None else weights.values
            if isinstance(ids, tf.SparseTensor):
                return self._embed_sparse(ids, inner)
            if (
                self.combiner
                and not isinstance(ids.values, tf.RaggedTensor)
                and ids.values.shape.rank == 1
            ):
                return self._pooled(ids.values, inner, ids.value_rowids(), ids.nrows())
            return ids.with_values(self.embed(ids.values, inner))
        ids = tf.convert_to_tensor(ids)
        flat, weights = _flat(ids), None if weights is None else _flat(_shaped_as(ids, weights))
        rows, weights = self._weighted(flat, weights)
        if ids.shape.rank == 1:
            return rows
        rows = _reshaped(rows, tf.shape(ids, tf.int64), ids.shape)
        if not self.combiner or ids.shape.rank == 0:
            return rows

        def add_up(each: tf.Tensor) -> tf.Tensor:
            return tf.reduce_sum(tf.reshape(each, tf.shape(ids)), -1, keepdims=True)

        return self._scaled(tf.reduce_sum(rows, -2), flat, weights, add_up)

    def _weighted(self, ids: tf.Tensor, weights: Any) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Returns the weighted rows of a vector of ids, and the weights, unless each is 1."""
        if self.skips_padding:
            is_real = is_not_padding(ids)
            places = tf.where(is_real)
            found = self.look_up(tf.gather_nd(ids, places))
            rows = tf.scatter_nd(places, found, tf.stack([tf.size(ids, tf.int64), found.shape[1]]))
            rows.set_shape([ids.shape[0], found.shape[1]])
        else:
            rows = self.look_up(ids)
        if weights is not None:
            weights = tf.cast(_shaped_as(ids, weights), rows.dtype)
            rows *= weights[:, None]
        if self.skips_padding:
            weights = tf.cast(is_real, rows.dtype) * (1 if weights is None else weights)
        return rows, weights

    def _embed_sparse(self, ids: tf.SparseTensor, weights: Any) -> tf.Tensor:
        axes = slice(-1 if self.combiner and ids.shape.rank != 1 else None)
        shape, pooling = ids.dense_shape[axes], self if axes.stop else self._replace(combiner=None)
        groups = tf.reduce_sum(
            ids.indices[:, axes] * tf.math.cumprod(shape, exclusive=True, reverse=True), 1
        )
        pooled = pooling._pooled(ids.values, weights, groups, tf.reduce_prod(shape))
        return _reshaped(pooled, shape, ids.shape[axes])

    def _pooled(
        self, ids: tf.Tensor, weights: Any, groups: tf.Tensor, count: tf.Tensor
    ) -> tf.Tensor:
        def add_up(each: tf.Tensor) -> tf.Tensor:
            return tf.math.unsorted_segment_sum(each, groups, count)

        rows, weights = self._weighted(ids, weights)
        return self._scaled(add_up(rows), ids, weights, lambda each: add_up(each)[:, None])

    def _scaled(
        self, sums: tf.Tensor, ids: tf.Tensor, weights: Any, add_up: Callable[..., Any]
    ) -> tf.Tensor:
        """Divides sums as the combiner says. `add_up` sums a number for each id as they were."""
        if self.combiner in (None, "sum"):
            return sums
        weights = tf.cast(
            tf.ones(tf.shape(ids)) if weights is None else weights,
            tf.float32 if sums.dtype.size < 4 else sums.dtype,
        )
        sizes = add_up(weights if self.combiner == "mean" else tf.square(weights))
        sizes = tf.where(sizes == 0, tf.ones([], sizes.dtype), sizes)
        return sums / tf.cast(sizes if self.combiner == "mean" else tf.sqrt(sizes), sums.dtype)


def is_not_padding(ids: tf.Tensor) -> tf.Tensor:
    return tf.not_equal(ids, tf.zeros([], ids.dtype))


def _flat(tensor: tf.Tensor) -> tf.Tensor:
    return tensor if tensor.shape.rank == 1 else tf.reshape(tensor, [-1])


def _shaped_as(ids: tf.Tensor, weights: Any) -> tf.Tensor:
    weights = tf.convert_to_tensor(weights)
    if not ids.shape.is_compatible_with(weights.shape):
        raise ValueError(f"The weights have the shape {weights.shape}, and the ids {ids.shape}.")
    return weights


def _reshaped(rows: tf.Tensor, shape: tf.Tensor, known: tf.TensorShape) -> tf.Tensor:
    """Gives a matrix of rows the leading `shape`, of which `known` is what tracing can tell."""
    shaped = tf.reshape(rows, tf.concat([shape, [rows.shape[1]]], 0))
    shaped.set_shape(known.concatenate(rows.shape[1:]))
    return shaped
