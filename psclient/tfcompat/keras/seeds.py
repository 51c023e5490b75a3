"""Patches Keras 3's `SeedGenerator`, so that each worker can get different random numbers.

It adds a named zero to each seed that the generator gives within a trace.

A generator reads its state and then advances it, so two workers can read the same state, and drop
the same units. `psclient.graphs.dataset_seeds` turns the zero into another number for each worker.
See `test_keras_dropout_differs_though_workers_read_the_same_state`.
"""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

SEED_OFFSET_NODE = "psclient_seed_offset"
"""This is part of the name of each such zero, which is a scalar int64 constant."""


@functools.cache
def add_offsets_to_seeds(seed_generator: Any) -> None:
    """Changes the class `keras.random.SeedGenerator` for the whole process."""
    original = seed_generator.next

    @functools.wraps(original)
    def next_seed(*args: Any, **options: Any) -> Any:
        seed = original(*args, **options)
        if not tf.is_symbolic_tensor(seed):
            return seed
        return seed + tf.cast(tf.constant(0, tf.int64, name=SEED_OFFSET_NODE), seed.dtype)

    seed_generator.next = next_seed
