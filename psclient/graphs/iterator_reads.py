"""Tells whether an error in a dataflow can have interrupted the read of an iterator."""

from __future__ import annotations

from psclient.graphs.dataflow import Dataflow, Node
from psclient.tfcompat.tracing.op_conventions import reads_an_iterator, reads_an_optional


class IteratorReads:
    """The nodes of a dataflow that read iterators, and how the other nodes are ordered to them.

    A loop, a branch or a call counts as one read if it has any within it.

    Attributes:
        exist: Whether there is any read.
        ends_silently: Whether a read may give an empty optional, and no error, at the end.
        harmless: The nodes that never run while another node is reading.
    """

    def __init__(self, flow: Dataflow) -> None:
        nodes, reads = flow.nodes(), flow.nodes_that_run(reads_an_iterator)
        self.exist = bool(reads)
        self.ends_silently = self.exist and bool(flow.nodes_that_run(reads_an_optional))
        self.harmless = set(nodes).intersection(*(_ordered_with(read, nodes) for read in reads))


def _ordered_with(read: Node, nodes: list[Node]) -> set[Node]:
    """Returns `read`, and the nodes that are certain to run before it or after it."""
    before, after = {read}, {read}
    for node in reversed(nodes):
        if node in before:
            before.update(node.predecessors)
    for node in nodes:
        if not after.isdisjoint(node.predecessors):
            after.add(node)
    return before | after
