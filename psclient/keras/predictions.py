"""`Predictions`: the outputs of `predict`, joined as they come so that none is held twice."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from psclient.cluster import tuning
from psclient.kinds import Structure
from psclient.tfcompat.keras import fitting

_GROWTH = 1 / 16
_LARGE_BYTES = 4 << 20


class Predictions:
    """The outputs of all batches so far."""

    def __init__(self) -> None:
        self._outputs: Structure = None  # an `_Output` in place of each tensor

    def add(self, batch: Structure) -> None:
        if self._outputs is None:
            self._outputs = _each(lambda _: _Output(), batch)
        _each(_Output.add, self._outputs, batch)

    def joined(self) -> Structure:
        """Returns what `Model.predict` would."""
        return _each(_Output.joined, self._outputs)


def _each(fn: Any, *structures: Structure) -> Structure:
    return keras.tree.map_structure(fn, *structures, none_is_leaf=False)


class _Output:
    """One output: an array that grows in place, and the batches from the first that did not fit."""

    def __init__(self) -> None:
        self._array: np.ndarray | None = None
        self._rows = 0
        self._others: list[Any] = []

    def add(self, batch: Any) -> None:
        if self._others or not (isinstance(batch, tf.Tensor) and batch.shape.rank):
            return self._others.append(batch)
        rows = batch.numpy()
        if self._array is None:
            self._array = np.empty((0, *rows.shape[1:]), rows.dtype)
        if rows.shape[1:] != self._array.shape[1:]:
            return self._others.append(batch)
        start, self._rows = self._rows, self._rows + len(rows)
        if self._rows > len(self._array):
            if self._array.nbytes > _LARGE_BYTES:
                tuning.release_memory()  # that of the results which had to wait for their turn
            # `realloc` moves a large block by mapping its pages elsewhere, and copies nothing.
            room = self._rows + int(start * _GROWTH)
            self._array.resize((room, *rows.shape[1:]), refcheck=False)
        self._array[start : self._rows] = rows

    def joined(self) -> Any:
        if (array := self._array) is None:
            return fitting.join_predictions(self._others)
        array.resize((self._rows, *array.shape[1:]), refcheck=False)
        return (
            fitting.join_predictions([tf.constant(array), *self._others]) if self._others else array
        )
