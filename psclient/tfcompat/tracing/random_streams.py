"""Drawing a stretch from the middle of a seeded random tensor, without drawing what precedes it.

TensorFlow's stateless ops on a CPU use Philox, whose output is a function of a key and a counter.
They fill a tensor in groups of elements, and move the counter on by a fixed amount for each group.
See test_a_large_variable_starts_as_it_does_in_local_keras.
"""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np
import tensorflow as tf

_OPS = {
    "uniform": tf.raw_ops.StatelessRandomUniformV2,
    "normal": tf.raw_ops.StatelessRandomNormalV2,
    "truncated_normal": tf.raw_ops.StatelessTruncatedNormalV2,
}
_COUNTS_PER_TRUNCATED_ELEMENT = 64  # room for the draws that are rejected


class RandomStream:
    """The elements, in order, of the standard random tensor that Keras 3 draws for a seed.

    Args:
        distribution: "uniform", "normal" or "truncated_normal".
        seed: An integer, or a Keras `SeedGenerator`, which is advanced once.
    """

    def __init__(self, distribution: str, seed: Any, dtype: tf.DType) -> None:
        backend = importlib.import_module("keras.src.backend.tensorflow.random")
        pair = backend._cast_seed(backend.draw_seed(seed))
        key, counter = tf.raw_ops.StatelessRandomGetKeyCounter(seed=pair)
        self._key, self._counter = key.numpy(), counter.numpy()
        self._distribution = distribution
        self._dtype = dtype

    def draw(self, start: int, stop: int) -> tf.Tensor:
        """Returns the elements from `start` up to `stop`, as a vector on the current device."""
        group = 2 if self._dtype == tf.float64 else 4
        skipped, unwanted = divmod(start, group)
        if self._distribution == "truncated_normal":
            skipped *= group * _COUNTS_PER_TRUNCATED_ELEMENT
        values = _OPS[self._distribution](
            shape=np.array([stop - start + unwanted], np.int64),
            key=self._key,
            counter=self._counter + np.array([skipped, 0], np.uint64),
            alg=tf.random.Algorithm.PHILOX.value,
            dtype=self._dtype,
        )
        return values[unwanted:] if unwanted else values
