"""The insides of `tf.function`: its traces, their parameters and the types of those.

A *constraint* is TensorFlow's record of the values that one parameter of a trace accepts.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.core.function import trace_type
from tensorflow.core.function.polymorphism import function_type
from tensorflow.core.function.trace_type import default_types
from tensorflow.python.eager.polymorphic_function import (
    concrete_function,
    function_context,
    polymorphic_function,
)
from tensorflow.python.framework import auto_control_deps_utils, func_graph
from tensorflow.python.util import tf_decorator

from psclient.tfcompat.heap import instances_of

Function = polymorphic_function.Function
ConcreteFunction = concrete_function.ConcreteFunction
# Replaces each tensor in a structure with its spec.
specs_of = func_graph.convert_structure_to_signature
# Returns the name that a keyword argument has in a trace, where it must be an identifier.
keyword_name = function_type.sanitize_arg_name


def has_one_trace(fn: Any) -> bool:
    """Returns whether `fn` runs the same trace whatever its arguments are."""
    return isinstance(fn, ConcreteFunction) or fn.input_signature is not None


def default_arguments(fn: Any) -> Mapping[str, Any]:
    """Returns the default values of a `tf.function`'s parameters, by name."""
    return fn._default_values if isinstance(fn, Function) else {}


def parameters_of(concrete: Any) -> list[Any]:
    """Returns the parameters of a trace, in the order in which their tensors are passed."""
    return concrete.function_type._sorted_parameters


def repeated_inputs(concrete: Any) -> set[int]:
    """Returns the indexes of the flattened arguments that repeat an earlier variable.

    A trace takes each variable only once. See `test_a_repeated_variable_is_passed_once`.
    """
    aliases = [leaf._alias_id() for leaf in concrete.function_type.flat_inputs]
    return {i for i, alias in enumerate(aliases) if alias is not None and alias in aliases[:i]}


def pair_with_type(constraint: Any, value: Any) -> list[tuple[Any, Any]] | None:
    """Pairs each item of the container `value` with its own constraint.

    Returns `None` if `constraint` is not for a container, or is for one with other items.
    """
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
    """Converts `value` to the tensors that a parameter with this constraint takes."""
    return constraint.to_tensors(constraint.cast(value, trace_type.InternalCastContext()))


def spec_fits(spec: Any, constraint: Any) -> bool:
    """Returns whether a parameter with this constraint accepts every value of `spec`."""
    return trace_type.from_value(spec).is_subtype_of(constraint)


def outputs_of(concrete: Any) -> list[tf.Tensor]:
    """Returns the graph tensors that a trace gives to its caller.

    Taking a function's gradient adds intermediate tensors to its graph's outputs, and those are
    left out. See `test_a_gradient_adds_outputs_that_are_left_out`.
    """
    return concrete.outputs[: len(concrete.function_type.flat_outputs)]


def untraced_copy(value: Any) -> Any:
    """Returns a new `tf.function` with the options of `value`, if that is one that has been traced.

    Otherwise it returns `None`. See `test_a_traced_function_is_copied_with_its_options`.
    """
    if not isinstance(value, Function) or value._variable_creation_config is None:
        return None
    target = value.python_function
    return tf_decorator.make_decorator(target, value._clone(target), "tf.function")


@functools.cache
def key_traces_by(current: Callable[[], object]) -> None:
    """Makes each `tf.function` keep a trace of its own for each `current()` that is not `None`."""
    original = function_context.make_function_context

    def make_function_context(*args: Any, **options: Any) -> Any:
        key, extra = original(*args, **options), current()
        return key if extra is None else key._replace(context=(key.context, extra))

    function_context.make_function_context = make_function_context


def traces_of(function: Any) -> list[Any]:
    """Returns the concrete functions that a `tf.function` has made."""
    cache = vars(function).get("_function_cache")
    return list(cache.values()) if cache is not None else []


def drop_traces_that_capture(tensors: Collection[Any]) -> None:
    """Has each `tf.function` that has captured any of `tensors` traced again at its next call.

    See `test_a_function_that_was_traced_before_the_restore_uses_what_was_loaded`.
    """
    wanted = set(map(id, tensors))
    for function in instances_of(Function):
        graphs = [trace.graph for trace in traces_of(function)]
        if any(id(tensor) in wanted for graph in graphs for tensor in graph.external_captures):
            function._function_cache.clear()


def written_inputs(concrete: Any) -> set[int]:
    """Returns the index of each resource among a trace's inputs that it may write to."""
    read = auto_control_deps_utils.get_read_only_resource_input_indices_graph(concrete.graph)
    inputs = enumerate(concrete.inputs)
    return {index for index, tensor in inputs if tensor.dtype.name == "resource"} - set(read)
