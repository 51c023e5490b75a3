"""Gives the updates by rows and parts to a step that calls an optimizer itself."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from psclient.optimizers.updates import by_rows_and_parts
from psclient.tfcompat import keras_optimizers

_lazy_by_strategy: dict[Any, bool] = {}  # has the strategy of the live client


@contextlib.contextmanager
def updating_by_rows(strategy: tf.distribute.Strategy, *, lazy: bool) -> Iterator[None]:
    """Has the strategy's optimizers update by rows and parts, in functions traced in the block."""
    keras_optimizers.apply_within(_update_context)
    _lazy_by_strategy[strategy] = lazy
    try:
        yield
    finally:
        del _lazy_by_strategy[strategy]


def _update_context(optimizer: keras.Optimizer) -> contextlib.AbstractContextManager[Any]:
    strategy = keras_optimizers.strategy_of_optimizer(optimizer)
    if (
        strategy in _lazy_by_strategy
        and strategy.num_replicas_in_sync == 1
        and tf.inside_function()
        and not optimizer.gradient_accumulation_steps
    ):
        return by_rows_and_parts(optimizer, lazy=_lazy_by_strategy[strategy])
    return contextlib.nullcontext()
