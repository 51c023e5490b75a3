"""Keras's adapter for arrays can be made to repeat an order, which resuming a pass needs."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from psclient.data.column_groups import ColumnGroups
from psclient.keras import array_batches
from psclient.tfcompat.keras.fitting import DataAdapter

ROWS = np.arange(1, 51)
KINDS = {
    "numpy": lambda: ROWS,
    "pandas": lambda: pd.Series(ROWS, index=ROWS[::-1]),
    "strings": lambda: ROWS.astype(str).astype(object),
    "ragged": lambda: tf.RaggedTensor.from_tensor(ROWS[:, None]),
    "sparse": lambda: tf.sparse.from_dense(ROWS[:, None]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_order_of_a_pass_over_arrays_depends_only_on_its_seed(kind):
    adapter = DataAdapter({"id": KINDS[kind]()}, y=ROWS, batch_size=16, shuffle=True)

    def order(seed):
        rows = []
        for x, y in adapter.dataset(seed):
            assert keras.ops.convert_to_numpy(x["id"]).astype(int).ravel().tolist() == list(y)
            rows += y.numpy().tolist()
        assert sorted(rows) == ROWS.tolist()
        return rows

    assert order(1) == order(1) != order(2)


IDS = {"b": ROWS, "a": ROWS[::-1], "c": np.stack([ROWS, -ROWS], 1)[:, 1]}
TEXTS = [(ROWS * n).astype(str).astype(object) for n in (1, 9, 99)]


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (np.ones((3, 2), "float16"), {}),
        ([*TEXTS, ROWS > 2], {"batch_size": 25}),
        ({**IDS, "d": ROWS / 3}, {"y": ROWS % 2, "class_weight": {1: 3.0}, "batch_size": 7}),
        (IDS, {"y": [ROWS / 2, ROWS / 4], "sample_weight": ROWS / 8, "steps_per_epoch": 4}),
    ],
)
def test_numpy_arrays_are_cut_as_by_keras(x, options, monkeypatch):
    monkeypatch.setattr(array_batches, "_BLOCK_BYTES", 500)
    adapter = DataAdapter(x, shuffle="y" in options, **options)
    ours, theirs = adapter.begin_pass(5), adapter.dataset(5)
    assert (ours.element_spec, ours.cardinality()) == (theirs.element_spec, len(theirs))
    groups = ColumnGroups(ours.element_spec)
    for packed, batch in zip(array_batches.packed_batches(ours, groups), theirs, strict=True):
        for each in packed, groups.pack(batch):
            assert repr(groups.unpack(each)) == repr(batch)
            fits = tf.nest.map_structure(
                tf.TensorSpec.is_compatible_with, groups.packed_spec(), each
            )
            assert all(tf.nest.flatten(fits))
