"""Reads the nodes of `GraphDef`s and `FunctionDef`s, and registers a function from the latter."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import op_def_registry, ops


def is_random(node: Any) -> bool:
    """Returns whether a `NodeDef` is a stateful random op, whose seeds are attributes.

    A shuffling queue is left out, because all who share it must give it the same seed. See
    `test_stateful_random_ops_have_their_seeds_as_attributes`.
    """
    return _is_random(node.op)


@functools.lru_cache(maxsize=4096)
def _is_random(kind: str) -> bool:
    definition = op_def_registry.get(kind)
    if not (definition and definition.is_stateful) or "Queue" in kind:
        return False
    return any(attribute.name == "seed2" for attribute in definition.attr)


def draws_from_a_seed(node: Any) -> bool:
    """Returns whether a `NodeDef` is a stateful random op that has a fixed seed."""
    seeds = (node.attr[name].i for name in ("seed", "seed2") if name in node.attr)
    return any(seeds) and is_random(node)


def caller_of(definition: FunctionDef) -> FunctionDef:
    """Returns the definition of a function with the same signature, whose one node calls it."""
    signature = definition.signature
    caller = FunctionDef(signature=signature, control_ret={"psclient_call": "psclient_call"})
    caller.signature.control_output[:] = ["psclient_call"]
    call = caller.node_def.add(name="psclient_call", op="StatefulPartitionedCall")
    call.input.extend(argument.name for argument in signature.input_arg)
    call.attr["f"].func.name = signature.name
    for name, arguments in ("Tin", signature.input_arg), ("Tout", signature.output_arg):
        call.attr[name].list.SetInParent()
        call.attr[name].list.type.extend(argument.type for argument in arguments)
    for index, output in enumerate(signature.output_arg):
        caller.ret[output.name] = f"psclient_call:output:{index}"
    return caller


def call_directly(caller: Any, node: Any, callee: Any) -> None:
    """Turns a call op in the function `caller` into a node whose op is the function `callee`.

    When TensorFlow inlines a call op, it ignores the attributes that the op gives its function.
    See `test_each_worker_draws_its_own_numbers`.
    """
    node.op = callee.signature.name
    node.ClearField("attr")
    node.attr["_lower_as_multi_device_function"].b = True
    names = {
        f"{node.name}:output:{index}": f"{node.name}:{output.name}:0"
        for index, output in enumerate(callee.signature.output_arg)
    }
    for other in caller.node_def:
        other.input[:] = [names.get(tensor, tensor) for tensor in other.input]
    for output, tensor in dict(caller.ret).items():
        caller.ret[output] = names.get(tensor, tensor)


def register_uncached(original: Any, definition: Any, as_text: Collection[int]) -> Any:
    """Registers a function that no server keeps a kernel of. It returns its output in an optional.

    A server keeps a kernel for each set of attributes that a function is called with, for good, and
    with it the state of each random op. It makes an exception for what looks like a dataset op, by
    its name and its one variant output. See `test_a_worker_does_not_grow_with_each_opening`.

    Args:
        as_text: The indexes of the handles that it takes serialized. The handle of a variable would
            put a piece of the function on its ps, and such a function is never freed.
    """
    for index in as_text:
        argument = definition.signature.input_arg[index]
        parse = definition.node_def.add(name=f"psclient_parse_{index}", op="ParseTensor")
        parse.attr["out_type"].type = argument.type
        for node in definition.node_def:
            parsed = f"{parse.name}:output:0"
            node.input[:] = [parsed if name == argument.name else name for name in node.input]
        parse.input.append(argument.name)
        argument.CopyFrom(type(argument)(name=argument.name, type=tf.string.as_datatype_enum))
    (output,) = definition.signature.output_arg
    wrap = definition.node_def.add(name="psclient_optional", op="OptionalFromValue")
    wrap.device = "/device:CPU:0"
    wrap.input.append(definition.ret[output.name])
    wrap.attr["Toutput_types"].list.type.append(output.type)
    definition.ret[output.name] = f"{wrap.name}:optional:0"
    output.CopyFrom(type(output)(name=output.name, type=tf.variant.as_datatype_enum))
    return register_copy(original, definition, [], suffix="Dataset")


def register_copy(original: Any, definition: Any, callees: Sequence[Any], suffix: str = "") -> Any:
    """Registers a changed copy of the function `original`, under a new name.

    The copy is removed from the servers when it is dropped. Until then it keeps `original` and its
    `callees` registered. TensorFlow's `from_function_def` would hold the interpreter lock while it
    waits for the servers. See `test_each_worker_draws_its_own_numbers`.
    """
    definition.signature.name += f"_{ops.uid()}{suffix}"
    imported = pywrap_tf_session.TF_FunctionImportFunctionDef(definition.SerializeToString())
    try:
        context.context().add_c_function(imported)
    finally:
        pywrap_tf_session.TF_DeleteFunction(imported)
    return atomic_function.AtomicFunction(
        definition.signature.name, context.context(), original.function_type, [original, *callees]
    )


def bodies_of(graph: Any) -> list[Any]:
    """Returns the graph's own nodes, and then those of each function in its library."""
    return [graph.node, *(function.node_def for function in graph.library.function)]


def nodes_of(graph: Any) -> list[Any]:
    """Returns every node, at any depth."""
    return [node for body in bodies_of(graph) for node in body]
