"""Trains a small Keras model with each `consistency`, while workers and a ps fail."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

import psclient

FAULTS = "kill", "freeze", "join", "drain", "ps restart"
_EPOCHS, _BATCHES, _BATCH_SIZE = 4, 150, 16


def fit(setting: str, make_injector: Callable[[psclient.LocalCluster, int], Any]) -> float:
    """Returns the error of a line that was fitted through the faults. With no noise, 0 is right."""
    x = np.random.default_rng(0).normal(size=(_BATCHES * _BATCH_SIZE, 4)).astype(np.float32)
    y = x @ np.array([[1], [-1], [0.5], [0]], np.float32)
    with (
        tempfile.TemporaryDirectory() as directory,
        psclient.LocalCluster(workers=3, ps=2) as cluster,
        psclient.Client(cluster, max_attempts=20) as client,
    ):
        with client.strategy.scope():
            model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
            model.compile(keras.optimizers.Adam(0.03), "mse")
        client.checkpoint(directory, every=50, increments=15, model=model)
        injector, seen = make_injector(cluster, _EPOCHS * _BATCHES), itertools.count()
        strike = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: injector.strike_if_due(next(seen))
        )
        trainer = psclient.keras.Trainer(model, client, setting)
        data = psclient.ShardedDataset.from_arrays((x, y), batch_size=_BATCH_SIZE)
        trainer.fit(data, epochs=_EPOCHS, verbose=0, callbacks=[strike])
        injector.finish()
        return float(trainer.evaluate(x, y, batch_size=len(x), verbose=0))
