"""The insides of Keras 3's optimizers, by which psclient changes how they update a variable.

Covered by `tests/keras/test_embeddings.py`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from psclient.kinds import Initializer, Optimizer, Variable


class PartStandIn:
    """One part of a variable, which an optimizer takes for the variable itself.

    A Keras optimizer finds a variable's slots by its `_unique_id`, so this has that of the whole.
    """

    def __init__(self, variable: Variable, part: tf.Variable) -> None:
        self._unique_id, self._part = variable._unique_id, part
        self.dtype, self.shape = part.dtype, part.shape
        self.assign, self.scatter_update = part.assign, part.scatter_update
        self.assign_add, self.scatter_add = part.assign_add, part.scatter_add
        self.assign_sub, self.scatter_sub = part.assign_sub, part.scatter_sub

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(self._part, dtype)


def is_ordinary(optimizer: keras.Optimizer) -> bool:
    """Returns whether its weight decay is Keras's, and no method has been replaced on it."""
    replaced = vars(optimizer).keys() & {"_apply_weight_decay", "update_step"}
    return not replaced and _inherits(optimizer, "_apply_weight_decay")


def is_replaced(optimizer: keras.Optimizer) -> bool:
    """Returns whether the optimizer is within `replace_clip_and_update`."""
    return "_clip_gradients" in vars(optimizer)


def _inherits(optimizer: keras.Optimizer, *methods: str) -> bool:
    return all(getattr(type(optimizer), name) is getattr(keras.Optimizer, name) for name in methods)


def applies_weight_decay(optimizer: keras.Optimizer, variable: Variable) -> bool:
    """Returns whether the optimizer applies weight decay to `variable`.

    `_use_weight_decay` is what takes `exclude_from_weight_decay` into account.
    """
    return optimizer.weight_decay is not None and optimizer._use_weight_decay(variable)


def strategy_of_optimizer(optimizer: keras.Optimizer) -> Any:
    """Returns the strategy in whose scope the optimizer was made."""
    return optimizer._distribution_strategy


@functools.cache
def apply_within(context: Callable[..., contextlib.AbstractContextManager[Any]]) -> None:
    """Makes every optimizer in the process enter `context(optimizer, variables)` to update."""
    original = keras.Optimizer._backend_apply_gradients

    def apply_gradients(optimizer: keras.Optimizer, gradients: Any, variables: Variable) -> None:
        with context(optimizer, variables):
            original(optimizer, gradients, variables)

    keras.Optimizer._backend_apply_gradients = apply_gradients


@functools.cache
def make_slots_outside_traces() -> None:
    """Makes every optimizer create its variables eagerly, as Keras itself does from 3.16.

    A slot that is made within a trace would be on the client, and not beside its variable.
    See `test_a_model_and_its_slots_can_be_made_in_the_first_step`.
    """
    original = keras.Optimizer.add_variable

    @functools.wraps(original)
    def add_variable(*args: Any, **options: Any) -> Any:
        with tf.init_scope():
            return original(*args, **options)

    keras.Optimizer.add_variable = add_variable


@functools.cache
def fill_slots_in_place(applies_to: Callable[[Any], object]) -> None:
    """Makes a local optimizer fill the constant slots of some variables with no temporary copy.

    Keras multiplies a tensor of ones, and TensorFlow's allocator then keeps that tensor's memory.
    """
    original = keras.Optimizer.add_variable_from_reference

    def add_slot(
        optimizer: Optimizer,
        reference_variable: Any,
        name: Any = None,
        initializer: Initializer = "zeros",
    ) -> Any:
        is_constant = type(initializer) is keras.initializers.Constant
        if is_constant and applies_to(reference_variable) and not tf.distribute.has_strategy():
            value = initializer.value

            def initializer(shape: Any, dtype: Any) -> tf.Tensor:
                return tf.fill(shape, tf.cast(value, dtype))

        return original(optimizer, reference_variable, name=name, initializer=initializer)

    keras.Optimizer.add_variable_from_reference = add_slot


def replace_clip_and_update(
    optimizer: keras.Optimizer, clip: Callable[..., Any], update: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which the optimizer clips with `clip`, and updates with `update`.

    Keras's `apply` calls `_clip_gradients`, then `_apply_weight_decay`, and then
    `_backend_update_step`. Here the first is `clip(original, gradients)`, and the second does
    nothing, so `update(gradients, variables, learning_rate)` must apply the decay too. A subclass
    with its own form of the third keeps that, and `update` then gets one variable at a time.
    """
    original, updates = optimizer._clip_gradients, {"_backend_update_step": update}
    if not _inherits(optimizer, "_backend_update_step", "_distributed_tf_update_step"):
        updates = {"update_step": lambda gradient, v, rate: update([gradient], [v], rate)}
    return overridden(
        optimizer,
        _clip_gradients=lambda gradients: clip(original, gradients),
        _apply_weight_decay=lambda variables: None,
        **updates,
    )


@contextlib.contextmanager
def overridden(holder: Any, **overrides: Any) -> Iterator[None]:
    """Hides some methods of one object behind instance attributes, within the block."""
    hidden = {name: vars(holder)[name] for name in overrides if name in vars(holder)}
    vars(holder).update(overrides)
    try:
        yield
    finally:
        for name in overrides:
            del vars(holder)[name]
        vars(holder).update(hidden)
