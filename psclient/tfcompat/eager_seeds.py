"""Lets one thread change the seeds of the random ops and the datasets that it runs eagerly.

See `test_a_resource_and_a_plain_callable_draw_their_own_numbers`.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.data.util import random_seed as data_seed
from tensorflow.python.framework import random_seed

from psclient.tfcompat.attributes import attributes_set


class SeedChanges(NamedTuple):
    """What to do with each seed.

    Attributes:
        of_op: Takes the two seeds of an op, and returns those to use.
        of_dataset: Takes a dataset that is about to be read, and returns the one to read. Only then
            is it known what relies on its order.
    """

    of_op: Callable[[int, int], tuple[int, int]]
    of_dataset: Callable[[tf.data.Dataset], tf.data.Dataset]


class _ThreadState(threading.local):
    changes: SeedChanges | None = None


_state = _ThreadState()


def seeds_changed_by(changes: SeedChanges | None) -> contextlib.AbstractContextManager[None]:
    """Applies `changes` in this thread, in place of any others, until the block ends."""
    if changes:
        _install()
    return attributes_set(_state, changes=changes)


@functools.cache
def _install() -> None:
    op_seeds, dataset_seeds = random_seed.get_seed, data_seed.get_seed
    iterate = tf.data.Dataset.__iter__

    def get_op_seeds(op_seed: Any) -> Any:
        seeds, changes = op_seeds(op_seed), _state.changes
        if changes and seeds[0] is not None and tf.executing_eagerly():
            return changes.of_op(*map(int, seeds))
        return seeds

    def get_dataset_seeds(seed: Any) -> Any:
        with seeds_changed_by(None):
            return dataset_seeds(seed)

    @functools.wraps(iterate)
    def get_iterator(dataset: tf.data.Dataset) -> Any:
        changes = _state.changes
        return iterate(
            changes.of_dataset(dataset) if changes and tf.executing_eagerly() else dataset
        )

    random_seed.get_seed, data_seed.get_seed = get_op_seeds, get_dataset_seeds
    tf.data.Dataset.__iter__ = get_iterator
