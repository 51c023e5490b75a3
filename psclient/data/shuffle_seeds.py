"""Tells from a dataset's graph whether seeds make every copy of it give the same elements."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from psclient.tfcompat.tracing.function_definitions import draws_from_a_seed
from psclient.tfcompat.tracing.op_conventions import SEED_ARITHMETIC_OPS, order_seed_inputs


def is_fixed_by_seeds(bodies: Sequence[Sequence[Any]]) -> bool:
    """Returns whether a dataset is meant to be random, but is the same wherever it is built.

    That is so if it shuffles or samples, as `list_files` does too, and always by fixed seeds. If it
    does neither, it is so if a random op has a fixed seed.

    Args:
        bodies: The nodes of the dataset's graph, and those of each function in it.
    """
    fixed = []
    for body in bodies:
        nodes = {node.name: node for node in body}
        for node in body:
            if seeds := order_seed_inputs(node):
                constant = all(_is_constant(seed, nodes) for seed in seeds)
                fixed.append(constant and not all(_is_zero(seed, nodes) for seed in seeds))
    return all(fixed) if fixed else any(draws_from_a_seed(node) for body in bodies for node in body)


def _is_constant(tensor: str, nodes: Mapping[str, Any]) -> bool:
    node = nodes.get(tensor.partition(":")[0])
    if node is None or node.op not in SEED_ARITHMETIC_OPS:
        return False
    return all(_is_constant(name, nodes) for name in node.input if not name.startswith("^"))


def _is_zero(tensor: str, nodes: Mapping[str, Any]) -> bool:
    """Returns whether a seed is 0. Two such seeds mean that the order is picked at random."""
    node = nodes[tensor.partition(":")[0]]
    return node.op == "Const" and not tf.make_ndarray(node.attr["value"].tensor).any()
