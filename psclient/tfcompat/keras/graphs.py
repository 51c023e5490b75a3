"""The graph of a functional or sequential model, in Keras 3 and tf-keras.

Covered by `tests/checkpoints/test_features.py`.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from psclient.kinds import Layer
from psclient.tfcompat.keras.state import is_keras


class Call(NamedTuple):
    """One use of a layer or an operation in a functional model, with its symbolic tensors."""

    operation: Any
    inputs: list[Any]
    outputs: list[Any]
    other_arguments: list[Any]


class Graph(NamedTuple):
    """The symbolic tensors and the calls of a model.

    Attributes:
        calls: Each comes after those that feed it.
        keys: If the model takes a dict, the key of each input, by the id of its tensor.
    """

    inputs: list[Any]
    outputs: list[Any]
    calls: list[Call]
    keys: dict[int, str]


def graph_of(model: Any) -> Graph | None:
    """Returns the graph of a functional or sequential model, and `None` for any other layer."""
    graph = vars(model).get("_functional") or model
    if not vars(graph).get("_nodes_by_depth"):
        return None
    depths = sorted(graph._nodes_by_depth.items(), reverse=True)
    calls = [_call_at(node) for _, nodes in depths for node in nodes if not node.is_input]
    given = vars(graph).get("_inputs_struct", vars(graph).get("_nested_inputs"))
    keys = {id(each): str(key) for key, each in given.items()} if isinstance(given, Mapping) else {}
    return Graph(list(graph.inputs), list(graph.outputs), calls, keys)


def operation_kind(operation: Any) -> str:
    """Returns what an operation does, in the same word for a layer and for a function."""
    fields = vars(operation)  # tf-keras wraps functions and methods in layers
    name = fields.get("symbol") or fields.get("attr_name") or type(operation).__name__
    name = name.removeprefix("TFD")  # as `FeatureSpace` calls the layers that it joins with
    return name.rpartition(".")[2].replace("_", "").lower()


def shape_of(tensor: Any) -> tuple[int | None, ...]:
    """Returns a symbolic tensor's shape. It is empty for an unknown rank, and for a non-tensor."""
    try:
        return tuple(tensor.shape)
    except (AttributeError, TypeError, ValueError):
        return ()


def is_numbered_input(layer: Layer) -> bool:
    """Returns whether tf-keras has named an input, which it does unlike any other layer."""
    return not is_keras(layer, "Layer") and bool(re.fullmatch(r"input_\d+", layer.name))


def dtype_name(tensor: Any) -> str:
    dtype = getattr(tensor, "dtype", "")
    return str(getattr(dtype, "name", dtype))


def _call_at(node: Any) -> Call:
    if hasattr(node, "layer"):  # tf-keras
        operation, tensors, arguments = node.layer, node.keras_inputs, node._flat_arguments
    else:
        operation, tensors = node.operation, node.input_tensors
        arguments = node.arguments._flat_arguments
    others = [each for each in arguments if not any(each is tensor for tensor in tensors)]
    return Call(operation, tensors, tf.nest.flatten(node.outputs), others)
