"""Joins the columns of a batch that are alike, since each tensor costs time at every stage."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from psclient.graphs.packing import join_rows, split_rows_again
from psclient.kinds import Structure
from psclient.rpc.tensors import LOCAL_CPU, SERIALIZABLE

Rows: TypeAlias = slice | np.ndarray

_LEAST_JOINED = 3  # fewer would be no fewer tensors, with their shapes


class ColumnGroups:
    """The columns of batches of `spec`, in groups that have one type and one shape of a row.

    A *packed* batch is a pair: one part for each group, and the shapes of the columns in each part
    that has several. A column that is not dense, or has few like it, is a group of its own.

    Attributes:
        spec: The structure and types of one batch.
        packs: Whether any group has several columns. If not, a packed batch is the batch itself.
    """

    def __init__(self, spec: Structure) -> None:
        self.spec, self._specs = spec, tf.nest.flatten(spec)
        alike: dict[Any, list[int]] = {}
        for index, each in enumerate(self._specs):
            alike.setdefault(_kind_of(each) or index, []).append(index)
        self._groups = [
            group
            for indexes in alike.values()
            for group in ([indexes] if len(indexes) >= _LEAST_JOINED else [[i] for i in indexes])
        ]
        self.packs = len(self._groups) < len(self._specs)

    def packed_spec(self) -> Structure:
        """Returns the structure and types of a packed batch."""
        parts, shapes = [], []
        for group in self._groups:
            part = self._specs[group[0]]
            if len(group) > 1:
                shapes.append(tf.TensorSpec([len(group), part.shape.rank], tf.int32))
                part = tf.TensorSpec([None, *part.shape[1:]], part.dtype)
            parts.append(part)
        return self._packed(parts, shapes)

    def pack(self, batch: Structure) -> Structure:
        """Adds the ops that pack a batch."""
        flat = tf.nest.flatten(batch)
        columns = [[flat[index] for index in group] for group in self._groups]
        joined = [join_rows(each) if len(each) > 1 else each for each in columns]
        return self._packed([each[0] for each in joined], [s for each in joined for s in each[1:]])

    def packed_rows(self, arrays: Sequence[np.ndarray], rows: Rows, size: int) -> list[Structure]:
        """Returns some rows of flat arrays as packed batches of `size`, which they must fill."""
        parts, shapes = [], []
        with tf.device(LOCAL_CPU):
            for group, block in zip(self._groups, self.joined(arrays, rows, size), strict=True):
                spec = self._specs[group[0]]
                parts.append([tf.constant(part, spec.dtype) for part in block])
                if len(group) > 1:
                    shapes.append(tf.constant([[size, *spec.shape[1:]]] * len(group)))
        return [self._packed(each, shapes) for each in zip(*parts, strict=True)]

    def unpack(self, packed: Structure) -> Structure:
        """Returns the batch that was packed."""
        if not self.packs:
            return packed
        parts, shapes = packed[0], iter(packed[1])
        columns = [
            split_rows_again(part, next(shapes)) if len(group) > 1 else [part]
            for group, part in zip(self._groups, parts, strict=True)
        ]
        return self._batch(columns)

    def parts_of(self, packed: Structure) -> Structure:
        """Returns those tensors of a packed batch that have its rows."""
        return packed[0] if self.packs else packed

    def joined(self, arrays: Sequence[np.ndarray], rows: Rows, size: int) -> list[np.ndarray]:
        """Copies rows of flat arrays into one array for each group, with a part for each `size`."""
        count = (rows.stop - rows.start if isinstance(rows, slice) else len(rows)) // size
        blocks = []
        for group in self._groups:
            dtype, row = self._specs[group[0]].dtype, self._specs[group[0]].shape[1:]
            block = np.empty((count, len(group), size, *row), dtype.as_numpy_dtype)
            for place, index in enumerate(group):
                block[:, place] = arrays[index][rows].reshape(count, size, *row)
            blocks.append(block.reshape(count, len(group) * size, *row))
        return blocks

    def cut(self, parts: Sequence[tf.Tensor], count: tf.Tensor, rows: slice) -> Structure:
        """Adds the ops that cut a batch from parts whose columns have `count` rows."""
        columns = []
        for group, part in zip(self._groups, parts, strict=True):
            stack = tf.reshape(part, [len(group), count, *part.shape[1:]])
            columns.append(tf.unstack(stack[:, rows], len(group)))
        return self._batch(columns)

    def _packed(self, parts: Sequence[Any], shapes: list[Any]) -> Structure:
        return (tuple(parts), tuple(shapes)) if self.packs else self._batch([[p] for p in parts])

    def _batch(self, columns: Sequence[Sequence[Any]]) -> Structure:
        """Returns the batch that has these columns in each group."""
        flat: list[Any] = [None] * len(self._specs)
        for group, found in zip(self._groups, columns, strict=True):
            for index, column in zip(group, found, strict=True):
                if len(group) > 1:
                    column.set_shape(self._specs[index].shape)
                flat[index] = column
        return tf.nest.pack_sequence_as(self.spec, flat)


def _kind_of(spec: Any) -> tuple[Any, ...] | None:
    """Returns the type and the shape of a row, if a column can be joined with others."""
    if not (isinstance(spec, tf.TensorSpec) and spec.shape.rank and spec.dtype in SERIALIZABLE):
        return None
    return (spec.dtype, *spec.shape[1:]) if spec.shape[1:].is_fully_defined() else None
