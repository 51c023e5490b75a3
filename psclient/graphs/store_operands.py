"""Spares a step the ops that only rearrange, for each table, what a pull or a push takes or gives.

A model that concatenates the rows of its tables would copy each into place, and cut the gradient
up again. Here the pull writes them side by side into one *joined* matrix, and the push reads the
gradient where it lies. The store also takes over the ops by which Keras wraps negative ids.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from psclient.graphs.dataflow import Dataflow, Node, NodeOutput, constant, producer
from psclient.graphs.definitions import attribute
from psclient.graphs.store_accesses import Use
from psclient.graphs.store_turns import store_node
from psclient.store.specs import BY_ROWS, Kind

_COPIES = ("Identity",)
_RESHAPES = *_COPIES, "Reshape", "Squeeze"
_UNKNOWN = -1


class _Cut(NamedTuple):
    """Some adjacent columns of a matrix."""

    matrix: NodeOutput
    first: int
    width: int


def simplify(flow: Dataflow, made: Mapping[Node, list[Use]]) -> None:
    """Changes the pulls and pushes of a finished dataflow, which are given with their uses."""
    by_rows = [use for uses in made.values() for use in uses if use.access.kind in BY_ROWS]
    if not by_rows:
        return
    for use in by_rows:
        _take_plain_ids(use)
    cuts = dict(cut for node in flow.nodes() for cut in _cuts_of(node))
    joined: set[NodeOutput] = set()
    for node, uses in made.items():
        joined.update(matrices := _join_gradients(uses, cuts))
        _remake(node, uses, matrices, node.specs)
    # The other pieces would keep all those ops alive, and with them the shape of each lookup.
    slices = {value: _as_slice(value, cut) for value, cut in cuts.items() if cut.matrix in joined}
    for node in flow.nodes():
        node.inputs = [slices.get(value, value) for value in node.inputs]
    for node, uses in made.items():
        if any(use.access.kind is Kind.LOOK_UP for use in uses):
            _take_shapes_from_ids(flow, node, uses)
            _join_lookups(flow, node, uses)


def _take_plain_ids(use: Use) -> None:
    """Passes over `where(ids < 0, ids + rows, ids)`. An update takes ids of any shape."""
    spec, kinds = use.access.variable, _COPIES if use.access.kind is Kind.LOOK_UP else _RESHAPES
    choice = _reshaped(use.operands[0], kinds)[-1].node
    if choice.kind != "SelectV2" or choice.controls or spec.is_dynamic:
        return
    *steps, ids = choice.inputs
    found = [(step.node.kind, step.node.inputs[:1], step.node.controls) for step in steps]
    if found == [("Less", [ids], []), ("AddV2", [ids], [])]:
        if [_known(step.node.inputs[1]) for step in steps] == [0, spec.rows]:
            use.operands, use.access = [ids, *use.operands[1:]], use.access._replace(wraps=True)


def _cuts_of(node: Node) -> Iterator[tuple[NodeOutput, _Cut]]:
    """Yields the outputs that are cuts, in either form that a concatenation's gradient has."""
    if (
        node.kind not in ("SplitV", "Slice")
        or node.controls
        or not _width(matrix := node.inputs[0])
    ):
        return
    if node.kind == "SplitV":
        (widths, axis), slots = map(_known, node.inputs[1:]), [*range(len(node.specs))]
    elif (offsets := node.inputs[1].node).kind == "ConcatOffset":
        slots = [node.inputs[1].slot]
        axis, *shapes = map(_known, offsets.inputs)
        is_whole = node.inputs[2] == offsets.inputs[1 + slots[0]]
        widths = [np.ravel(shape)[-1].item() if is_whole else _UNKNOWN for shape in shapes]
    else:
        return
    if axis == 1 and np.min(widths) > 0 and sum(widths) == _width(matrix):
        firsts = [*itertools.accumulate(widths, initial=0)]
        for output, slot in enumerate(slots):
            yield NodeOutput(node, output), _Cut(matrix, firsts[slot], widths[slot])


def _join_gradients(uses: Sequence[Use], cuts: Mapping[NodeOutput, _Cut]) -> list[NodeOutput]:
    """Has each update by rows whose gradient is a cut take its matrix, and returns those."""
    numbers: dict[NodeOutput, int] = {}
    for use in (use for use in uses if use.access.kind is Kind.UPDATE_ROWS):
        cut = cuts.get(_reshaped(use.operands[1])[-1])
        if cut and cut.width == use.access.variable.width:
            columns = numbers.setdefault(cut.matrix, len(numbers)), cut.first, _width(cut.matrix)
            use.access, use.operands = use.access._replace(columns=columns), use.operands[:1]
    return [*numbers]


def _as_slice(value: NodeOutput, cut: _Cut) -> NodeOutput:
    bounds = [constant(each, tf.int32) for each in ([0, cut.first], [-1, cut.width])]
    attrs = {"T": attribute(value.spec.dtype), "Index": attribute(tf.int32)}
    inputs = [cut.matrix, *bounds]
    return NodeOutput(Node("Slice", inputs, [value.spec], attrs, device=value.node.device))


def _take_shapes_from_ids(flow: Dataflow, pull: Node, uses: list[Use]) -> None:
    """Has what needs only the shape of some rows, as `Flatten` does, work it out from their ids."""
    for node in (node for node in flow.nodes() if node.kind == "Shape"):
        if (origin := _reshaped(node.inputs[0], _COPIES)[-1]).node is pull:
            if (use := uses[origin.slot]).access.kind is Kind.LOOK_UP:
                dtype, attrs = node.specs[0].dtype, {"T": attribute(use.operands[0].spec.dtype)}
                spec = tf.TensorSpec([use.operands[0].spec.shape.rank], dtype)
                of_ids = NodeOutput(Node("Shape", use.operands[:1], [spec], node.attrs | attrs))
                row = constant(np.array(use.access.variable.shape[1:], np.int64), dtype)
                node.kind, node.inputs = "ConcatV2", [of_ids, row, constant(0, tf.int32)]
                node.attrs = {"N": attribute(2), "T": attribute(dtype), "Tidx": attribute(tf.int32)}


def _join_lookups(flow: Dataflow, pull: Node, uses: list[Use]) -> None:
    """Joins each run of lookups that follow one another in a concatenation, and go nowhere else."""
    nodes = flow.nodes()
    takers = Counter(value for node in nodes for value in node.inputs)
    awaited = {control for node in nodes for control in node.controls} - {pull}

    def slot_of(value: NodeOutput) -> int | None:
        *steps, origin = _reshaped(value)
        if origin.node is not pull or uses[origin.slot].access.kind is not Kind.LOOK_UP:
            return None
        is_alone = all(takers[v] == 1 and v.node not in awaited for v in (*steps, origin))
        is_by_id = _width(value) == uses[origin.slot].access.variable.width > 0
        return origin.slot if is_alone and is_by_id else None

    matrices: list[Node] = []  # a stand-in for each
    for node in (node for node in nodes if node.kind == "ConcatV2"):
        *pieces, axis = node.inputs
        if not producer(axis).is_free_constant or _known(axis) not in (1, -1):
            continue
        kept: list[NodeOutput] = []
        for are_joined, group in itertools.groupby(pieces, lambda v: slot_of(v) is not None):
            if len(run := [*group]) < 2 or not are_joined:
                kept += run
                continue
            *firsts, width = itertools.accumulate(map(_width, run), initial=0)
            for value, first in zip(run, firsts, strict=True):
                use = uses[_reshaped(value)[-1].slot]
                use.access = use.access._replace(columns=(len(matrices), first, width))
            spec = tf.TensorSpec([run[0].spec.shape[0], width], run[0].spec.dtype)
            matrices.append(Node("Identity", [], [spec], {"T": attribute(spec.dtype)}))
            kept.append(NodeOutput(matrices[-1]))
        if len(kept) == 1:
            node.kind, node.inputs, node.attrs = "Identity", kept, {"T": node.attrs["T"]}
        else:
            node.inputs, node.attrs = [*kept, axis], {**node.attrs, "N": attribute(len(kept))}
    alone = [slot for slot, use in enumerate(uses) if not use.access.columns]
    moved = {NodeOutput(pull, old): NodeOutput(pull, new) for new, old in enumerate(alone)}
    for node in nodes:
        node.inputs = [moved.get(value, value) for value in node.inputs]
    for slot, matrix in enumerate(matrices, len(alone)):
        matrix.inputs = [NodeOutput(pull, slot)]
    specs = [*(pull.specs[slot] for slot in alone), *(matrix.specs[0] for matrix in matrices)]
    _remake(pull, uses, [], specs)


def _remake(
    node: Node, uses: list[Use], matrices: list[NodeOutput], results: list[tf.TensorSpec]
) -> None:
    made = store_node(node.attrs["token"].s.decode(), node.inputs[0], uses, results, matrices)
    node.inputs, node.specs, node.attrs = made.inputs, made.specs, made.attrs


def _reshaped(value: NodeOutput, kinds: Sequence[str] = _RESHAPES) -> list[NodeOutput]:
    """Returns a value, and in turn each that it is only another shape of, by ops of `kinds`."""
    values = [value]
    while (node := values[-1].node).kind in kinds and node.inputs and not node.controls:
        values.append(node.inputs[0])
    return values


def _width(value: NodeOutput) -> int:
    """Returns how many columns a matrix has, or 0 if it is no matrix or tracing cannot tell."""
    return (value.spec.shape.rank == 2 and value.spec.shape[1]) or 0


def _known(value: NodeOutput) -> Any:
    """Returns a number or lists of them, in which -1 stands for what tracing cannot tell."""
    node = value.node
    if node.is_free_constant:
        return tf.make_ndarray(node.attrs["value"].tensor).tolist()
    if node.kind in ("Shape", "ShapeN") and (shape := node.inputs[value.slot].spec.shape).rank:
        return [_UNKNOWN if size is None else size for size in shape]
    if node.kind not in ("Identity", "FloorMod", "Pack", "Slice", "Squeeze"):
        return _UNKNOWN
    first, *others = given = [*map(_known, node.inputs)]
    if node.kind == "Identity":
        return first
    if node.kind == "FloorMod":
        is_known = all(producer(each).is_free_constant for each in node.inputs) and np.all(others)
        return np.mod(first, *others).tolist() if is_known else _UNKNOWN
    if [*map(tf.TensorShape, map(np.shape, given))] != [each.spec.shape for each in node.inputs]:
        return _UNKNOWN
    if node.kind == "Pack":
        return np.stack(given, node.attrs["axis"].i).tolist()
    if node.kind == "Squeeze":
        return np.squeeze(first, tuple(node.attrs["squeeze_dims"].list.i) or None).tolist()
    if np.min(others[0]) < 0 or not producer(node.inputs[2]).is_free_constant:
        return _UNKNOWN
    spans = (slice(a, None if n < 0 else a + n) for a, n in zip(*others, strict=True))
    return np.array(first)[tuple(spans)].tolist()
