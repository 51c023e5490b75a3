"""The insides of TensorFlow's variables, partitioned variables and lookup tables."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import ps_values, sharded_variable
from tensorflow.python.framework import composite_tensor_gradient
from tensorflow.python.ops import handle_data_util, resource_variable_ops
from tensorflow.python.trackable import resource
from tensorflow.python.training.saving import saveable_object, saveable_object_util

from psclient.tfcompat.eager import EagerTensor
from psclient.tfcompat.heap import instances_of

copy_handle_data = handle_data_util.copy_handle_data

# A resource op with this `shared_name` names a new resource each time that it runs.
ANONYMOUS_NAME = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"


def resource_holders(strategy: Any) -> list[tuple[Any, tf.Tensor]]:
    """Each live variable, table or other resource that has an eager handle, with that handle.

    Variables of other strategies are left out: touching one of a former cluster can segfault.
    """
    kinds = resource_variable_ops.BaseResourceVariable, resource.CapturableResource
    found = [
        (holder, vars(holder).get("_handle", vars(holder).get("_resource_handle_value")))
        for holder in instances_of(kinds)
        if vars(holder).get("_distribute_strategy") in (None, strategy)
    ]
    return [(holder, handle) for holder, handle in found if isinstance(handle, EagerTensor)]


def unwrap_variable(variable: Any) -> Any:
    """The real variable, inside the strategy's wrappers."""
    while isinstance(variable, ps_values.AggregatingVariable | ps_values.CachingVariable):
        variable = variable._v
    return variable


def parts_of(variable: Any) -> list[tf.Variable]:
    """The parts of a variable that a partitioner has split. None, for anything else."""
    return (
        list(variable.variables) if isinstance(variable, sharded_variable.ShardedVariable) else []
    )


class _GradientOfParts(composite_tensor_gradient.CompositeTensorGradient):
    def get_gradient_components(self, variable: Any) -> list[tf.Tensor]:
        return [part.handle for part in variable.variables]

    def replace_gradient_components(self, variable: Any, gradients: Sequence[Any]) -> Any:
        return variable.join_gradients(gradients)


class _SavedInSlices(sharded_variable.ShardedVariable):
    """The way of saving that a Keras 3 variable asks of the one that it wraps."""

    def _serialize_to_tensors(self) -> dict[str, dict[str, Any]]:
        saveables = self._gather_saveables_for_checkpoint()["VARIABLE_VALUE"]("")
        specs: list[saveable_object.SaveSpec] = [saveable.specs[0] for saveable in saveables]
        return {"VARIABLE_VALUE": {spec.slice_spec: spec for spec in specs}}

    def _restore_from_tensors(self, tensors: Mapping[str, Sequence[tf.Tensor]]) -> None:
        for part, rows in zip(self.variables, tensors["VARIABLE_VALUE"], strict=True):
            with tf.device(part.device):
                part.assign(rows, read_value=False)


class ShardedHooks(_SavedInSlices):
    """Lets a gradient tape take a partitioned variable as one source."""

    __composite_gradient__ = _GradientOfParts()
    # TensorFlow itself saves in whichever way it finds first among the classes.
    _gather_saveables_for_checkpoint = _SavedInSlices._gather_saveables_for_checkpoint

    @property
    def handle(self) -> ShardedHooks:
        return self


def partition_as(kind: Any, strategy: Any, made: Callable[[Any], None]) -> None:
    """Makes the strategy's partitioned variables instances of `kind`, a `ShardedHooks`.

    Args:
        made: Is shown every variable that the strategy makes.
    """
    extended = strategy.extended
    original = type(extended)

    def create(next_creator: Any, **options: Any) -> Any:
        make = functools.partial(original._create_variable, extended, next_creator)
        if isinstance(options.get("colocate_with"), kind):
            variable = options["colocate_with"].create_alike(make, **options)
        else:
            variable = adopt_partitioned(kind, make(**options))
        made(variable)
        return variable

    def update(variable: Any, fn: Any, args: Any, kwargs: Any, group: bool) -> Any:
        if not isinstance(variable, kind):
            return original._update(extended, variable, fn, args, kwargs, group)
        result = fn(variable, *args, **kwargs)  # it has no one device to be colocated with
        return result if group else (result,)

    extended._create_variable, extended._update = create, update
    _restore_every_slice()


@functools.cache
def _restore_every_slice() -> None:
    """TensorFlow saves all the slices that `_serialize_to_tensors` gives, but hands back one."""
    original = saveable_object_util.TrackableSaveable.restore

    def restore(saveable: Any, restored_tensors: Sequence[Any], restored_shapes: Any) -> Any:
        if isinstance(getattr(saveable._trackable, "_value", None), _SavedInSlices):
            restored_tensors = [restored_tensors]
        return original(saveable, restored_tensors, restored_shapes)

    saveable_object_util.TrackableSaveable.restore = restore


def adopt_partitioned(kind: type, variable: Any) -> Any:
    if type(variable) is sharded_variable.ShardedVariable:
        variable.__class__ = kind
    return variable


def create_resource(holder: Any) -> tf.Tensor:
    return holder._create_resource()


def initialize_resource(holder: Any) -> None:
    holder._initialize()
