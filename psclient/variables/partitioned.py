"""Partitioned variables that can stand wherever an ordinary one does.

TensorFlow's have no gradient and no colocated slots, and not every lookup takes one.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from psclient.tfcompat.partitioning import PartitionedHooks


class PartitionedVariable(PartitionedHooks):
    """A variable whose rows are split over the parts in `variables`, in order."""

    @property
    def table_name(self) -> str:
        """The name by which messages refer to it."""
        return whole_name(self.variables[0].name)

    @property
    def constraint(self) -> Any:
        """The function that an optimizer applies after each update, or `None`."""
        return self.variables[0].constraint

    @property
    def sizes(self) -> list[int]:
        """How many rows each part has."""
        return [part.shape[0] for part in self.variables]

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        """Joins the parts. The rewrite turns a lookup in the result into one in each part.

        TensorFlow's own conversion refuses to do so within `tf.nn.embedding_lookup`.
        """
        if dtype is not None and not dtype.is_compatible_with(self.dtype):
            raise ValueError(f"{self.table_name} is {self.dtype.name}, and not {dtype.name}.")
        return tf.concat(self.variables, 0)

    def sparse_read(self, indices: Any, name: str | None = None) -> tf.Tensor:
        """Returns the rows `indices`, which may have any shape. `tf.gather` calls this."""
        if len(self.variables) == 1:  # as while it is exported
            return self.variables[0].sparse_read(indices, name)
        return look_up_in_parts(self.table_name, tf.convert_to_tensor(indices), *self.variables)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def assign(self, value: Any, *args: Any, **kwargs: Any) -> PartitionedVariable:
        """Assigns `value` part by part.

        `v.assign(v + x)` becomes one such statement for each part, which the rewrite makes atomic.
        """
        summed = tf.is_symbolic_tensor(value) and value.op.type in ("AddV2", "Sub", "BiasAdd")
        olds = self._pieces_of(value.op.inputs[0]) if summed else None
        if not olds:
            return super().assign(value, *args, **kwargs)
        changes = tf.split(tf.broadcast_to(value.op.inputs[1], self.shape), self.sizes)
        for part, old, change in zip(self.variables, olds, changes, strict=True):
            part.assign(old - change if value.op.type == "Sub" else old + change, read_value=False)
        return self

    def join_gradients(self, gradients: Sequence[Any]) -> Any:
        """Returns the gradient of the whole, from one for each part. It is sparse if all are."""
        if all(gradient is None for gradient in gradients):
            return None
        if not all(isinstance(gradient, tf.IndexedSlices) for gradient in gradients):
            pairs = zip(self.variables, gradients, strict=True)
            return tf.concat([tf.zeros(v.shape, v.dtype) if g is None else g for v, g in pairs], 0)
        starts = itertools.accumulate(self.sizes, initial=0)
        return tf.IndexedSlices(
            tf.concat([piece.values for piece in gradients], 0),
            tf.concat([p.indices + start for p, start in zip(gradients, starts, strict=False)], 0),
            tf.constant(self.shape.as_list(), gradients[0].indices.dtype),
        )

    def _pieces_of(self, whole: tf.Tensor) -> Sequence[tf.Tensor] | None:
        """Returns the tensors that `whole` was joined from, if they are shaped like the parts."""
        pieces = whole.op.inputs[:-1] if whole.op.type == "ConcatV2" else []
        alike = [piece.shape for piece in pieces] == [part.shape for part in self.variables]
        return pieces if alike and whole.shape == self.shape else None


def whole_name(part_name: str) -> str:
    """Returns what TensorFlow calls the variable that has a part of this name."""
    return part_name.partition("/part_")[0].partition(":")[0]


def look_up_in_parts(name: str, ids: tf.Tensor, *parts: Any) -> tf.Tensor:
    """Returns the rows `ids` of the table that `parts` make up. An id out of range fails."""
    sizes, flat = [part.shape[0] for part in parts], tf.reshape(ids, [-1])
    bad_ids = tf.boolean_mask(flat, (flat < 0) | (flat >= sum(sizes)))
    message = ["The ids", bad_ids, f"are not in [0, {sum(sizes)}), the rows of {name}"]
    with tf.control_dependencies([tf.raw_ops.Assert(condition=tf.size(bad_ids) < 1, data=message)]):
        flat = tf.identity(flat)
    local_ids, result_indexes = zip(*_split_rows(sizes, flat, tf.range(tf.size(flat))), strict=True)
    rows = tf.dynamic_stitch(result_indexes, [*map(tf.gather, parts, local_ids)])
    rows = tf.reshape(
        rows, tf.concat([tf.shape(ids), np.array([*parts[0].shape[1:]], np.int32)], 0)
    )
    rows.set_shape(ids.shape.concatenate(parts[0].shape[1:]))
    return rows


def _split_rows(
    sizes: Sequence[int], ids: tf.Tensor, rows: tf.Tensor
) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """Returns, for parts of these sizes, the `ids` in each, from its start, and their `rows`."""
    starts = tf.constant([*itertools.accumulate(sizes[:-1], initial=0)], ids.dtype)
    part_numbers = tf.searchsorted(starts[1:], ids, side="right")
    local = tf.dynamic_partition(ids - tf.gather(starts, part_numbers), part_numbers, len(sizes))
    return list(zip(local, tf.dynamic_partition(rows, part_numbers, len(sizes)), strict=True))
