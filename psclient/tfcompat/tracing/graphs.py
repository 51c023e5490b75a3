"""Builds graphs and functions in ways that TensorFlow's public API cannot."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import func_graph, ops
from tensorflow.python.ops import handle_data_util

from psclient.kinds import ConcreteFunction

copy_handle_data = handle_data_util.copy_handle_data


def graph_that_calls(concrete: ConcreteFunction) -> tf.Graph:
    """Returns a graph that only calls `concrete`, and takes its captured tensors as inputs too."""
    graph = func_graph.FuncGraph(concrete.graph.name)
    with graph.as_default():
        for parameter in concrete.inputs:
            graph.inputs.append(tf.compat.v1.placeholder(parameter.dtype, parameter.shape))
            copy_handle_data(parameter, graph.inputs[-1])
        graph.outputs += concrete._inference_function.call_flat(*graph.inputs)
    graph.control_outputs.append(graph.get_operations()[-1])
    return graph


def graph_of(build: Callable[..., Any], specs: Sequence[tf.TensorSpec]) -> tf.Graph:
    """Returns the graph of `build`, which must have no side effects.

    Unlike a trace, it is not registered on every server. See
    `test_a_graph_can_be_built_without_registering_a_function`.
    """
    graph = func_graph.FuncGraph("piece")
    with graph.as_default():
        graph.inputs += [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in specs]
        graph.outputs += tf.nest.flatten(build(*graph.inputs))
    return graph


def enclosing_function() -> tf.Graph:
    """Returns the graph of the function that is being traced, even within a branch or a loop."""
    graph = tf.compat.v1.get_default_graph()
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return graph


def functions_of(graph: tf.Graph) -> dict[str, Any]:
    """Returns the functions that the ops of `graph` refer to, by name.

    Each has a `graph` and a `cached_definition`, which is its `FunctionDef`.
    """
    return dict(graph._functions)


def make_function(name: str, specs: Sequence[tf.TensorSpec], build: Callable[..., Any]) -> Any:
    """Makes a function that a server can run, or that an op can refer to.

    `build` takes a tensor for each of `specs`. It returns the outputs, and an op that follows every
    side effect. TensorFlow's `wrap_function` would do, but it registers the functions inside for
    good. See `test_dropped_functions_are_removed_with_the_functions_inside_them`.
    """
    graph = func_graph.FuncGraph(name)
    with graph.as_default():
        graph.inputs += [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in specs]
        graph.outputs, end = build(*graph.inputs)
    graph.control_outputs.append(end)
    return atomic_function.from_func_graph(f"{name}_psclient_{ops.uid()}", graph, {})


def add_op(
    kind: str,
    name: str,
    inputs: Sequence[tf.Tensor],
    controls: Sequence[tf.Operation],
    dtypes: Sequence[tf.DType],
    attrs: Mapping[str, Any],
    device: str,
    functions: Sequence[Any],
) -> tf.Operation:
    """Adds an op of any kind to the current graph, along with the `functions` that it refers to.

    TensorFlow leaves out a control that is also an input. But a loop or a branch starts before it
    has all its inputs, and may give an output before it ends, so every control is kept here.
    See `test_a_body_waits_for_earlier_writes_though_it_needs_none_of_their_results`.
    """
    graph = tf.compat.v1.get_default_graph()
    for function in functions:
        graph._add_function_recursive(function)
    with graph.control_dependencies(controls), graph.device(device or None):
        op = graph._create_op_internal(kind, list(inputs), dtypes, name=name, attrs=attrs)
    for control in dict.fromkeys(tensor.op for tensor in inputs if tensor.op in controls):
        op._add_control_input(control)
    return op


def replace_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    """Replaces one input of an existing op. This is the only way to close a loop's cycle."""
    op._update_input(index, tensor)
