"""Dense updates in few ops, for the optimizers that TensorFlow's fused kernels can compute.

Each writes a variable atomically. Keras's own ops would be most of the work of a ps.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from psclient.kinds import Optimizer
from psclient.optimizers.used_rows import PartUpdate

_o, _ops = keras.optimizers, tf.raw_ops


def dense_kernel(optimizer: Optimizer, rate: tf.Tensor) -> Callable[[PartUpdate], object] | None:
    """Returns a function that applies a dense gradient of the type of `rate`, if there is one.

    Call this outside any `tf.device`, so that the worker works out the numbers of the step.
    """
    step = type(optimizer).update_step

    def number(value: Any) -> tf.Tensor:
        return tf.cast(tf.convert_to_tensor(value, dtype_hint=rate.dtype), rate.dtype)

    if step is _o.Adagrad.update_step:
        return functools.partial(_adagrad, rate, optimizer.epsilon)
    if step is _o.SGD.update_step and not optimizer.momentum:
        return lambda update: _descend(update.part, rate, number(update.gradient))
    if step is _o.SGD.update_step:
        op, slots = _ops.ResourceApplyKerasMomentum, {"accum": "momentums"}
        numbers = {"momentum": optimizer.momentum, "use_nesterov": bool(optimizer.nesterov)}
    elif step is _o.Adam.update_step and not optimizer.amsgrad:
        op, slots = _ops.ResourceApplyAdam, {"m": "_momentums", "v": "_velocities"}
        count = number(optimizer.iterations + 1)
        first, second, epsilon = map(
            number, (optimizer.beta_1, optimizer.beta_2, optimizer.epsilon)
        )
        numbers = {"beta1": first, "beta2": second, "epsilon": epsilon}
        numbers.update(beta1_power=first**count, beta2_power=second**count)
    else:
        return None
    return lambda update: op(
        var=update.part.handle,
        grad=number(update.gradient),
        lr=rate,
        use_locking=True,
        **{argument: update.slots[state].handle for argument, state in slots.items()},
        **numbers,
    )


def fits_a_kernel(update: PartUpdate) -> bool:
    """Returns whether the gradient needs no broadcast, and the slots are beside their variable."""
    part, slots = update.part, update.slots.values()
    dense = not isinstance(update.gradient, tf.IndexedSlices)
    alike = dense and part.shape.is_compatible_with(update.gradient.shape)
    return alike and all(slot.device == part.device for slot in slots)


def _adagrad(rate: tf.Tensor, epsilon: float, update: PartUpdate) -> None:
    """Applies Adagrad. Its own kernel adds epsilon to the root, and Keras under the root."""
    gradient, total = tf.cast(update.gradient, rate.dtype), update.slots["_accumulators"]
    total.assign_add(tf.square(gradient), read_value=False)
    _descend(update.part, rate, tf.math.rsqrt(total + epsilon) * gradient)


def _descend(part: tf.Variable, rate: tf.Tensor, direction: tf.Tensor) -> None:
    _ops.ResourceApplyGradientDescent(
        var=part.handle, alpha=rate, delta=direction, use_locking=True
    )
