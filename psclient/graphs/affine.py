"""Telling when a new value of a variable is its old one times a number, plus something else.

That is how a moving average is written. If the store does that arithmetic itself, each worker's
step counts, and the average stays between its inputs however stale the worker's read was.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from psclient.graphs.dataflow import Node, NodeOutput, constant, elementwise, producer

_DEEPEST = 8  # a gradient depends on its variable too, by a long way that is not worth following
_SUMS = {"AddV2": "AddV2", "Add": "AddV2", "BiasAdd": "AddV2", "Sub": "Sub"}


class Affine(NamedTuple):
    """The value `factor * old + rest`. `factor` is an int or a scalar. A rest of 0 is `None`."""

    factor: int | NodeOutput
    rest: NodeOutput | None

    def joined(self, kind: str, other: Affine, dtype: tf.DType) -> Affine:
        """Returns the sum or the difference, as `kind` says."""
        if isinstance(self.factor, int) and isinstance(other.factor, int):
            factor: int | NodeOutput = self.factor + (other.factor * (-1 if kind == "Sub" else 1))
        else:
            factor = elementwise(kind, self.factor_as(dtype), other.factor_as(dtype))
        if other.rest is None:
            return Affine(factor, self.rest)
        if self.rest is None and kind != "Sub":
            return Affine(factor, other.rest)
        return Affine(factor, elementwise(kind, self.rest or constant(0, dtype), other.rest))

    def factor_as(self, dtype: tf.DType) -> NodeOutput:
        return constant(self.factor, dtype) if isinstance(self.factor, int) else self.factor


def as_affine(
    value: NodeOutput,
    is_old: Callable[[Node], bool],
    uses_old: Callable[[Node], bool],
    depth: int = 0,
) -> Affine:
    """Returns `value` in terms of a variable's old value. What is not linear is left in the rest.

    Args:
        is_old: Whether a node reads the old value.
        uses_old: Whether a node is computed from that.
    """
    node, dtype, whole = producer(value), value.spec.dtype, Affine(0, value)
    if is_old(node):
        return Affine(1, None)
    if depth > _DEEPEST or not uses_old(node) or not (dtype.is_floating or dtype.is_integer):
        return whole

    def of(operand: NodeOutput) -> Affine:
        return as_affine(operand, is_old, uses_old, depth + 1)

    if node.kind == "BroadcastTo":
        return found if (found := of(node.inputs[0])).factor else whole
    if node.kind in _SUMS and (node.kind != "BiasAdd" or node.attrs["data_format"].s == b"NHWC"):
        first, second = map(of, node.inputs)
        return (
            first.joined(_SUMS[node.kind], second, dtype)
            if first.factor or second.factor
            else whole
        )
    orders = {"Mul": [node.inputs, node.inputs[::-1]], "RealDiv": [node.inputs]}.get(node.kind, ())
    for operand, number in orders:
        if (
            number.spec.shape.rank == 0
            and not uses_old(number.node)
            and (found := of(operand)).factor
        ):
            rest = found.rest and elementwise(node.kind, found.rest, number)
            return Affine(elementwise(node.kind, found.factor_as(dtype), number), rest)
    return whole
