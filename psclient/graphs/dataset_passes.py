"""Turns a dataset that repeats for ever into one pass of it, whose length can be found."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from psclient.graphs import dataset_orders, definitions
from psclient.graphs.dataset_orders import Reliance
from psclient.graphs.definitions import Body, Library
from psclient.tfcompat.tracing import dataset_ops

_LIMITS = frozenset({"TakeDataset", "TakeWhileDataset"})


def one_pass(function: Any) -> Callable[..., Any] | None:
    """Returns a function of all the inputs of `function`, or `None` if that does not repeat."""
    library, root = Library(function), definitions.copy_of(function.function_def)
    return library.register(root).call_preflattened if _stop_repeats(Body(root), library) else None


def end_after_one_pass(graph: Any) -> bool:
    """Changes the graph of a serialized dataset, and returns whether it did repeat."""
    return _stop_repeats(Body(graph), Library(graph))


def _stop_repeats(body: Body, library: Library) -> bool:
    """Has each endless `repeat` go through its data once, unless a `take` ends it."""
    limited = dataset_orders.reliances(body.nodes, library.definitions, _LIMITS)
    changed = False
    for node in [node for node in body.nodes if not limited.get(node.name, Reliance.NONE)]:
        index = dataset_ops.repeat_count_input(node)
        if index and definitions.constant_value(node.input[index], body.by_name) == -1:
            node.input[index], changed = body.constant(node, 1), True
        for reference, copy in library.copies_for(node):
            if _stop_repeats(Body(copy), library):
                library.replace(body, node, reference, copy)
                changed = True
    return changed
