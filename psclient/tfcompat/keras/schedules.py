"""Letting an optimizer's learning-rate schedule start at a later step, in Keras 3 and tf-keras.

Covered by `tests/checkpoints/test_schedules.py`.
"""

from __future__ import annotations

import copy
import functools
from typing import Any

import tensorflow as tf

from psclient.kinds import Optimizer
from psclient.tfcompat.keras.state import is_optimizer

_START = "_psclient_start"


def schedule_start(optimizer: Optimizer) -> int | None:
    """Returns the step count at which a schedule begins, or `None` if there is no schedule."""
    schedule = _schedule_of(optimizer)
    return None if schedule is None else getattr(schedule, _START, 0)


def step_count(optimizer: Optimizer) -> int:
    """Returns the count that an optimizer gives its schedule. It includes accumulated steps."""
    count = optimizer.iterations
    return int(vars(optimizer).get("_iterations", count).numpy())


def start_schedule_at(optimizer: Optimizer, start: int) -> None:
    """Has an optimizer give its schedule the number of steps since `start`.

    It gets a copy of the schedule, which another optimizer may share. The count itself stays, since
    Adam's correction depends on it.
    """
    schedule = copy.copy(_schedule_of(optimizer))
    if not hasattr(schedule, _START):
        schedule.__class__ = _starting_later(schedule.__class__)
    setattr(schedule, _START, start)
    if hasattr(optimizer, "_hyper"):  # the optimizers that came before Keras 2.11
        optimizer._hyper["learning_rate"] = schedule
    else:
        optimizer._learning_rate = schedule


def _schedule_of(optimizer: Optimizer) -> Any:
    if not is_optimizer(optimizer):
        return None
    fields = vars(optimizer)
    rate = fields.get("_learning_rate", fields.get("_hyper", {}).get("learning_rate"))
    return (
        rate if "LearningRateSchedule" in [kind.__name__ for kind in type(rate).__mro__] else None
    )


@functools.cache
def _starting_later(kind: Any) -> type:
    """Returns a subclass that passes for `kind`, so that a `.keras` file needs no psclient."""

    def call(schedule: Any, step: Any) -> Any:
        step = tf.convert_to_tensor(step)
        since = tf.maximum(step - tf.cast(getattr(schedule, _START, 0), step.dtype), 0)
        return kind.__call__(schedule, since)

    members = {
        "__call__": call,
        "__class__": property(lambda _: kind),
        "__reduce_ex__": lambda schedule, _: (_blank, (kind,), vars(schedule)),
    }
    return type(kind)(kind.__name__, (kind,), members)


def _blank(kind: Any) -> Any:
    """Returns an object for `pickle` or `copy` to fill, which could not find its class by name."""
    return object.__new__(_starting_later(kind))
