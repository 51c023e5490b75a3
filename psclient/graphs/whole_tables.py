"""Finds the tables that a function reads or writes whole, although it looks up only some rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from psclient.graphs.dataflow import Dataflow, Node, producer
from psclient.store.specs import NAMES_WITH_RULES
from psclient.tfcompat.tracing.op_conventions import POOLING_OPS, STATEFUL_CONTROL_FLOW_OPS
from psclient.variables.registry import EntryPart

LEAST_BYTES = 1 << 20
"""A smaller table costs too little to be worth a word."""

WAY_OUT = (
    "A regularizer, a constraint, use_ema or an optimizer that does not update by rows does that. "
    "To penalise only the rows used, give the layer activity_regularizer instead. "
    f"{NAMES_WITH_RULES} update by rows, if the table is a variable of Keras 3 and the "
    "servers are those of `psclient serve`."
)


def whole_tables(uses: Sequence[tuple[EntryPart, bool]]) -> dict[str, int]:
    """Returns how many bytes one run reads and writes whole, by table, with its slots."""
    tables = {use.entry for use, whole in uses if not whole and use.entry.bytes >= LEAST_BYTES}
    table_of = {slot: table for table in tables for slot in table.slots}
    sizes: Counter[str] = Counter()
    for use, whole in uses:
        if whole and (table := table_of.get(use.entry, use.entry)) in tables:
            sizes[table.name] += sum(part.bytes for part in use.parts)
    return dict(sizes)


def describe(sizes: Mapping[str, int]) -> str:
    """Returns what `whole_tables` has found, as the end of a sentence."""
    largest = Counter(sizes).most_common(3)
    listed = " and ".join(f"all of {name} ({size / 1e6:,.1f} MB)" for name, size in largest)
    others = f", and {len(sizes) - 3} more tables" if len(sizes) > 3 else ""
    return f"reads or writes {listed}{others} in each step"


def uses_in(flow: Dataflow, but: Collection[Node] = ()) -> Iterator[tuple[EntryPart, bool]]:
    """Yields each use of a variable, and whether that is of the whole and not of some rows."""
    sources: dict[Node, set[EntryPart]] = {}  # for each node that is computed from whole variables
    for node in flow.nodes():
        parts = [part for value in node.inputs if (part := flow.variables.get(producer(value)))]
        if parts and node.kind in STATEFUL_CONTROL_FLOW_OPS:
            for body in filter(
                None, (flow.body(node, name) for name in node.functions if node not in but)
            ):
                yield from uses_in(body)
        elif node.kind.startswith(("ResourceGather", "ResourceScatter", "ResourceSparseApply")):
            yield from ((part, False) for part in parts)
        elif node.kind.startswith(("ReadVariable", "Assign", "ResourceApply")):
            sources[node] = set(parts)
            yield from ((part, True) for part in parts)
        elif node.kind.startswith("Gather") or node.kind in POOLING_OPS:
            yield from ((part, False) for part in sources.get(node.inputs[0].node, ()))
        elif len(node.specs) == 1 and (shape := node.specs[0].shape).rank:
            before = [part for value in node.inputs for part in sources.get(value.node, ())]
            sources[node] = {p for p in before if shape in (p.entry.shape, p.part.shape)}
