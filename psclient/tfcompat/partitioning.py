"""The hooks by which partitioned variables are made and trained.

Covered by `tests/tfcompat/test_variables.py`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import sharded_variable
from tensorflow.python.framework import composite_tensor_gradient, ops
from tensorflow.python.trackable.base import ShardInfo

from psclient.kinds import Variable
from psclient.tfcompat.export import ExportedWhole, patch_restoring_of_slices
from psclient.tfcompat.keras.state import pending_keras_variable
from psclient.tfcompat.resourceless import ResourcelessVariable


class _GradientOfParts(composite_tensor_gradient.CompositeTensorGradient):
    """Tells a gradient tape to differentiate by each part, and to join the results."""

    def get_gradient_components(self, variable: Variable) -> list[tf.Tensor]:
        return [part.handle for part in variable.variables]

    def replace_gradient_components(self, variable: Variable, gradients: Sequence[Any]) -> Any:
        return variable.join_gradients(gradients)


class PartitionedHooks(ExportedWhole):
    """A base class that lets a gradient tape treat a `PartitionedVariable` as one variable."""

    __composite_gradient__ = _GradientOfParts()

    @property
    def handle(self) -> PartitionedHooks:
        return self


class VariableMaker:
    """Makes variables through the strategy, either as TensorFlow would or on a chosen ps.

    Attributes:
        partitioner: The strategy's `variable_partitioner`.
    """

    def __init__(self, extended: Any, next_creator: Any) -> None:
        self.partitioner = extended._variable_partitioner
        self._extended = extended
        self._next_creator = next_creator

    def __call__(self, **options: Any) -> Any:
        """Makes the variable as TensorFlow would, which splits and places it."""
        return type(self._extended)._create_variable(self._extended, self._next_creator, **options)

    def next_tasks(self, count: int) -> list[int]:
        """Returns the indexes of the ps tasks that TensorFlow would give the next parts to."""
        extended = self._extended
        return [(extended._variable_count + n) % extended._num_ps for n in range(count)]

    def part(self, place: Any, **options: Any) -> Any:
        """Makes one unsplit variable, on the ps of the index `place` or beside that variable."""
        if not isinstance(place, int):
            return self(**{**options, "colocate_with": place})
        options.pop("per_worker_variable", None)
        create = self._extended._create_var_creator(self._next_creator, **options)
        device = f"/job:ps/task:{place}/device:CPU:0"
        with ops.colocate_with(None, ignore_existing=True), tf.device(device):
            variable = create(**options)
        self._extended._variable_count += 1
        return variable


def partitioner_of(strategy: Any) -> Any:
    """Returns the `variable_partitioner` that a strategy was made with."""
    return strategy.extended._variable_partitioner


def initial_part(initial_value: Callable[..., Any], shape: tf.TensorShape, first: int) -> Any:
    """Asks an initial value for the part of `shape` that starts at the row `first`.

    A checkpoint's deferred values take `shard_info`, and tf-keras's initializers take two other
    arguments. Returns `None` if it takes neither. One that ignores them returns the whole.
    """
    offset = (first, *[0] * (shape.rank - 1))
    try:
        takes_shard_info = "shard_info" in inspect.signature(initial_value).parameters
    except ValueError:  # it has no signature
        takes_shard_info = False
    if takes_shard_info:
        return initial_value(shard_info=ShardInfo(shape, offset))
    try:
        return initial_value(partition_shape=shape, partition_offset=offset)
    except (TypeError, ValueError):
        return None


def intercept_creation(strategy: Any, create: Callable[..., Any]) -> None:
    """Has the strategy make each variable by `create(make, **options)`.

    `make` is a `VariableMaker`. The options are those of
    `tf.Variable`, and `colocate_with` if it is to live beside another variable.
    """
    extended = strategy.extended
    original = type(extended)

    def create_variable(next_creator: Any, **options: Any) -> Any:
        if pending := pending_keras_variable(options.get("initial_value")):
            options["shape"] = pending.shape  # Keras passes it only from 3.16
        return create(VariableMaker(extended, next_creator), **options)

    def update(variable: Variable, fn: Any, args: Any, kwargs: Any, group: bool) -> Any:
        if not isinstance(variable, PartitionedHooks | ResourcelessVariable):
            return original._update(extended, variable, fn, args, kwargs, group)
        result = fn(variable, *args, **kwargs)  # it has no one device to be colocated with
        return result if group else (result,)

    extended._create_variable, extended._update = create_variable, update
    patch_restoring_of_slices()


def intercept_mutable_tables(strategy: Any, notice: Callable[[Any], None]) -> None:
    """Calls `notice` with each mutable hash table that is made in the strategy's scope."""
    extended = strategy.extended

    def create(next_creator: Any, *args: Any, **kwargs: Any) -> Any:
        table = next_creator(*args, **kwargs)
        notice(table)
        return table

    def scopes() -> list[Any]:
        kinds = "MutableHashTable", "DenseHashTable"
        ours = [ops.resource_creator_scope(kind, create) for kind in kinds]
        return [*tf.nest.flatten(type(extended)._resource_creator_scope(extended)), *ours]

    extended._resource_creator_scope = scopes


def adopt_partitioned(kind: type, variable: Variable) -> Any:
    """Returns `variable`, made a `kind` if it is one of TensorFlow's partitioned variables."""
    if type(variable) is sharded_variable.ShardedVariable:
        variable.__class__ = kind
    return variable
