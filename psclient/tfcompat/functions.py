"""The insides of `tf.function`: its traces, their signatures and their types."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from tensorflow.core.function import trace_type
from tensorflow.core.function.polymorphism import function_type
from tensorflow.core.function.trace_type import default_types
from tensorflow.python.eager.polymorphic_function import (
    concrete_function,
    polymorphic_function,
)
from tensorflow.python.framework import func_graph

Function = polymorphic_function.Function
ConcreteFunction = concrete_function.ConcreteFunction
specs_of = func_graph.convert_structure_to_signature
keyword_name = function_type.sanitize_arg_name


def has_one_trace(fn: Any) -> bool:
    return isinstance(fn, ConcreteFunction) or fn.input_signature is not None


def default_arguments(fn: Any) -> Mapping[str, Any]:
    return fn._default_values if isinstance(fn, Function) else {}


def parameters_of(concrete: Any) -> list[Any]:
    """The parameters, in the order in which their tensors are passed."""
    return concrete.function_type._sorted_parameters


def repeated_inputs(concrete: Any) -> set[int]:
    """Positions among the flattened arguments where a variable appears for a second time."""
    aliases = [leaf._alias_id() for leaf in concrete.function_type.flat_inputs]
    return {i for i, alias in enumerate(aliases) if alias is not None and alias in aliases[:i]}


def pair_with_type(constraint: Any, value: Any) -> list[tuple[Any, Any]] | None:
    """Pairs the parts of a container's type with those of `value`. `None` if they do not pair."""
    if isinstance(constraint, default_types.Dict):
        if isinstance(value, Mapping) and value.keys() == constraint.mapping.keys():
            return [(constraint.mapping[key], value[key]) for key in sorted(value)]
        return None
    if isinstance(constraint, default_types.Attrs) and hasattr(value, "__attrs_attrs__"):
        value = [getattr(value, field.name) for field in value.__attrs_attrs__]
        constraint = constraint.named_attributes
    if isinstance(constraint, default_types.List):
        constraint = constraint.components_tuple
    elif isinstance(constraint, default_types.NamedTuple):
        constraint = constraint.attributes
    if isinstance(constraint, default_types.Tuple) and isinstance(value, list | tuple):
        if len(value) == len(constraint.components):
            return list(zip(constraint.components, value, strict=True))
    return None


def cast_to_tensors(constraint: Any, value: Any) -> list[tf.Tensor]:
    return constraint.to_tensors(constraint.cast(value, trace_type.InternalCastContext()))


def spec_fits(spec: Any, constraint: Any) -> bool:
    return trace_type.from_value(spec).is_subtype_of(constraint)


def outputs_of(concrete: Any) -> list[tf.Tensor]:
    """Without the intermediate tensors that taking its gradient adds to its graph's outputs."""
    return concrete.outputs[: len(concrete.function_type.flat_outputs)]
