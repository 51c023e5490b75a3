"""`DynamicEmbedding` in one process: against TFRA, as it grows, and on MovieLens."""

from __future__ import annotations

import contextlib
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import dynamic_steps
from benchmarks.harness import Row

_ROWS = 1_000_000
_SEEDS, _EPOCHS, _FACTORS = 3, 4, 32


def _figures(*runs: tuple[str, str, int, float]) -> list[dict[str, float]]:
    """Returns the figures of some runs that take turns. Each has a Python, and its arguments."""
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with contextlib.ExitStack() as cleanup:
        commands = (
            [python, "-m", dynamic_steps.__name__, *map(str, more)] for python, *more in runs
        )
        children = [cleanup.enter_context(subprocess.Popen(each, **pipes)) for each in commands]

        def next_line(child: Any) -> str:
            return next(s for s in child.stdout if s.startswith((dynamic_steps.PAUSED, "{")))

        lines = [*map(next_line, children)]
        while lines[0].startswith(dynamic_steps.PAUSED):
            for number, child in enumerate(children):
                print(file=child.stdin)
                lines[number] = next_line(child)
    return [*map(json.loads, lines)]


def _has_tfra(python: str) -> bool:
    check = "import tensorflow_recommenders_addons"
    return (
        bool(python) and not subprocess.run([python, "-c", check], capture_output=True).returncode
    )


def _times(name: str, a: dict[str, float], b: dict[str, float], key: str, **target: Any) -> Row:
    return Row(
        name, a[key] / b[key], "×", f"{a[key]:,.0f} against {b[key]:,.0f} ns an id", **target
    )


def _speed_and_memory() -> Iterator[Row]:
    runs = [(sys.executable, "psclient", _ROWS, 10), (sys.executable, "psclient", 10 * _ROWS, 0)]
    if _has_tfra(python := os.environ.get("TFRA_PYTHON", "")):
        runs.append((python, "tfra", _ROWS, 0))
    else:
        print("  TFRA is skipped, because TFRA_PYTHON names no Python that has it.")
    ours, large, *peers = _figures(*runs)
    for tfra in peers:
        yield _times("known ids: TFRA's time, to ours", tfra, ours, "known", at_least=5)
        yield _times("new ids: TFRA's time, to ours", tfra, ours, "new", at_least=5)
    yield _times(
        "new ids that evict, to those that do not", {"": ours["evicting"]}, {"": ours["new"]}, ""
    )
    detail = f"{ours['full'] / 1e6:.0f} MB, and then {ours['streamed'] / 1e6:.0f}"
    growth = ours["streamed"] / ours["full"]
    yield Row("memory after 10× the capacity, to before", growth, "×", detail, at_most=1.1)
    for rows, figures in (_ROWS, ours), (10 * _ROWS, large):
        ratio = figures["full"] / (rows * 2 * 4 * dynamic_steps.WIDTH)
        yield Row(f"{rows:,} rows: bytes, to rows and slots", ratio, "×", at_most=1.3)
    for key in "known", "new":
        yield _times(f"{key} ids: 10M rows, to 1M", large, ours, key, at_most=1.5)


def _rmse(kind: str, seed: int) -> float:
    """Trains a small recommender in local Keras. Ids are "dynamic", "vocabulary" or "hashed"."""
    import keras
    import tensorflow as tf

    import psclient

    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    from ratings import load_ratings

    keras.utils.set_random_seed(seed)
    train, test = load_ratings(None).split()
    layers, inputs, biases, factors = keras.layers, [], [], []
    for name, count in ("user", train.user_count), ("movie", train.movie_count):
        inputs.append(ids := keras.Input((), dtype="string"))
        if kind == "vocabulary":
            ids = layers.StringLookup(vocabulary=[f"{name}{n}" for n in range(count)])(ids)
        elif kind == "hashed":
            ids = layers.Hashing(count)(ids)

        def table(width: int, start: str, rows: int = count) -> Any:
            if kind == "dynamic":
                return psclient.keras.DynamicEmbedding(width, rows, embeddings_initializer=start)
            return layers.Embedding(rows + 1, width, start)

        biases.append(table(1, "zeros")(ids))
        factors.append(layers.Dropout(0.3)(table(_FACTORS, "uniform")(ids)))
    score = layers.Add()([*biases, layers.Dot(axes=1)(factors)])
    stars = layers.Rescaling(float(train.stars.std()), float(train.stars.mean()))(score)
    model = keras.Model(inputs, stars)
    model.compile(keras.optimizers.Adagrad(0.08, initial_accumulator_value=1e-5), "mse")

    def batches(part: Any) -> tf.data.Dataset:
        names = np.char.mod("user%d", part.users), np.char.mod("movie%d", part.movies)
        return tf.data.Dataset.from_tensor_slices((names, part.stars)).batch(512).cache()

    model.fit(batches(train), epochs=_EPOCHS, shuffle=False, verbose=0)
    return model.evaluate(batches(test), verbose=0) ** 0.5


def _quality() -> Iterator[Row]:
    dynamic, vocabulary, hashed = (
        statistics.mean(_rmse(kind, seed) for seed in range(_SEEDS))
        for kind in ("dynamic", "vocabulary", "hashed")
    )
    detail = f"{dynamic:.4f} against a vocabulary's {vocabulary:.4f}; hashed {hashed:.4f}"
    yield Row("RMSE: difference × 1,000", 1e3 * abs(dynamic - vocabulary), "", detail, at_most=5)


def run(only: str) -> Iterator[Row]:
    if only in "speed":
        yield from _speed_and_memory()
    if only in "RMSE":
        yield from _quality()
