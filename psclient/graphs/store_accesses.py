"""Finding what the ops of a function do to stored variables, in the form that is best to send."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import tensorflow as tf

from psclient.graphs.affine import Affine, as_affine
from psclient.graphs.dataflow import Dataflow, Node, NodeOutput, constant, elementwise, producer
from psclient.graphs.definitions import attribute
from psclient.graphs.rewrite import broadcast
from psclient.store.specs import Access, Kind, VariableSpec
from psclient.tfcompat.keras.state import is_loss_scale
from psclient.tfcompat.resourceless import function_of
from psclient.variables.stored.stores import cluster_stores
from psclient.variables.stored.variable import StoreOp

# TensorFlow's own op for each kind of access that has one. The rewrite knows those.
_ORDINARY = {
    Kind.READ: "ReadVariableOp",
    Kind.LOOK_UP: "ResourceGather",
    Kind.SET: "AssignVariableOp",
    Kind.ADD: "AssignAddVariableOp",
    Kind.SET_ROWS: "ResourceScatterUpdate",
    Kind.ADD_ROWS: "ResourceScatterAdd",
}
_KINDS = {op: kind for kind, op in _ORDINARY.items()}
_NEGATED = {"AssignSubVariableOp": Kind.ADD, "ResourceScatterSub": Kind.ADD_ROWS}
_EXTREMES = {"Maximum": Kind.MAXIMUM, "Minimum": Kind.MINIMUM}


@dataclass(eq=False)
class Use:
    """One access, with its operands.

    Attributes:
        must_fetch: Whether a read needs what the store has now, and not what this step can tell.
    """

    access: Access
    operands: list[NodeOutput]
    must_fetch: bool = False

    @property
    def numbers(self) -> list[int]:
        """Those of the variables that it uses."""
        is_of_none = self.access.kind is Kind.NUMBERS
        return [] if is_of_none else [self.access.variable.number, *self.access.slots]

    @property
    def writes(self) -> bool:
        return not self.access.kind.is_pull or bool(self.access.flags)


def as_ordinary_ops(flow: Dataflow, stored: Mapping[Node, VariableSpec]) -> None:
    """Turns each access of the variables of the parameters `stored` into TensorFlow's op for it."""
    for node in flow.nodes():
        op = _store_op(node)
        if op and producer(node.inputs[0]) in stored and not op.accesses[0].variable.is_dynamic:
            if kind := _ORDINARY.get(op.accesses[0].kind):
                dtype = attribute(tf.as_dtype(op.accesses[0].variable.dtype))
                node.kind, node.attrs = kind, {"dtype": dtype}


def uses_of(node: Node, stored: Mapping[Node, VariableSpec]) -> list[Use] | None:
    """Returns the accesses that a node makes, or `None` if it is no access of a stored variable."""
    spec = stored.get(producer(node.inputs[0])) if node.inputs else None
    if not spec:
        return None
    operands = [value for value in node.inputs if value.spec.dtype != tf.resource]
    if op := _store_op(node):
        given = iter(operands)
        return [Use(a, [next(given) for _ in range(a.kind.operand_count)]) for a in op.accesses]
    if node.kind in _NEGATED:
        operands[-1] = elementwise("Sub", constant(0, operands[-1].spec.dtype), operands[-1])
    kind = _KINDS.get(node.kind, _NEGATED.get(node.kind))
    is_batched = "batch_dims" in node.attrs and node.attrs["batch_dims"].i
    if kind is None or spec.is_dynamic or is_batched:
        return None
    return [Use(Access(kind, spec), operands)]


def make_atomic(
    nodes: Sequence[Node], uses: Mapping[Node, list[Use]], others: Mapping[Node, set[int]]
) -> None:
    """Changes each write that is computed from its variable into one that undoes no other worker's.

    Args:
        nodes: All of a function's, in order.
        others: The variables that each loop or branch may write to.
    """
    sources: dict[Node, int] = {}  # for each node, a bit for each read that it is computed from
    current: defaultdict[int, dict[Node, int]] = defaultdict(dict)  # the reads since the last write
    changed: set[int] = set()  # the variables whose last write was no plain overwrite
    for position, node in enumerate(nodes):
        sources[node] = 0
        for value in node.inputs:
            sources[node] |= sources[value.node]
        written = set(others.get(node, ()))
        for use in uses.get(node, ()):
            number, kind = use.access.variable.number, use.access.kind
            if kind is Kind.READ:
                sources[node] = current[number][node] = 1 << position
            elif kind in (Kind.SET, Kind.ADD) and current[number]:
                uses_old = functools.partial(_has_source, sources, sum(current[number].values()))
                _restate(use, current[number], uses_old, number in changed)
            for read in current[number] if use.access.kind is Kind.SWAP else ():
                uses[read][0].must_fetch = True
            written.update(use.numbers if use.writes else ())
        for number in written:
            current[number] = {}
        changed |= written
        changed -= {u.numbers[0] for u in uses.get(node, ()) if u.access.kind is Kind.SET}


def _has_source(sources: Mapping[Node, int], bits: int, node: Node) -> bool:
    return bool(sources.get(node, 0) & bits)


def _restate(
    use: Use, reads: Mapping[Node, int], uses_old: Callable[[Node], bool], follows_a_change: bool
) -> None:
    (value,), spec = use.operands, use.access.variable
    dtype, shape, made = value.spec.dtype, tf.TensorShape(spec.shape), producer(value)
    found = as_affine(value, reads.__contains__, uses_old)
    kind, operands = use.access.kind, use.operands
    if is_loss_scale(spec.name):  # each step that sees one overflow must halve it to the same value
        return
    if found.factor:
        if kind is Kind.ADD:
            found = found.joined("AddV2", Affine(1, None), dtype)
            if found.factor == 0:  # it takes away what it has read, and not what has come since
                return
        rest = broadcast(found.rest or constant(0, dtype), shape)
        kind, operands = (
            (Kind.ADD, [rest])
            if found.factor == 1
            else (Kind.SCALE, [found.factor_as(dtype), rest])
        )
    elif kind is Kind.SET and uses_old(value.node):
        for old, other in _orders(made):
            found = as_affine(old, reads.__contains__, uses_old)
            if found.factor and found.rest is None and not uses_old(other.node):
                kind, operands = (
                    _EXTREMES[made.kind],
                    [found.factor_as(dtype), broadcast(other, shape)],
                )
        # This is how Keras applies a constraint. An element that another worker has changed since
        # is left to that worker, which will read it again and constrain it.
        if follows_a_change and kind is Kind.SET:
            kind, operands = Kind.SWAP, [NodeOutput(next(iter(reads))), value]
    use.access, use.operands = use.access._replace(kind=kind), operands


def _orders(node: Node) -> Iterator[Sequence[NodeOutput]]:
    if node.kind in _EXTREMES:
        yield from (node.inputs, node.inputs[::-1])


def _store_op(node: Node) -> StoreOp | None:
    op = function_of(node.attrs["token"].s) if node.kind == "PyFunc" else None
    return op if isinstance(op, StoreOp) and op.stores is cluster_stores() else None
