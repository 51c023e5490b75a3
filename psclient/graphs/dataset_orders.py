"""Finds the random ops whose order a dataset relies on, so that their seeds must not change.

`shuffle(seed=1).take(800)` and `shuffle(seed=1).skip(800)` are a split only if both have the same
order wherever they are built. So are the parts of `shuffle(seed=1).shard(...)`. An op that chooses
by place in this way is a *cut*.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from psclient.graphs.definitions import references_in, source_of
from psclient.tfcompat.tracing import dataset_ops

OWN_SCOPE = "psclient_resume"
"""The nodes under this name scope are psclient's own. They are no cuts, and are never changed."""

# Outside the functions that a dataset applies, a slice of a shuffled tensor is a split too.
_SLICES = frozenset({"StridedSlice", "Slice", "Split", "SplitV"})
_SIZES = frozenset({"Shape", "Size", "DatasetCardinality"})  # these do not depend on an order

CUTS = dataset_ops.CUTS | _SLICES
CUTS_BY_WORKER = CUTS | {"FilterDataset", "WindowDataset", "GatherV2"}
"""The cuts in a dataset that depends on its worker, which may shard without `shard`."""


class Reliance(enum.IntEnum):
    """How much of a tensor or a dataset a cut relies on."""

    NONE = 0
    ELEMENTS = 1  # the order of its elements
    ROWS = 2  # also the order of the rows within an element


def is_own(node: Any) -> bool:
    return OWN_SCOPE in node.name


def reliances(
    nodes: Sequence[Any],
    library: Mapping[str, Any],
    cuts: Collection[str],
    outputs: Iterable[str] = (),
    on_outputs: Reliance = Reliance.NONE,
) -> dict[str, Reliance]:
    """Returns how much a cut relies on each node and argument of one body, by name.

    Args:
        library: The `FunctionDef` of each function that the nodes may run.
        cuts: The kinds of op that are cuts.
        outputs: The tensors that the body returns.
        on_outputs: How much a cut in the body's caller relies on those.
    """
    by_name = {node.name: node for node in nodes}
    found: dict[str, Reliance] = {}
    unvisited = [(tensor, on_outputs) for tensor in outputs]
    for node in nodes:
        unvisited += [(tensor, Reliance.ELEMENTS) for tensor in _cut_inputs(node, library, cuts)]
    while unvisited:
        tensor, reliance = unvisited.pop()
        name = source_of(tensor)
        if reliance <= found.get(name, Reliance.NONE):
            continue
        found[name] = reliance
        if (node := by_name.get(name)) is not None and node.op not in _SIZES:
            reliance = Reliance.ROWS if dataset_ops.spreads_elements(node.op) else reliance
            unvisited += [(each, reliance) for each in node.input if not each.startswith("^")]
    return found


def _cut_inputs(node: Any, library: Mapping[str, Any], cuts: Collection[str]) -> list[str]:
    """Returns the inputs that a node cuts, itself or in a function that it calls."""
    inputs = [tensor for tensor in node.input if not tensor.startswith("^")]
    if is_own(node):
        return []
    if node.op in cuts:
        return inputs
    cut = []
    for reference in [] if dataset_ops.is_dataset_op(node.op) else references_in(node):
        if (callee := library.get(reference.name)) is not None:
            found = reliances(callee.node_def, library, cuts)
            # A branch has one more input than its body, which is the condition, and it is first.
            pairs = zip(reversed(inputs), reversed(callee.signature.input_arg), strict=False)
            cut += [tensor for tensor, argument in pairs if argument.name in found]
    return cut
