"""Gives each worker its own numbers from the stateful random ops that have a fixed seed.

A seed is part of the graph, and every worker runs the same graph, so all would draw the same
numbers. So a function with such ops gets one copy, in which their seed is an attribute that each
call sets to its worker's *stream*. A server fills that in when it first runs the copy, so any
number of workers share it, and a step costs no more. The seeds of Keras 3's generators get an
offset in the same way.

Ops that had equal seeds still draw equal numbers on one worker, as paired shuffles need. The
functions of a dataset are left to `psclient.graphs.dataset_seeds`.
"""

from __future__ import annotations

import functools
import hashlib
from typing import Any

import tensorflow as tf

from psclient.graphs import definitions
from psclient.graphs.dataflow import Dataflow
from psclient.tfcompat.keras.seeds import SEED_OFFSET_NODE
from psclient.tfcompat.tracing.dataset_ops import is_dataset_op
from psclient.tfcompat.tracing.function_definitions import draws_from_a_seed, register_copy
from psclient.tfcompat.tracing.graphs import functions_of

_STREAM, _OFFSET = "psclient_random_stream", "psclient_seed_offset"
_OFFSET_STEP = 1_000_003  # so that layers with neighbouring seeds do not take each other's numbers


@functools.lru_cache(maxsize=1024)
def stream_attributes(stream: int) -> dict[str, Any]:
    """Returns the attributes that a call of a copy must set. `stream` is above zero."""
    return {_STREAM: stream, _OFFSET: tf.make_tensor_proto(stream * _OFFSET_STEP, tf.int64)}


def may_be_seeded(flow: Dataflow) -> bool:
    """Returns `False` if `flow` plainly has no seed, which is cheaper to tell than to copy it."""
    return any(
        node.functions
        or "seed" in node.attrs
        or (node.user_op is not None and SEED_OFFSET_NODE in node.user_op.name)
        for node in flow.nodes()
    )


def seeded_by_stream(function: Any) -> Any | None:
    """Returns the copy of `function`, or `None` if it has no random op with a fixed seed."""
    library, copies = functions_of(function.graph), {}

    def copy_of(name: str) -> Any | None:
        if name not in copies:
            copies[name] = make_copy(library[name]) if name in library else None
        return copies[name]

    def make_copy(original: Any) -> Any | None:
        definition = definitions.copy_of(original.cached_definition)
        callees, draws = [], False
        for node in definition.node_def:
            if draws_from_a_seed(node):
                draws = True
                node.attr["seed2"].i = combined(node.attr["seed"].i, node.attr["seed2"].i)
                node.attr["seed"].placeholder = _STREAM
            elif node.op == "Const" and SEED_OFFSET_NODE in node.name:
                draws = True
                node.attr["value"].placeholder = _OFFSET
            for reference in [] if is_dataset_op(node.op) else definitions.references_in(node):
                if callee := copy_of(reference.name):
                    callees.append(callee)
                    definitions.redirect(definition, node, reference, callee.cached_definition)
        if not (draws or callees):
            return None
        definitions.declare_attributes(definition, stream_attributes(1))
        return register_copy(original, definition, callees)

    return make_copy(function)


def combined(*seeds: int) -> int:
    """Returns one seed that stands for several."""
    text = " ".join(map(str, seeds))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "little")
