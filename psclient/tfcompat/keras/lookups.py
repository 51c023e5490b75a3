"""Makes `keras.ops.take` read only the rows that it needs from a stored variable.

Keras 3 turns the variable into one tensor first, if only to ask for its shape. In a scheduled
function the rewrite would undo that, but a model that is called in the client would fetch the whole
table. See `test_a_call_in_the_client_moves_only_its_rows`.
"""

from __future__ import annotations

import functools
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend import tensorflow as tensorflow_backend


@functools.cache
def take_rows_of(stored: Any) -> None:
    """Changes `keras.ops.take` for the whole process. A table of another type is read as before."""
    backend = getattr(tensorflow_backend, "ops", tensorflow_backend).numpy  # `ops` is from 3.16
    original = backend.take

    def take(x: Any, indices: Any, axis: int | None = None) -> Any:
        table: Any = x.value if isinstance(x, keras.Variable) else x
        if axis != 0 or not isinstance(table, stored):
            return original(x, indices, axis)

        def rows(ids: Any) -> tf.Tensor:
            ids = tf.convert_to_tensor(ids)
            return table.sparse_read(tf.where(ids < 0, ids + table.shape[0], ids))

        if isinstance(indices, tf.RaggedTensor):
            return indices.with_flat_values(rows(indices.flat_values))
        if not isinstance(indices, tf.SparseTensor):
            return rows(indices)
        # Keras gives row 0 for an absent id, so that row must come first among those fetched.
        ids, places = tf.unique(tf.pad(indices.values, [[1, 0]]), indices.dtype)
        renumbered = indices.with_values(places[1:])
        renumbered.set_shape(indices.shape)
        return original(rows(ids), renumbered, axis)

    backend.take = take
