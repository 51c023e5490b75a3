"""Times one dynamic table in one thread, and prints the figures as JSON.

It takes "psclient" or "tfra", a number of rows, and how many times that number of new ids to stream
through the full table. It has a process of its own, because TFRA needs another TensorFlow. So that
several can take turns, it often prints `PAUSED` and reads a line.
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

WIDTH, BATCH, STEPS, TURNS = 16, 8000, 300, 10
PAUSED = "paused"


def _layer_and_optimizer(kind: str, rows: int) -> tuple[Any, Any]:
    if kind == "tfra":
        import tensorflow as tf
        from tensorflow_recommenders_addons import dynamic_embedding

        adagrad = tf.keras.optimizers.legacy.Adagrad(0.01)
        layer = dynamic_embedding.keras.layers.Embedding(WIDTH, name=f"table_{rows}")
        return layer, dynamic_embedding.DynamicEmbeddingOptimizer(adagrad)
    import keras

    import psclient

    return psclient.keras.DynamicEmbedding(WIDTH, rows), keras.optimizers.Adagrad(0.01)


def _step(kind: str, rows: int) -> Callable[[Any], None]:
    import tensorflow as tf

    layer, optimizer = _layer_and_optimizer(kind, rows)
    options = {} if kind == "tfra" else {"training": True}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int64)])
    def step(ids: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(layer(ids, **options)))
        weights = layer.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    step(_ids(np.arange(10)))
    return step


def _ids(numbers: np.ndarray) -> np.ndarray:
    """Returns a different id, from all over int64, for each number."""
    return numbers.astype(np.int64) * 6364136223846793005 + 1


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def main(kind: str, rows: int, turnovers: float) -> dict[str, float]:
    if kind == "tfra":
        os.environ["TF_USE_LEGACY_KERAS"] = "1"
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(1)
    _step(kind, 100)  # so that what TensorFlow sets up once is not counted
    before, step = _resident_bytes(), _step(kind, rows)

    def nanoseconds(batches: Sequence[Any], numbers_of: Callable[[Any], np.ndarray]) -> float:
        seconds = count = 0.0
        for turn in np.array_split(np.arange(len(batches)), TURNS):
            input(f"{PAUSED}\n")
            for ids in (_ids(numbers_of(batches[number])) for number in turn):
                began = time.process_time()
                step(ids)
                seconds, count = seconds + time.process_time() - began, count + len(ids)
        return 1e9 * seconds / max(1, count)

    def new(start: int) -> np.ndarray:
        return np.arange(start, start + BATCH)

    figures = {"new": nanoseconds(range(0, rows, BATCH), new), "full": _resident_bytes() - before}
    random = np.random.default_rng(0)
    figures["known"] = nanoseconds(range(STEPS), lambda _: random.integers(rows, size=BATCH))
    figures["evicting"] = nanoseconds(range(rows, int(rows * (1 + turnovers)), BATCH), new)
    return {**figures, "streamed": _resident_bytes() - before}


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))))
