"""`DynamicEmbedding`, the Keras layer around a dynamic table."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from psclient.cluster.row_files import fingerprints
from psclient.keras import pooling
from psclient.optimizers.updates import adapt_keras
from psclient.process_state import PROCESS
from psclient.serving.export import take_over_exports
from psclient.store import specs
from psclient.store.table import Admission
from psclient.tfcompat.keras import layers as keras_layers
from psclient.units import check_count, check_size
from psclient.variables.creation import on_client
from psclient.variables.stored import dynamic
from psclient.variables.stored.creation import Role, making


@keras.saving.register_keras_serializable("psclient")
class _PaddingMask(keras.Operation):
    """Says which ids are not padding, in a functional model. Keras cannot compare strings."""

    def call(self, ids: Any) -> tf.Tensor:
        return pooling.is_not_padding(ids)

    def compute_output_spec(self, ids: Any) -> keras.KerasTensor:
        return keras.KerasTensor(ids.shape, "bool")


@keras.saving.register_keras_serializable("psclient")
class DynamicEmbedding(keras.layers.Layer):
    """An embedding with a row for each id that training meets, so it needs no vocabulary.

    It takes int32 or int64 ids or strings, as a dense, ragged or sparse tensor. A new id is
    admitted by a call with `training=True`, or else when its gradient is applied. An id that has no
    row gives zeros. Within a client's `strategy.scope()`, the rows are spread over the ps tasks.

    Args:
        output_dim: The width of a row.
        capacity: The most ids that it holds, including those that await admission. When it is full,
            the rows that have been unused for longest make way.
        combiner: "sum", "mean" or "sqrtn" pools the rows along the last axis of the ids.
        admit_after: How many times training must see an id before that id gets a row.
        expire_after: Drops a row that has been unused for this many steps.
        embeddings_initializer: Gives a new row its values.
        mask_zero: Whether 0 and the empty string are padding. Padding gets no row, gives zeros, and
            is left out of a mean. Without a combiner, later layers get a mask for it.
        **kwargs: As for any Keras layer. With a `dtype` of "float16" or "bfloat16", the rows take
            half the memory.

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
        mask_zero: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.output_dim = check_count("output_dim", output_dim)
        self.capacity = check_size("capacity", capacity)
        self.combiner = pooling.check_combiner(combiner)
        self.admit_after = check_count("admit_after", admit_after, most=specs.MOST_SIGHTINGS)
        self.expire_after = None
        if expire_after is not None:
            self.expire_after = check_count("expire_after", expire_after, most=specs.NEVER)
        self.embeddings_initializer = keras.initializers.get(embeddings_initializer)
        if not isinstance(mask_zero, bool | np.bool_):
            raise ValueError(f"mask_zero must be True or False, not {mask_zero!r}.")
        self.mask_zero = self.supports_masking = bool(mask_zero)
        self.supports_jit = False
        keras_layers.take_inputs_as_given(self)
        adapt_keras()
        take_over_exports()
        self.build(None)

    def build(self, input_shape: Any = None) -> None:
        """Makes the table. The layer does this as it is made."""
        if self.built:
            return
        with keras_layers.variables_made_at_once(), tf.init_scope():
            with on_client():
                shape = specs.SAMPLE_ROWS, self.output_dim
                samples = self.embeddings_initializer(shape, dtype=self.variable_dtype)
                samples = tf.cast(samples, self.variable_dtype).numpy()
            admission = Admission(self.admit_after, self.expire_after or specs.NEVER)
            self._table = dynamic.DynamicTable(self.name, admission, samples)
            fixed = {"dtype": "int64", "trainable": False}
            self.rows = self._add(dynamic.ROWS, (self.capacity, self.output_dim))
            self.entries = self._add(dynamic.ENTRIES, (self.capacity, 2), **fixed)
            self.state = self._add(dynamic.STATE, dynamic.state_shape(self.capacity), **fixed)

    def call(self, ids: Any, weights: Any = None, training: bool = False) -> Any:
        """Returns the rows of `ids`, each times its weight, and pooled if there is a combiner."""

        def look_up(flat: tf.Tensor) -> tf.Tensor:
            admits = bool(training and self.trainable)
            rows = self._table.look_up(self._as_int64(flat), training=admits)
            return tf.cast(rows, self.compute_dtype)

        return pooling.Pooling(look_up, self.combiner, self.mask_zero).embed(ids, weights)

    def compute_mask(self, ids: Any, mask: Any = None) -> Any:
        """Returns which of some dense ids are not padding, if each of them has a row."""
        if not self.mask_zero or isinstance(ids, tf.RaggedTensor | tf.SparseTensor):
            return None
        if (self.combiner and np.ndim(ids) > 1) or getattr(ids, "ragged", False):
            return None
        if isinstance(ids, keras.KerasTensor):
            return _PaddingMask()(ids)
        return pooling.is_not_padding(tf.convert_to_tensor(ids))

    def size(self) -> int:
        """Returns how many ids have a row now.

        Example:
            ```python
            assert psclient.keras.DynamicEmbedding(8, capacity=1000).size() == 0
            ```
        """
        counts = self._table.counts()
        self._table.warn_if_too_small(counts)
        return counts.admitted

    def compute_output_spec(
        self, ids: Any, weights: Any = None, training: bool = False
    ) -> keras.KerasTensor:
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
        """Loads a `.keras` or weights file, which may be of a table with another capacity."""
        rows, entries, state = (np.asarray(store[str(number)]) for number in range(3))
        used = np.flatnonzero(entries[:, 1])
        if rows.shape[1] != self.output_dim or len(used) > self.capacity:
            raise ValueError(
                f"The file has {len(used):,} rows of width {rows.shape[1]} for {self.name}, which "
                f"holds {self.capacity:,} of width {self.output_dim}."
            )
        if len(rows) != self.capacity:
            padding = [(0, self.capacity - len(used)), (0, 0)]
            rows, entries = np.pad(rows[used], padding), np.pad(entries[used], padding)
        self._table.clear()
        self.entries.assign(entries)
        self._table.whole_view.write(self.state.value, state)
        self.rows.assign(rows.view(self.rows.dtype) if rows.dtype.kind == "V" else rows)

    def get_config(self) -> dict[str, Any]:
        """Returns the arguments that make a layer like this one."""
        names = "output_dim", "capacity", "combiner", "admit_after", "expire_after", "mask_zero"
        return {
            **super().get_config(),
            **{name: getattr(self, name) for name in names},
            "embeddings_initializer": keras.initializers.serialize(self.embeddings_initializer),
        }

    def _add(self, role: str, shape: tuple[int, int], **options: Any) -> keras.Variable:
        with making(Role(self._table, role)):
            return self.add_weight(
                shape=shape, initializer="zeros", name=role, autocast=False, **options
            )

    def _as_int64(self, ids: tf.Tensor) -> tf.Tensor:
        if ids.dtype == tf.string:
            return fingerprints(ids)
        if not ids.dtype.is_integer and not keras_layers.is_guessing_input_types():
            raise TypeError(
                f"{self.name} takes whole numbers or strings, and not {ids.dtype.name}, which "
                "would round large ids. Give the input a type, as in "
                'keras.Input((), dtype="int64"). To export a subclass, pass input_signature.'
            )
        return tf.cast(ids, tf.int64)
