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


def is_ordinary(optimizer: keras.Optimizer) -> bool:
    """Returns whether its weight decay is Keras's, and no method has been replaced on it."""
    replaced = vars(optimizer).keys() & {"_apply_weight_decay", "update_step"}
    return not replaced and _inherits(optimizer, "_apply_weight_decay")


def _inherits(optimizer: keras.Optimizer, *methods: str) -> bool:
    return all(getattr(type(optimizer), name) is getattr(keras.Optimizer, name) for name in methods)


def summed(gradient: Any) -> Any:
    """Returns a sparse gradient with each row once, and a dense one as it is."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    ids, places = tf.unique(gradient.indices)
    rows = tf.math.unsorted_segment_sum(gradient.values, places, tf.size(ids))
    return tf.IndexedSlices(rows, ids, gradient.dense_shape)


def applies_weight_decay(optimizer: keras.Optimizer, variable: Variable) -> bool:
    """Returns whether the optimizer applies weight decay to `variable`.

    `_use_weight_decay` is what takes `exclude_from_weight_decay` into account.
    """
    return optimizer.weight_decay is not None and optimizer._use_weight_decay(variable)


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
def make_slots_within(context: Callable[..., contextlib.AbstractContextManager[Any]]) -> None:
    """Makes every optimizer enter `context(optimizer, variable, name)` to make a slot."""
    original = keras.Optimizer.add_variable_from_reference

    def add_slot(
        optimizer: Optimizer,
        reference_variable: Variable,
        name: str | None = None,
        initializer: Initializer = "zeros",
    ) -> Any:
        with context(optimizer, reference_variable, name):
            return original(optimizer, reference_variable, name=name, initializer=initializer)

    keras.Optimizer.add_variable_from_reference = add_slot


@functools.cache
def check_only_given_rows() -> None:
    """Keeps loss scaling from making a sparse gradient dense in order to see that it is finite."""
    original = keras.optimizers.LossScaleOptimizer.check_finite

    def check_finite(optimizer: Optimizer, grads: Any) -> Any:
        return original(
            optimizer, [g.values if isinstance(g, tf.IndexedSlices) else g for g in grads]
        )

    keras.optimizers.LossScaleOptimizer.check_finite = check_finite


def taking_over(
    optimizer: keras.Optimizer,
    takes: Callable[[Variable], bool],
    clip: Callable[..., Any],
    update: Callable[..., Any],
) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which `update` does an optimizer's work for each variable it `takes`.

    Keras's `apply` calls `_clip_gradients`, then `_apply_weight_decay`, and then
    `_backend_update_step`. Here the first is `clip(original, gradients)`, and
    `update(gradients, variables, learning_rate)` stands for the other two. A subclass with its own
    form of the third keeps that, and `update` then gets one variable at a time.
    """
    own_clip, own_decay = optimizer._clip_gradients, optimizer._apply_weight_decay
    update_all, update_one = optimizer._backend_update_step, optimizer.update_step

    def split(gradients: Any, variables: Any, rate: Any) -> None:
        for function, is_taken in (update, True), (update_all, False):
            if pairs := [
                p for p in zip(gradients, variables, strict=True) if takes(p[1]) == is_taken
            ]:
                function(*map(list, zip(*pairs, strict=True)), rate)

    def choose(gradient: Any, variable: Variable, rate: Any) -> Any:
        if takes(variable):
            return update([gradient], [variable], rate)
        return update_one(gradient, variable, rate)

    inherits = _inherits(optimizer, "_backend_update_step", "_distributed_tf_update_step")
    return overridden(
        optimizer,
        _clip_gradients=lambda gradients: clip(own_clip, gradients),
        _apply_weight_decay=lambda variables: own_decay([v for v in variables if not takes(v)]),
        **({"_backend_update_step": split} if inherits else {"update_step": choose}),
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
