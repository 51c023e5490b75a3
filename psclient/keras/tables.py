"""`table`, which reads and writes the rows of an embedding layer outside training."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from psclient.client import internals_of
from psclient.cluster import row_files
from psclient.data.readers.files import Pattern
from psclient.keras.dynamic_embedding import DynamicEmbedding
from psclient.process_state import PROCESS
from psclient.serving.ordinary_rows import OrdinaryRows
from psclient.serving.output_folder import OutputFolder
from psclient.serving.parquet_rows import find_spans
from psclient.serving.stored_rows import StoredRows
from psclient.tfcompat.keras.state import storage_of
from psclient.variables.creation import on_client
from psclient.variables.stored.variable import StoredVariable


def table(layer: keras.Layer) -> Table:
    """Returns the rows of a `keras.layers.Embedding` or a `DynamicEmbedding`.

    Example:
        ```python
        with client.strategy.scope():
            ads = psclient.keras.DynamicEmbedding(2, capacity=1000)
        assert len(psclient.keras.table(ads)) == 0
        ```
    """
    if isinstance(layer, DynamicEmbedding):
        return Table(layer, layer.rows)
    if not isinstance(layer, keras.layers.Embedding):
        raise ValueError(
            f"table takes an Embedding of Keras 3 or a DynamicEmbedding, not {type(layer)}."
        )
    if not layer.built:
        raise ValueError(f"{layer.name} has no rows yet. Call its build() where it is to live.")
    if not isinstance(layer.embeddings, keras.Variable) or layer.quantization_mode:
        raise ValueError(f"{layer.name} is quantized or has LoRA, so its rows are computed.")
    return Table(layer, layer.embeddings)


class Table:
    """The rows of one embedding layer, on a cluster or with none. `psclient.keras.table` makes it.

    Its methods take the ids that the layer takes, as a list, an array or a tensor of any shape.
    `len(table)` is how many ids have a row. Steps may run meanwhile.
    """

    def __init__(self, layer: keras.Layer, variable: keras.Variable) -> None:
        self._layer, stored = layer, storage_of(variable)
        is_stored = isinstance(stored, StoredVariable)
        self._rows = StoredRows(stored) if is_stored else OrdinaryRows(variable)
        self._spec, self._padding = self._rows.spec, list[int]()
        if self._spec.is_dynamic and layer.mask_zero:
            self._padding = [0, *self._flat_ids([""])[0].tolist()]

    def __len__(self) -> int:
        with PROCESS.naming_lost_ps():
            return self._layer.size() if self._spec.is_dynamic else self._spec.rows

    def get(self, ids: Any) -> Any:
        """Returns an array with the vector of each id. One that has no row gives zeros.

        Ragged ids give a ragged tensor, and sparse ids give a vector for each of their values.

        Example:
            ```python
            ads = psclient.keras.table(psclient.keras.DynamicEmbedding(2, capacity=1000))
            assert ads.get(["shoes", "hats", "socks"]).shape == (3, 2)
            ```
        """
        flat, shape = self._flat_ids(ids)
        with PROCESS.naming_lost_ps():
            rows = self._rows.get(flat).reshape(*shape, self._spec.width)
        return ids.with_flat_values(rows) if isinstance(ids, tf.RaggedTensor) else rows

    def set(self, ids: Any, vectors: Any) -> None:
        """Gives each id its vector, and fresh optimizer state. If an id repeats, the last counts.

        A dynamic table admits a new id at once. If it is full, its oldest rows make way.

        Example:
            ```python
            ads = psclient.keras.table(psclient.keras.DynamicEmbedding(2, capacity=1000))
            ads.set(["shoes", "hats"], [[1, 2], [3, 4]])
            assert ads.get("hats").tolist() == [3, 4]
            ```
        """
        flat, shape = self._flat_ids(ids)
        given = np.asarray(getattr(vectors, "flat_values", vectors))
        wanted = (*shape, self._spec.width)
        if (given.shape != wanted and given.size + len(flat)) or given.dtype.kind in "OSUc":
            raise ValueError(
                f"vectors must be numbers of the shape {wanted}, with a row for each id, and not "
                f"{given.dtype} of the shape {given.shape}."
            )
        rows = row_files.as_rows(given.reshape(len(flat), self._spec.width), flat, self._spec)
        if self._padding:
            flat, rows = flat[is_real := ~np.isin(flat, self._padding)], rows[is_real]
        with self._changing():
            self._rows.set(flat[own := row_files.last_of_each(flat)], rows[own])

    def remove(self, ids: Any) -> None:
        """Has some ids give zeros, and forgets their optimizer state. A dynamic table drops them.

        Example:
            ```python
            ads = psclient.keras.table(psclient.keras.DynamicEmbedding(2, capacity=1000))
            ads.set([5, 6], np.ones((2, 2)))
            ads.remove([5])
            assert len(ads) == 1
            ```
        """
        flat = np.unique(self._flat_ids(ids)[0])
        with self._changing():
            if isinstance(self._rows, StoredRows) and self._spec.is_dynamic:
                self._rows.remove(flat)
            else:
                shape = len(flat), self._spec.width
                self._rows.set(flat, np.broadcast_to(np.zeros((), self._spec.dtype), shape))

    def to_parquet(self, folder: str | os.PathLike[str]) -> None:
        """Writes every row, as of one moment, to Parquet files with the columns `id` and `vector`.

        Each ps writes its own rows. A string id appears as its fingerprint, which is an int64.

        Args:
            folder: One that is new or empty, on a disk or at a URL such as `s3://...`. It gets the
                empty file `_SUCCESS` when it is whole.

        Example:
            ```python
            import pandas as pd

            ads = psclient.keras.table(psclient.keras.DynamicEmbedding(2, capacity=1000))
            ads.set([5], [[1, 2]])
            ads.to_parquet("ads")
            assert pd.read_parquet("ads").id.tolist() == [5]
            ```
        """
        with PROCESS.naming_lost_ps(), OutputFolder(folder) as output:
            output.commit(self._rows.write(output))

    def load_parquet(self, pattern: Pattern) -> None:
        """Does what `set` does for each row of some Parquet files. The ps tasks read them.

        Args:
            pattern: A path, a pattern with wildcards, a folder, or a list of those. The column `id`
                has whole numbers, or strings for a dynamic table. `vector` has lists of numbers.

        Raises:
            ValueError: A file does not suit the table, or the ids would not fit beside those that a
                dynamic table has.

        Example:
            ```python
            import pandas as pd

            pd.DataFrame({"id": ["hats"], "vector": [[3.0, 4.0]]}).to_parquet("ads.parquet")
            ads = psclient.keras.table(psclient.keras.DynamicEmbedding(2, capacity=1000))
            ads.load_parquet("ads.parquet")
            assert ads.get("hats").tolist() == [3, 4]
            ```
        """
        spans, count = find_spans(pattern, self._spec)
        if spans:
            with self._changing():
                self._rows.load(spans, count, self._padding)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        try:
            with PROCESS.naming_lost_ps():
                yield
        finally:
            if client := PROCESS.client:
                internals_of(client).checkpoints.note_edit()

    def _flat_ids(self, ids: Any) -> tuple[np.ndarray, tuple[int, ...]]:
        """Returns some ids as a checked vector of int64, and their shape."""
        if isinstance(ids, tf.RaggedTensor | tf.SparseTensor):
            ids = getattr(ids, "flat_values", ids.values)
        array = np.asarray(ids, None if hasattr(ids, "dtype") else object)
        items, kind, spec = array.reshape(-1), array.dtype.kind, self._spec
        if kind == "O":
            kinds = {np.dtype(each).kind for each in set(map(type, items))}
            kind = "i" if kinds <= {"i", "u"} else "S" if kinds <= {"S", "U"} else "O"
        if kind in "iu" or not len(items):
            try:
                flat = items.astype(np.int64)
            except OverflowError:
                raise ValueError(f"An id for {self._layer.name} does not fit an int64.") from None
        elif kind in "SU" and spec.is_dynamic:
            with on_client():
                flat = row_files.fingerprints(tf.constant(items, tf.string)).numpy()
        else:
            takes = "whole numbers or strings" if spec.is_dynamic else "whole numbers"
            raise TypeError(f"{self._layer.name} takes {takes} as ids, not {items[:3]!r}.")
        row_files.check_ids(flat, spec)
        return flat, array.shape
