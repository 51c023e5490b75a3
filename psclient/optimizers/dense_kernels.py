"""TensorFlow's fused kernels, for the optimizers whose dense update they compute.

Each reads and writes a variable once, atomically. Keras's own ops would be most of a ps's work.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from psclient.optimizers.used_rows import PartUpdate

_o, _ops = keras.optimizers, tf.raw_ops
# The kernel adds Adagrad's epsilon to the root, and Keras adds it under the root. If it is at most
# this share of the accumulator's first value, the two agree to within float32's own rounding.
_NEGLIGIBLE_EPSILON = 1e-5


def dense_kernel(optimizer: Any, rate: tf.Tensor) -> Callable[[PartUpdate], object] | None:
    """Returns a function that applies a dense gradient of the type of `rate`, if there is one.

    Call this outside any `tf.device`, so that the worker works out the numbers of the step.
    """
    step, number = type(optimizer).update_step, functools.partial(tf.cast, dtype=rate.dtype)
    if step is _o.SGD.update_step and not optimizer.momentum:
        return lambda update: _ops.ResourceApplyGradientDescent(
            var=update.part.handle, alpha=rate, delta=number(update.gradient), use_locking=True
        )
    if step is _o.SGD.update_step:
        op, slots = _ops.ResourceApplyKerasMomentum, {"accum": "momentums"}
        numbers = {"momentum": optimizer.momentum, "use_nesterov": optimizer.nesterov}
    elif step is _o.Adagrad.update_step and (
        0 < optimizer.epsilon <= _NEGLIGIBLE_EPSILON * optimizer.initial_accumulator_value
    ):
        op, slots = _ops.ResourceApplyAdagradV2, {"accum": "_accumulators"}
        numbers = {
            "epsilon": optimizer.epsilon / 2 / math.sqrt(optimizer.initial_accumulator_value)
        }
    elif step is _o.Adam.update_step and not optimizer.amsgrad:
        op, slots = _ops.ResourceApplyAdam, {"m": "_momentums", "v": "_velocities"}
        count, betas = number(optimizer.iterations + 1), (optimizer.beta_1, optimizer.beta_2)
        numbers = {"epsilon": optimizer.epsilon, "beta1": betas[0], "beta2": betas[1]}
        for name, beta in zip(("beta1_power", "beta2_power"), betas, strict=True):
            numbers[name] = tf.constant(beta, rate.dtype) ** count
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
