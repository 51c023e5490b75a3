"""The dynamic table of `make chaos`, which admits and evicts ids in every step."""

from __future__ import annotations

import sys

import keras
import tensorflow as tf

import psclient


class CountingTable:
    """A table whose row for an id starts at 1, and grows by 1 each time that the id is counted.

    It has room for about a quarter of MovieLens's movies.
    """

    def __init__(self) -> None:
        self.layer = psclient.keras.DynamicEmbedding(1, 2500, embeddings_initializer="ones")
        self._optimizer = keras.optimizers.SGD(1.0)
        self._optimizer.build(self.layer.trainable_weights)

    def count(self, ids: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = -tf.reduce_sum(self.layer(ids, training=True))
        weights = self.layer.trainable_weights
        self._optimizer.apply(tape.gradient(loss, weights), weights)

    def checked_rows(self) -> dict[int, float]:
        """Returns each id's count. It exits unless each row in use is the one that its id finds."""
        ids, marks = self.layer.entries.numpy().T
        ids, stored = ids[marks > 0], self.layer.rows.numpy()[marks > 0, 0]
        found = self.layer(tf.constant(ids)).numpy()[:, 0]
        if not (len(set(ids)) == len(ids) == self.layer.size() and (found == stored).all()):
            sys.exit("FAILED: the dynamic table is inconsistent.")
        return dict(zip(ids, found, strict=True))
