"""The hooks by which partitioned variables are made and trained.

Covered by `tests/tfcompat/test_variables.py`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import sharded_variable
from tensorflow.python.framework import composite_tensor_gradient

from psclient.tfcompat.export import SavedInSlices, patch_restoring_of_slices


class _GradientOfParts(composite_tensor_gradient.CompositeTensorGradient):
    """Tells a gradient tape to differentiate by each part, and to join the results."""

    def get_gradient_components(self, variable: Any) -> list[tf.Tensor]:
        return [part.handle for part in variable.variables]

    def replace_gradient_components(self, variable: Any, gradients: Sequence[Any]) -> Any:
        return variable.join_gradients(gradients)


class PartitionedHooks(SavedInSlices):
    """A base class that lets a gradient tape treat a `PartitionedVariable` as one variable."""

    __composite_gradient__ = _GradientOfParts()
    # TensorFlow itself saves in whichever way it finds first among the classes.
    _gather_saveables_for_checkpoint = SavedInSlices._gather_saveables_for_checkpoint

    @property
    def handle(self) -> PartitionedHooks:
        return self


def intercept_creation(strategy: Any, create: Callable[..., Any]) -> None:
    """Has the strategy make each variable by `create(make, **options)`.

    `make(**options)` is the strategy's own way of making it. The options are those of
    `tf.Variable`, and `colocate_with` if it is to live beside another variable.
    """
    extended = strategy.extended
    original = type(extended)

    def create_variable(next_creator: Any, **options: Any) -> Any:
        make = functools.partial(original._create_variable, extended, next_creator)
        return create(make, **options)

    def update(variable: Any, fn: Any, args: Any, kwargs: Any, group: bool) -> Any:
        if not isinstance(variable, PartitionedHooks):
            return original._update(extended, variable, fn, args, kwargs, group)
        result = fn(variable, *args, **kwargs)  # it has no one device to be colocated with
        return result if group else (result,)

    extended._create_variable, extended._update = create_variable, update
    patch_restoring_of_slices()


def adopt_partitioned(kind: type, variable: Any) -> Any:
    """Returns `variable`, made a `kind` if it is one of TensorFlow's partitioned variables."""
    if type(variable) is sharded_variable.ShardedVariable:
        variable.__class__ = kind
    return variable
