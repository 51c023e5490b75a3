"""The insides of TensorFlow's variables and lookup tables.

Covered by `tests/tfcompat/test_variables.py`.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import ps_values, sharded_variable
from tensorflow.python.ops import resource_variable_ops
from tensorflow.python.trackable import resource

from psclient.kinds import Trackable, Variable
from psclient.tfcompat.eager import EagerTensor
from psclient.tfcompat.heap import instances_of
from psclient.tfcompat.resourceless import ExportedResource, ResourcelessVariable

ANONYMOUS_NAME = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"
"""An op that makes a handle names a new resource each time that it runs with this `shared_name`."""


def find_handle_owners(strategy: Any) -> list[Any]:
    """Searches the heap for the variables and lookup tables that have an eager handle.

    Variables of other strategies are left out: touching one of a former cluster can segfault.
    """
    kinds = resource_variable_ops.BaseResourceVariable, resource.CapturableResource
    return [
        owner
        for owner in instances_of(kinds)
        if strategy_of(owner) in (None, strategy)
        and isinstance(handle_of(owner), EagerTensor)
        and not isinstance(owner, ResourcelessVariable | ExportedResource)
        and not isinstance(owner, resource_variable_ops._UnreadVariable)  # what `assign` returns
    ]


def strategy_of(owner: Any) -> Any:
    """Returns the strategy that made a variable, or `None`."""
    return vars(owner).get("_distribute_strategy")


def handle_of(owner: Any) -> Any:
    """Returns the handle of a variable or a lookup table, and does not make one if it has none."""
    return vars(owner).get("_handle", vars(owner).get("_resource_handle_value"))


def serial_number(tensor: Any = None) -> int:
    """Returns a number that is higher for each later eager tensor, or else that of a new one."""
    return (tf.constant(0) if tensor is None else tensor)._id


def unwrap_variable(variable: Variable) -> Any:
    """Returns the real variable inside the strategy's wrappers."""
    while isinstance(variable, ps_values.AggregatingVariable | ps_values.CachingVariable):
        variable = variable._v
    return variable


def parts_of(variable: Variable) -> list[tf.Variable]:
    """Returns the parts of a partitioned variable, and an empty list for anything else."""
    return (
        list(variable.variables) if isinstance(variable, sharded_variable.ShardedVariable) else []
    )


def is_plain_variable(thing: Trackable) -> bool:
    """Returns whether a variable's value is simply what its handle, or those of its parts, hold."""
    return all(
        isinstance(part, resource_variable_ops.BaseResourceVariable)
        and isinstance(handle_of(part), EagerTensor)
        for part in map(unwrap_variable, parts_of(thing) or [thing])
    )


def create_table_handle(table: Any) -> tf.Tensor:
    """Makes a new, empty resource for a lookup table. The table keeps its old handle."""
    return table._create_resource()


def initialize_table(table: Any) -> None:
    """Fills a lookup table from its initializer, if it has one."""
    table._initialize()
