"""Registers a function from its `FunctionDef`, and says which ops in one draw random numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import op_def_registry, ops


def draws_from_a_seed(node: Any) -> bool:
    """Returns whether a `NodeDef` is a stateful random op that has a fixed seed.

    A shuffling queue is left out, because all who share it must give it the same seed. See
    `test_stateful_random_ops_have_their_seeds_as_attributes`.
    """
    if not any(name in node.attr and node.attr[name].i for name in ("seed", "seed2")):
        return False
    definition = op_def_registry.get(node.op)
    return bool(definition and definition.is_stateful) and "Queue" not in node.op


def register_copy(original: Any, definition: Any, callees: Sequence[Any]) -> Any:
    """Registers a changed copy of the function `original`, under a new name.

    The copy is removed from the servers when it is dropped. Until then it keeps `original` and its
    `callees` registered. TensorFlow's `from_function_def` would hold the interpreter lock while it
    waits for the servers. See `test_each_worker_draws_its_own_numbers`.
    """
    definition.signature.name += f"_{ops.uid()}"
    imported = pywrap_tf_session.TF_FunctionImportFunctionDef(definition.SerializeToString())
    try:
        context.context().add_c_function(imported)
    finally:
        pywrap_tf_session.TF_DeleteFunction(imported)
    return atomic_function.AtomicFunction(
        definition.signature.name, context.context(), original.function_type, [original, *callees]
    )
