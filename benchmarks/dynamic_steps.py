"""Times one dynamic table in one thread, and prints the figures as JSON.

It takes "psclient" or "tfra", a number of rows, and how many times that number of new ids to stream
through the full table. It has a process of its own, because TFRA needs another TensorFlow.
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

WIDTH, BATCH, STEPS = 16, 8000, 60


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

    def nanoseconds_for_new(first: int, stop: int) -> float:
        began = time.process_time()
        for start in range(first, stop, BATCH):
            step(_ids(np.arange(start, min(start + BATCH, stop))))
        return 1e9 * (time.process_time() - began) / max(1, stop - first)

    figures = {"new": nanoseconds_for_new(0, rows), "full": _resident_bytes() - before}
    batches = [*map(_ids, np.random.default_rng(0).integers(rows, size=(STEPS, BATCH)))]
    began = time.process_time()
    for batch in batches:
        step(batch)
    figures["known"] = 1e9 * (time.process_time() - began) / STEPS / BATCH
    figures["evicting"] = nanoseconds_for_new(rows, int(rows * (1 + turnovers)))
    return {**figures, "streamed": _resident_bytes() - before}


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))))
