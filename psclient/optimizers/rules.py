"""Which of the store's rules does what a Keras optimizer does, with which slots and settings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras

from psclient.kinds import Optimizer
from psclient.optimizers.rowwise_adagrad import RowwiseAdagrad
from psclient.store import specs
from psclient.tfcompat.keras.optimizers import is_ordinary


class Rule(NamedTuple):
    """A rule of the store.

    Attributes:
        slots: The names of the optimizer's lists of slots, in the order that `specs` gives.
        settings: Its own numbers, in that order too.
    """

    number: int
    slots: Sequence[str] = ()
    settings: Sequence[Any] = ()


def rule_of(optimizer: Optimizer) -> Rule | None:
    """Returns an optimizer's rule, or `None` if only its own Python can tell what it does."""
    step, built_in = type(optimizer).update_step, keras.optimizers
    if not is_ordinary(optimizer):
        return None
    if step is built_in.SGD.update_step:
        if not optimizer.momentum:
            return Rule(specs.SGD)
        return Rule(specs.MOMENTUM, ["momentums"], [optimizer.momentum, bool(optimizer.nesterov)])
    if step is built_in.Adagrad.update_step:
        return Rule(specs.ADAGRAD, ["_accumulators"], [optimizer.epsilon])
    if step is RowwiseAdagrad.update_step:
        return Rule(specs.ROWWISE, ["_accumulators"], [optimizer.epsilon])
    if step is built_in.Adam.update_step:  # AdamW has it too
        slots = ["_momentums", "_velocities", *["_velocity_hats"] * bool(optimizer.amsgrad)]
        settings = optimizer.beta_1, optimizer.beta_2, optimizer.epsilon
        return Rule(specs.AMSGRAD if optimizer.amsgrad else specs.ADAM, slots, settings)
    if step is built_in.RMSprop.update_step:
        has_momentum, is_centered = optimizer.momentum > 0, bool(optimizer.centered)
        return Rule(
            specs.RMS_RULES[2 * has_momentum + is_centered],
            ["_velocities", *["_momentums"] * has_momentum, *["_average_gradients"] * is_centered],
            [optimizer.momentum, optimizer.rho, optimizer.epsilon],
        )
    if step is built_in.Ftrl.update_step:
        strengths = [
            getattr(optimizer, f"{name}_regularization_strength")
            for name in ("l1", "l2", "l2_shrinkage")
        ]
        return Rule(
            specs.FTRL,
            ["_accumulators", "_linears"],
            [optimizer.learning_rate_power, *strengths, optimizer.beta],
        )
    return None
