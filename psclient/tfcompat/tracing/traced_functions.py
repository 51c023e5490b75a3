"""The traces of a `tf.function`: listing them, dropping them, and copying it without them."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function
from tensorflow.python.framework import auto_control_deps_utils
from tensorflow.python.util import tf_decorator

from psclient.kinds import ConcreteFunction
from psclient.tfcompat.heap import instances_of


def untraced_copy(value: Any) -> Any:
    """Returns a new `tf.function` with the options of `value`, if that is one that has been traced.

    Otherwise it returns `None`. See `test_a_traced_function_is_copied_with_its_options`.
    """
    if not isinstance(value, Function) or value._variable_creation_config is None:
        return None
    target = value.python_function
    return tf_decorator.make_decorator(target, value._clone(target), "tf.function")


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


def written_inputs(concrete: ConcreteFunction) -> set[int]:
    """Returns the index of each resource among a trace's inputs that it may write to."""
    read = auto_control_deps_utils.get_read_only_resource_input_indices_graph(concrete.graph)
    inputs = enumerate(concrete.inputs)
    return {index for index, tensor in inputs if tensor.dtype.name == "resource"} - set(read)
