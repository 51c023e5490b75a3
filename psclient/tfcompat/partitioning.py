"""The hooks by which partitioned variables are made, trained and saved.

Covered by `tests/tfcompat/test_variables.py`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import sharded_variable
from tensorflow.python.framework import composite_tensor_gradient
from tensorflow.python.training.saving import saveable_object, saveable_object_util


class _GradientOfParts(composite_tensor_gradient.CompositeTensorGradient):
    """Tells a gradient tape to differentiate by each part, and to join the results."""

    def get_gradient_components(self, variable: Any) -> list[tf.Tensor]:
        return [part.handle for part in variable.variables]

    def replace_gradient_components(self, variable: Any, gradients: Sequence[Any]) -> Any:
        return variable.join_gradients(gradients)


class _SavedInSlices(sharded_variable.ShardedVariable):
    """A base class that lets a partitioned variable be saved from inside a Keras 3 variable.

    A *slice* is TensorFlow's word for the rows of one part in a checkpoint.
    """

    def _serialize_to_tensors(self) -> dict[str, dict[str, Any]]:
        saveables = self._gather_saveables_for_checkpoint()["VARIABLE_VALUE"]("")
        specs: list[saveable_object.SaveSpec] = [saveable.specs[0] for saveable in saveables]
        return {"VARIABLE_VALUE": {spec.slice_spec: spec for spec in specs}}

    def _restore_from_tensors(self, tensors: Mapping[str, Sequence[tf.Tensor]]) -> None:
        for part, rows in zip(self.variables, tensors["VARIABLE_VALUE"], strict=True):
            with tf.device(part.device):
                part.assign(rows, read_value=False)


class PartitionedHooks(_SavedInSlices):
    """A base class that lets a gradient tape treat a `PartitionedVariable` as one variable."""

    __composite_gradient__ = _GradientOfParts()
    # TensorFlow itself saves in whichever way it finds first among the classes.
    _gather_saveables_for_checkpoint = _SavedInSlices._gather_saveables_for_checkpoint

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
    _patch_restoring_of_slices()


def adopt_partitioned(kind: type, variable: Any) -> Any:
    """Returns `variable`, made a `kind` if it is one of TensorFlow's partitioned variables."""
    if type(variable) is sharded_variable.ShardedVariable:
        variable.__class__ = kind
    return variable


@functools.cache
def _patch_restoring_of_slices() -> None:
    """Makes `tf.train.Checkpoint` restore every part of a partitioned Keras 3 variable.

    TensorFlow saves all the slices that `_serialize_to_tensors` gives, but hands back only one.
    """
    original = saveable_object_util.TrackableSaveable.restore

    def restore(saveable: Any, restored_tensors: Sequence[Any], restored_shapes: Any) -> Any:
        if isinstance(getattr(saveable._trackable, "_value", None), _SavedInSlices):
            restored_tensors = [restored_tensors]
        return original(saveable, restored_tensors, restored_shapes)

    saveable_object_util.TrackableSaveable.restore = restore
