"""The insides of Keras 3's optimizers, by which psclient changes how they update a variable.

Covered by `tests/keras/test_embeddings.py`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from psclient.tfcompat.keras_state import storage_of


class VariableStandIn:
    """A base class for objects that an optimizer should take for `variable`.

    A Keras optimizer finds a variable's slots by its `_unique_id`, so this copies that.
    """

    def __init__(self, variable: Any) -> None:
        self._unique_id = variable._unique_id


def has_ordinary_decay(optimizer: keras.Optimizer) -> bool:
    """Returns whether the optimizer applies weight decay as Keras's base class does.

    A subclass changes that by overriding `_apply_weight_decay`.
    """
    return type(optimizer)._apply_weight_decay is keras.Optimizer._apply_weight_decay


def adam_slots(optimizer: keras.optimizers.Adam, variable: Any) -> tuple[Any, Any]:
    """Returns the TensorFlow variables that hold Adam's momentum and velocity for `variable`.

    Adam keeps them in two private lists, in the order of `_get_variable_index`.
    """
    index = optimizer._get_variable_index(variable)
    return storage_of(optimizer._momentums[index]), storage_of(optimizer._velocities[index])


def applies_weight_decay(optimizer: keras.Optimizer, variable: Any) -> bool:
    """Returns whether the optimizer applies weight decay to `variable`.

    `_use_weight_decay` is what takes `exclude_from_weight_decay` into account.
    """
    return optimizer.weight_decay is not None and optimizer._use_weight_decay(variable)


def strategy_of_optimizer(optimizer: keras.Optimizer) -> Any:
    """Returns the strategy in whose scope the optimizer was made."""
    return optimizer._distribution_strategy


@functools.cache
def apply_within(context: Callable[[Any], contextlib.AbstractContextManager[Any]]) -> None:
    """Makes every optimizer in the process enter `context(optimizer)` while it updates."""
    original = keras.Optimizer._backend_apply_gradients

    def apply_gradients(optimizer: keras.Optimizer, *args: Any) -> None:
        with context(optimizer):
            original(optimizer, *args)

    keras.Optimizer._backend_apply_gradients = apply_gradients


def replace_clip_and_update(
    optimizer: keras.Optimizer, clip: Callable[..., Any], update: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which the optimizer clips with `clip`, and updates with `update`.

    Keras's `apply` calls `_clip_gradients`, then `_apply_weight_decay`, and then `update_step` for
    each variable. Here the first is `clip(original, gradients)`, and the second does nothing, so
    `update` must apply the decay too.
    """
    original = optimizer._clip_gradients
    return overridden(
        optimizer,
        _clip_gradients=lambda gradients: clip(original, gradients),
        _apply_weight_decay=lambda variables: None,
        update_step=update,
    )


@contextlib.contextmanager
def overridden(holder: Any, **overrides: Any) -> Iterator[None]:
    """Hides some methods of one object behind instance attributes, within the block."""
    vars(holder).update(overrides)
    try:
        yield
    finally:
        for name in overrides:
            del vars(holder)[name]
