"""`Trainer.fit` against tf-keras's `fit` on the stock coordinator. Two workers, one ps."""

from __future__ import annotations

import functools
import importlib
import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import psclient
from benchmarks.harness import Contender, Rig, Row, interleave
from benchmarks.turns import count_bytes

STEPS = 640
TARGET_RMSE = 0.90


def _keras_for(rig: Rig) -> Any:
    ours = isinstance(rig.coordinator, psclient.Client)
    return importlib.import_module("keras" if ours else "tf_keras")


def _fit_of(rig: Rig, model: Any) -> Any:
    ours = isinstance(rig.coordinator, psclient.Client)
    return psclient.keras.Trainer(model, rig.coordinator).fit if ours else model.fit


def _second_epoch_seconds(rig: Rig, fit: Any, *data: Any, **options: Any) -> float:
    """The first epoch of each `fit` also sets up its datasets, which is no cost of a step."""
    ends: list[float] = []
    clock = _keras_for(rig).callbacks.LambdaCallback(
        on_epoch_end=lambda *_: ends.append(time.perf_counter())
    )
    fit(*data, epochs=2, verbose=0, callbacks=[clock], **options)
    return ends[1] - ends[0]


@functools.cache
def _network(rig: Rig, steps_per_execution: int) -> Any:
    keras = _keras_for(rig)
    with rig.coordinator.strategy.scope():
        hidden = [keras.layers.Dense(48, "relu") for _ in range(7)]
        model = keras.Sequential([keras.Input((48,)), *hidden, keras.layers.Dense(10, "softmax")])
        model.compile(
            "adam",
            "sparse_categorical_crossentropy",
            metrics=["accuracy"],
            steps_per_execution=steps_per_execution,
        )
    return _fit_of(rig, model)


def steps_a_second(rig: Rig, steps_per_execution: int, steps: int) -> float:
    import tensorflow as tf

    x = np.random.default_rng(0).normal(size=(3200, 48)).astype("float32")
    data = tf.data.Dataset.from_tensor_slices((x, x[:, :10].argmax(1))).batch(32).repeat()
    fit = _network(rig, steps_per_execution)
    return steps / _second_epoch_seconds(rig, fit, data, steps_per_epoch=steps)


def seconds_to_target(rig: Rig) -> float:
    """From the call of `fit`, tracing included. The held-out ratings are scored four times an
    epoch, in the same way for both and off the clock."""
    import tensorflow as tf

    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    example, keras = importlib.import_module("movielens_keras"), _keras_for(rig)
    train, test = example.load_ratings(None).split(held_out=0.1)
    with rig.coordinator.strategy.scope():
        model = example.recommender(train, keras)
    data = tf.data.Dataset.from_tensor_slices(example.examples(train))
    data = data.shuffle(len(train)).repeat().batch(example.BATCH_SIZE)
    inputs, stars = example.examples(test)
    reached, off_the_clock = math.inf, 0.0

    def score(*_: Any) -> None:
        nonlocal reached, off_the_clock
        now = time.perf_counter()
        predicted = model(tf.nest.map_structure(tf.constant, inputs)).numpy()[:, 0]
        if math.sqrt(np.mean((predicted - stars) ** 2)) <= TARGET_RMSE:
            reached, model.stop_training = now - began - off_the_clock, True
        off_the_clock += time.perf_counter() - now

    fit, steps = _fit_of(rig, model), len(train) // example.BATCH_SIZE // 4
    scoring = keras.callbacks.LambdaCallback(on_epoch_end=score)
    began = time.perf_counter()
    fit(data, epochs=60, steps_per_epoch=steps, verbose=0, callbacks=[scoring])
    return reached


@functools.cache
def _table(rig: Rig, rows: int, optimizer: str) -> Any:
    keras = _keras_for(rig)
    with rig.coordinator.strategy.scope():
        layers = keras.layers.Embedding(rows, 32), keras.layers.Flatten(), keras.layers.Dense(1)
        model = keras.Sequential([keras.Input((2,), dtype="int64"), *layers])
        model.compile(optimizer, "mse")
    ids = np.random.default_rng(0).integers(rows, size=(32 * 200, 2))
    return functools.partial(_fit_of(rig, model), ids, np.ones(len(ids)), shuffle=False)


def step_seconds(rig: Rig, rows: int, optimizer: str) -> float:
    return _second_epoch_seconds(rig, _table(rig, rows, optimizer)) / 200


def step_bytes(rig: Rig, optimizer: str) -> float:
    bytes_moved = count_bytes([psutil.Process(), *psutil.Process().children(recursive=True)])
    _table(rig, 100_000, optimizer)(verbose=0)
    return bytes_moved() / 200


def run(only: str) -> Iterator[Row]:
    with Contender("stock") as stock, Contender("psclient") as ours:
        if only in "steps":
            single, several, mine = interleave(
                functools.partial(stock, steps_a_second, 1, STEPS // 4),
                functools.partial(stock, steps_a_second, 16, STEPS // 2),
                functools.partial(ours, steps_a_second, 1, STEPS),
            )
            for title, theirs, target in (("", single, 3), (", theirs 16 a call", several, 1.5)):
                detail = f"{mine:,.0f} against {theirs:,.0f} a second"
                yield Row(f"steps{title}", mine / theirs, "×", detail, at_least=target)
        if only in "MovieLens":
            theirs, mine = interleave(
                *(functools.partial(c, seconds_to_target) for c in (stock, ours)), runs=3
            )
            yield Row(
                "MovieLens to RMSE 0.90", theirs / mine, "×", f"{mine:.1f} against {theirs:.1f} s"
            )
        for optimizer in ("sgd", "adagrad", "ftrl", "adam") if only in "tables" else ():
            small, large = interleave(
                *(functools.partial(ours, step_seconds, n, optimizer) for n in (10**5, 10**6)),
                runs=3,
            )
            detail = f"{large * 1e3:.1f} against {small * 1e3:.1f} ms a step"
            yield Row(
                f"{optimizer}: 1M rows against 100k", large / small, "×", detail, at_most=1.25
            )
            moved = ours(step_bytes, optimizer) / 1e3
            yield Row(f"{optimizer}: moved by a step", moved, "kB", at_most=50)
