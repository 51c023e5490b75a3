"""Patches Keras's optimizers, so that a custom training step updates by rows and by parts."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from psclient.kinds import Variable
from psclient.optimizers.dynamic_rows import check_optimizer
from psclient.optimizers.updates import by_rows_and_parts
from psclient.tfcompat.keras import optimizers as keras_optimizers
from psclient.tfcompat.keras.state import storage_of
from psclient.variables.dynamic.table import DynamicTable, table_of

_lazy_by_strategy: dict[Any, bool] = {}  # has the strategy of the live client


def watch_optimizers() -> None:
    """Has each optimizer in the process update by rows and parts wherever that is called for."""
    keras_optimizers.apply_within(_update_context)
    keras_optimizers.make_slots_outside_traces()
    keras_optimizers.fill_slots_in_place(_dynamic_table)


@contextlib.contextmanager
def updating_by_rows(strategy: tf.distribute.Strategy, *, lazy: bool) -> Iterator[None]:
    """Has the strategy's optimizers update by rows and parts, in functions traced in the block."""
    watch_optimizers()
    _lazy_by_strategy[strategy] = lazy
    try:
        yield
    finally:
        del _lazy_by_strategy[strategy]


def _dynamic_table(variable: Variable) -> DynamicTable | None:
    return table_of(storage_of(variable))


def _update_context(
    optimizer: keras.Optimizer, variables: Sequence[Variable]
) -> contextlib.AbstractContextManager[Any]:
    strategy = keras_optimizers.strategy_of_optimizer(optimizer)
    table = next(filter(None, map(_dynamic_table, variables)), None)
    if table:
        usable = keras_optimizers.is_ordinary(optimizer) or keras_optimizers.is_replaced(optimizer)
        check_optimizer(optimizer, table, usable)
    if table or (
        strategy in _lazy_by_strategy
        and strategy.num_replicas_in_sync == 1
        and tf.inside_function()
        and not optimizer.gradient_accumulation_steps
    ):
        return by_rows_and_parts(optimizer, lazy=_lazy_by_strategy.get(strategy, False))
    return contextlib.nullcontext()
