"""The arithmetic of the lazy optimizers, for the rows that a batch used.

Keras squares a sparse gradient before it sums the entries of a repeated id. So each rule takes both
the sum of a row's gradients and the sum of their squares, and gives Keras's own result.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import keras
import tensorflow as tf


class Rows(Protocol):
    """How a `RowRule` reads and writes the used rows of tables and slots. Its ops run on their ps.

    A *state* is named by the optimizer's list of such slots, or by `None` for the tables.
    """

    dtype: tf.DType
    sums: tf.Tensor

    @property
    def squares(self) -> tf.Tensor: ...

    def read(self, state: str | None) -> tf.Tensor: ...

    def add(self, state: str | None, change: tf.Tensor) -> None: ...

    def overwrite(self, state: str | None, value: tf.Tensor) -> None: ...


class RowRule(NamedTuple):
    """How one kind of optimizer updates rows.

    Attributes:
        apply: Takes the optimizer, the rows, and the result of `rate`.
        rate: Takes the optimizer and its learning rate, and returns the rate of this step. It runs
            on the worker.
    """

    apply: Callable[[Any, Rows, tf.Tensor], None]
    rate: Callable[[Any, tf.Tensor], tf.Tensor] = lambda optimizer, rate: rate


def _sgd(optimizer: keras.optimizers.SGD, rows: Rows, rate: tf.Tensor) -> None:
    change = -rate * rows.sums
    if optimizer.momentum:
        velocity = optimizer.momentum * rows.read("momentums") + change
        rows.overwrite("momentums", velocity)
        change = optimizer.momentum * velocity + change if optimizer.nesterov else velocity
    rows.add(None, change)


def _adagrad(optimizer: keras.optimizers.Adagrad, rows: Rows, rate: tf.Tensor) -> None:
    total = rows.read("_accumulators") + rows.squares
    rows.add("_accumulators", rows.squares)
    rows.add(None, tf.math.rsqrt(total + optimizer.epsilon) * rows.sums * -rate)


def _adam(optimizer: keras.optimizers.Adam, rows: Rows, rate: tf.Tensor) -> None:
    def average(state: str, newest: tf.Tensor, decay: float) -> tf.Tensor:
        old = rows.read(state)
        rows.add(state, change := (newest - old) * (1 - decay))
        return old + change

    mean = average("_momentums", rows.sums, optimizer.beta_1)
    variance = average("_velocities", rows.squares, optimizer.beta_2)
    if optimizer.amsgrad:
        variance = tf.maximum(rows.read("_velocity_hats"), variance)
        rows.overwrite("_velocity_hats", variance)
    rows.add(None, mean * -rate / (tf.sqrt(variance) + optimizer.epsilon))


def _adams_rate(optimizer: keras.optimizers.Adam, rate: tf.Tensor) -> tf.Tensor:
    """Returns the learning rate, corrected for the averages having started at zero."""
    number = functools.partial(tf.cast, dtype=rate.dtype)
    count = number(optimizer.iterations + 1)
    first, second = (1 - number(beta) ** count for beta in (optimizer.beta_1, optimizer.beta_2))
    return rate * tf.sqrt(second) / first


def _ftrl(optimizer: keras.optimizers.Ftrl, rows: Rows, rate: tf.Tensor) -> None:
    weights, total, linear = map(rows.read, (None, "_accumulators", "_linears"))
    before, after = (
        t**-optimizer.learning_rate_power / rate for t in (total, total + rows.squares)
    )
    shrinkage = 2 * optimizer.l2_shrinkage_regularization_strength
    change = rows.sums + (shrinkage + before - after) * weights
    rows.add("_accumulators", rows.squares)
    rows.add("_linears", change)
    linear, l1 = linear + change, optimizer.l1_regularization_strength
    curvature = after + 2 * optimizer.l2_regularization_strength + optimizer.beta / rate
    rows.overwrite(None, (tf.clip_by_value(linear, -l1, l1) - linear) / curvature)


ROW_RULES = {
    keras.optimizers.SGD.update_step: RowRule(_sgd),
    keras.optimizers.Adagrad.update_step: RowRule(_adagrad),
    keras.optimizers.Adam.update_step: RowRule(_adam, _adams_rate),
    keras.optimizers.Ftrl.update_step: RowRule(_ftrl),
}
"""The rule for each `update_step` of Keras's that has one. AdamW has Adam's."""
