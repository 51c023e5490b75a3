"""The nodes of a `GraphDef`, which keeps those of its functions apart from its own."""

from __future__ import annotations

from typing import Any


def bodies_of(graph: Any) -> list[Any]:
    """Returns the graph's own nodes, and then those of each function in its library."""
    return [graph.node, *(function.node_def for function in graph.library.function)]


def nodes_of(graph: Any) -> list[Any]:
    """Returns every node, at any depth."""
    return [node for body in bodies_of(graph) for node in body]
