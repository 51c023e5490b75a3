"""Keras's adapter for arrays can be made to repeat an order, which resuming a pass needs."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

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
        for x, y in adapter.begin_pass(seed):
            assert keras.ops.convert_to_numpy(x["id"]).astype(int).ravel().tolist() == list(y)
            rows += y.numpy().tolist()
        assert sorted(rows) == ROWS.tolist()
        return rows

    assert order(1) == order(1) != order(2)
