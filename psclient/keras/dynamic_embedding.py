"""`DynamicEmbedding`, the Keras layer around a dynamic table."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from psclient.keras import pooling
from psclient.optimizers.custom_loops import watch_optimizers
from psclient.process_state import PROCESS
from psclient.tfcompat.keras import layers as keras_layers
from psclient.tfcompat.keras.state import storage_of
from psclient.units import check_count, check_size
from psclient.variables.creation import spread_over_ps
from psclient.variables.dynamic import admission, layout, loading
from psclient.variables.dynamic.table import DynamicTable

_LEAST_PART_ROWS = 1024  # ids would spread too unevenly over smaller parts
_MOST_PARTS = 64


@keras.saving.register_keras_serializable("psclient")
class DynamicEmbedding(keras.layers.Layer):
    """An embedding with a row for each id that training meets, so it needs no vocabulary.

    It takes int32 or int64 ids or strings, as a dense, ragged or sparse tensor. A call with
    `training=True` admits new ids. An id that has no row gives zeros. Within a client's
    `strategy.scope()`, the rows are spread over the ps tasks.

    Args:
        output_dim: The width of a row.
        capacity: The most ids that it holds, including those that await admission. When it is full,
            the rows that have been unused for longest make way.
        combiner: "sum", "mean" or "sqrtn" pools the rows along the last axis of the ids.
        admit_after: How many times training must see an id before that id gets a row.
        expire_after: Drops a row that has been unused for this many steps.
        embeddings_initializer: Gives a new row its values.
        **kwargs: As for any Keras layer.

    Example:
        ```python
        layer = psclient.keras.DynamicEmbedding(8, capacity=1000)
        assert layer(tf.constant(["ad-1", "ad-2", "ad-1"]), training=True).shape == (3, 8)
        assert layer.size() == 2
        ```
    """

    def __init__(
        self,
        output_dim: int,
        capacity: int,
        *,
        combiner: str | None = None,
        admit_after: int = 1,
        expire_after: int | None = None,
        embeddings_initializer: Any = "uniform",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.output_dim = check_count("output_dim", output_dim)
        self.capacity = check_size("capacity", capacity)
        self.combiner = pooling.check_combiner(combiner)
        self.admit_after = check_count("admit_after", admit_after, most=layout.MOST_SIGHTINGS)
        self.expire_after = None
        if expire_after is not None:
            self.expire_after = check_count("expire_after", expire_after, most=layout.NEVER)
        self.embeddings_initializer = keras.initializers.get(embeddings_initializer)
        self.supports_jit = False
        keras_layers.take_inputs_as_given(self)
        keras_layers.find_in_exports(DynamicEmbedding)
        watch_optimizers()
        self.build(None)

    def build(self, input_shape: Any = None) -> None:
        """Makes the table. The layer does this as it is made."""
        if self.built:
            return
        parts = int(np.clip(self.capacity // _LEAST_PART_ROWS, 1, _MOST_PARTS))
        fixed = {"dtype": "int64", "trainable": False}
        with keras_layers.variables_made_at_once(), spread_over_ps(parts):
            self.rows = self._zeros("rows", (self.capacity, self.output_dim))
            self.entries = self._zeros("entries", (self.capacity, 2), **fixed)
            self.state = self._zeros("state", (parts, layout.STATE_WIDTH), **fixed)
            with tf.init_scope():
                shape = admission.SAMPLE_ROWS, self.output_dim
                samples = np.asarray(self.embeddings_initializer(shape, dtype=self.rows.dtype))
                variables = [*map(storage_of, (self.rows, self.entries, self.state))]
                self._table = DynamicTable(
                    self.name, variables, samples, self.admit_after, self.expire_after
                )
        self._index = self._table.whole_index  # so that an export finds it

    def call(self, ids: Any, training: bool = False) -> Any:
        """Returns the rows of `ids`, pooled if there is a combiner."""

        def look_up(flat: tf.Tensor) -> tf.Tensor:
            rows = self._table.look_up(
                self._as_int64(flat), training=bool(training and self.trainable)
            )
            return tf.cast(rows, self.compute_dtype)

        return pooling.embed(ids, look_up, self.combiner)

    def size(self) -> int:
        """Returns how many ids have a row now.

        Example:
            ```python
            assert psclient.keras.DynamicEmbedding(8, capacity=1000).size() == 0
            ```
        """
        counts = self._table.counts()
        self._table.warn_if_too_small(counts)
        return counts.rows

    def compute_output_spec(self, ids: Any, training: bool = False) -> keras.KerasTensor:
        """Returns the shape and type of the rows, without looking any up."""
        shape, pools = tuple(ids.shape), self.combiner and len(ids.shape) > 1
        ragged = getattr(ids, "ragged", False) and len(shape) > (2 if pools else 1)
        shape = (*(shape[:-1] if pools else shape), self.output_dim)
        return keras.KerasTensor(shape, self.compute_dtype, ragged=ragged)

    def save_own_variables(self, store: Any) -> None:
        """Writes the table to a `.keras` or weights file. No step gives a row away meanwhile."""
        with PROCESS.at_rest():
            super().save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        """Loads a `.keras` or weights file, which may have been saved with other ps tasks."""
        rows, entries, state = (np.asarray(store[str(number)]) for number in range(3))
        table, used = self._table, np.flatnonzero(entries[:, 1])
        if rows.shape[1] != self.output_dim or len(used) > self.capacity:
            raise ValueError(
                f"The file has {len(used):,} rows of width {rows.shape[1]} for {self.name}, which "
                f"holds {self.capacity:,} of width {self.output_dim}."
            )
        ends = np.cumsum([part.settings.capacity for part in table.parts])
        homes = layout.part_numbers(tf.constant(entries[used, 0]), len(ends))
        if len(rows) == self.capacity and np.array_equal(homes, ends.searchsorted(used, "right")):
            super().load_own_variables(store)
            return
        # Keras loads an optimizer's slots row by row, so they will not be those of the moved rows.
        entries = entries[used]
        entries[:, 1] |= np.where(entries[:, 1] & layout.ADMITTED, layout.FRESH, 0)
        if problem := loading.lack_of_room(table, [tf.constant(entries)]):
            raise ValueError(
                f"The file has {self.name} {problem}. Make the model with that capacity, and call "
                "load_weights with this file."
            )
        loading.load_entries(table, [tf.constant(entries)], state)
        loading.load_rows(
            table, table.rows, [(tf.constant(entries[:, 0]), tf.constant(rows[used]))]
        )

    def get_config(self) -> dict[str, Any]:
        """Returns the arguments that make a layer like this one."""
        names = "output_dim", "capacity", "combiner", "admit_after", "expire_after"
        return {
            **super().get_config(),
            **{name: getattr(self, name) for name in names},
            "embeddings_initializer": keras.initializers.serialize(self.embeddings_initializer),
        }

    def _zeros(self, name: str, shape: tuple[int, int], **options: Any) -> keras.Variable:
        return self.add_weight(
            shape=shape, initializer="zeros", name=name, autocast=False, **options
        )

    def _as_int64(self, ids: tf.Tensor) -> tf.Tensor:
        if ids.dtype == tf.string:
            return tf.reshape(tf.bitcast(tf.fingerprint(ids), tf.int64), [-1])
        if not ids.dtype.is_integer and not keras_layers.is_guessing_input_types():
            raise TypeError(
                f"{self.name} takes whole numbers or strings, and not {ids.dtype.name}, which "
                "would round large ids. Give the input a type, as in "
                'keras.Input((), dtype="int64"). To export a subclass, pass input_signature.'
            )
        return tf.cast(ids, tf.int64)
