"""Reads and changes functions as `FunctionDef`s, which is how their copies are made."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from psclient.tfcompat.tracing.function_definitions import call_directly
from psclient.tfcompat.tracing.op_conventions import CALL_OPS, must_stay_whole


def references_in(node: Any) -> list[Any]:
    """Returns a node's references to functions, in an order that is the same in every process."""
    attrs = [node.attr[name] for name in sorted(node.attr)]
    return [f for attr in attrs for f in (attr.func, *attr.list.func) if f.name]


def source_of(tensor: str) -> str:
    """Returns the name of the node or the argument that gives the tensor of this name."""
    return tensor.partition(":")[0]


def constant_value(tensor: str, nodes: Mapping[str, Any]) -> np.ndarray | None:
    """Returns the value of a tensor if it is a constant among `nodes`, which are by name."""
    node = nodes.get(source_of(tensor))
    if node is None or node.op != "Const":
        return None
    return tf.make_ndarray(node.attr["value"].tensor)


def attribute(value: Any) -> tf.compat.v1.AttrValue:
    """Returns an int, a dtype or a `TensorProto` as the value of an attribute."""
    if isinstance(value, tf.DType):
        return tf.compat.v1.AttrValue(type=value.as_datatype_enum)
    return tf.compat.v1.AttrValue(**{"i" if isinstance(value, int) else "tensor": value})


def declare_attributes(definition: Any, defaults: Mapping[str, Any]) -> None:
    """Gives a function attributes, which its nodes may then have as placeholders.

    The defaults are for the passes of a server that look into a function without calling it.
    """
    for name, value in defaults.items():
        kind = "int" if isinstance(value, int) else "tensor"
        definition.signature.attr.add(name=name, type=kind, default_value=attribute(value))


def redirect(caller: Any, node: Any, reference: Any, callee: Any) -> None:
    """Points a reference of `node` at the function `callee`, and passes its attributes on to it.

    `caller` is the function that has the node, if it is in one.
    """
    reference.name = callee.signature.name
    holder = reference
    if node.op in CALL_OPS and not must_stay_whole(callee):
        call_directly(caller, node, callee)
        holder = node
    for each in callee.signature.attr:
        holder.attr[each.name].placeholder = each.name


def fill_placeholders(nodes: Iterable[Any], values: Mapping[str, Any]) -> None:
    """Replaces each placeholder in `nodes` by its value."""
    for node in nodes:
        for holder in node, *references_in(node):
            for attr in holder.attr.values():
                if attr.placeholder:
                    attr.CopyFrom(attribute(values[attr.placeholder]))


def copy_of(message: Any) -> Any:
    """Returns a copy of a protocol buffer."""
    duplicate = type(message)()
    duplicate.CopyFrom(message)
    return duplicate
