"""Gives each worker its own numbers from the stateful random ops that have a fixed seed.

A seed is part of the graph, and every worker runs the same graph, so all would draw the same
numbers. So a function with such ops gets one copy, in which their seed is an attribute that each
call sets to its worker's *stream*. A server fills that in when it first runs the copy, so any
number of workers share it, and a step costs no more. The seeds of Keras 3's generators get an
offset in the same way.

Ops that had equal seeds still draw equal numbers on one worker, as paired shuffles need. The copy
is made by `psclient.graphs.dataset_seeds`, so that a dataset within a step keeps its splits.
"""

from __future__ import annotations

import functools
from typing import Any

from psclient.graphs.dataflow import Dataflow
from psclient.graphs.dataset_seeds import seed_attributes
from psclient.tfcompat.keras.seeds import SEED_OFFSET_NODE
from psclient.tfcompat.tracing.dataset_ops import is_dataset_op

_OFFSET_STEP = 1_000_003  # so that layers with neighbouring seeds do not take each other's numbers


@functools.lru_cache(maxsize=1024)
def stream_attributes(stream: int) -> dict[str, Any]:
    """Returns the attributes that a call of a copy must set. `stream` is above zero."""
    return seed_attributes(stream, stream * _OFFSET_STEP)


def may_be_seeded(flow: Dataflow) -> bool:
    """Returns `False` if `flow` plainly has no seed, which is cheaper to tell than to copy it."""
    return any(
        node.functions
        or "seed" in node.attrs
        or is_dataset_op(node.kind)
        or (node.user_op is not None and SEED_OFFSET_NODE in node.user_op.name)
        for node in flow.nodes()
    )
