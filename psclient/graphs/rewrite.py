"""Makes updates atomic and lookups sparse, for code that was written with one machine in mind.

Keras 3 adds to a variable by reading it, adding, and assigning the sum, which loses whatever other
workers added meanwhile. It looks up an embedding by reading the whole table. Both are rewritten to
the ops that do the work on the ps. A rewrite never changes what a function computes when run alone.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import tensorflow as tf

from psclient.graphs.dataflow import Dataflow, Node, Value, identity
from psclient.graphs.emit import Emitter
from psclient.graphs.routing import Routes
from psclient.tfcompat.graphs import make_function
from psclient.variables.partitioned import split_rows

_UPDATES = {
    "AddV2": "AssignAddVariableOp",
    "Add": "AssignAddVariableOp",
    "BiasAdd": "AssignAddVariableOp",
    "Sub": "AssignSubVariableOp",
}
_UPDATABLE = {tf.bfloat16, tf.float16, tf.float32, tf.float64, tf.int32, tf.int64}
# Any other op that is given a variable is taken to write to it.
_READERS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "Identity"}
_CONTROL_FLOW = {"While", "If", "Case"}


def rewrite(flow: Dataflow) -> bool:
    """Rewrites `flow` in place, with its loops and branches. Returns whether it changed."""
    changed = False
    for prepare in (_cast_afterwards, _spread_lookup):
        for node in flow.nodes():
            changed |= node.kind == "GatherV2" and prepare(node, flow)
    nodes = flow.nodes()
    order = _Order(nodes)
    for node in nodes:
        if node.kind == "AssignVariableOp":
            changed |= _make_atomic(node, order)
        elif node.kind == "GatherV2" and _make_sparse(node, order):
            changed, order = True, _Order(flow.nodes())
        elif node.kind in _CONTROL_FLOW:
            changed |= _rewrite_bodies(node, flow)
    changed |= _share_reads(flow)
    if changed:
        _drop_unused_reads(flow)
    return changed


class _Order:
    """Which nodes are certain to run before which, and which may write to each variable."""

    def __init__(self, nodes: list[Node]) -> None:
        self._bit = {node: 1 << position for position, node in enumerate(nodes)}
        self._earlier: dict[Node, int] = {}
        self.writers: defaultdict[Node, list[Node]] = defaultdict(list)
        for node in nodes:
            self._earlier[node] = 0
            for needed in node.before:
                self._earlier[node] |= self._earlier[needed] | self._bit[needed]
            for value in _written_by(node):
                self.writers[_origin(value)].append(node)

    def precedes(self, first: Node, second: Node) -> bool:
        return bool(self._earlier[second] & self._bit[first])

    def writes_after(self, read: Node) -> list[Node]:
        """The writes to its variable that are not known to come before `read`."""
        return [w for w in self.writers[_origin(read.inputs[0])] if not self.precedes(w, read)]


def _written_by(node: Node) -> list[Value]:
    if node.kind in _READERS:
        return []
    listed = node.attrs.get("_read_only_resource_inputs")
    only_read = listed.list.i if listed else ()
    inputs = enumerate(node.inputs)
    return [v for i, v in inputs if v.spec.dtype == tf.resource and i not in only_read]


def _make_atomic(assign: Node, order: _Order) -> bool:
    handle, total = assign.inputs[0], _origin(assign.inputs[1])
    if total.kind not in _UPDATES or total.specs[0].dtype not in _UPDATABLE:
        return False
    if total.kind == "BiasAdd" and total.attrs["data_format"].s != b"NHWC":
        return False
    for old, change in [total.inputs, total.inputs[::-1]][: 2 if total.kind[:3] == "Add" else 1]:
        read = _read_behind(old)
        if not read or _origin(read.inputs[0]) is not _origin(handle):
            continue
        shape = read.specs[0].shape
        if not shape.is_fully_defined() or not shape.is_compatible_with(total.specs[0].shape):
            continue
        # The sum would undo a write between the read and the assignment, and the update would not.
        if all(w is assign or order.precedes(assign, w) for w in order.writes_after(read)):
            assign.controls = [*assign.controls, assign.inputs[1].node]
            assign.kind, assign.inputs = _UPDATES[total.kind], [handle, _broadcast(change, shape)]
            assign.attrs = {"dtype": assign.attrs["dtype"]}
            return True
    return False


def _make_sparse(gather: Node, order: _Order) -> bool:
    table, ids, axis = gather.inputs
    read = _read_behind(table)
    if not read or not _takes_rows(gather):
        return False
    # The lookup takes the read's place, so later writes must wait for it. They cannot, if the ids
    # depend on one of them.
    later = order.writes_after(read)
    if any(not order.precedes(read, w) or order.precedes(w, gather) for w in later):
        return False
    gather.controls = [*gather.controls, table.node, *([] if axis.node.given else [axis.node])]
    gather.kind, gather.inputs, gather.device = "ResourceGather", [read.inputs[0], ids], read.device
    gather.attrs = {"dtype": gather.attrs["Tparams"], "Tindices": gather.attrs["Tindices"]}
    for write in later:
        write.controls = [*write.controls, gather]
    return True


def _cast_afterwards(gather: Node, flow: Dataflow) -> bool:
    """Mixed precision casts a whole table in order to look up a few rows."""
    cast = _origin(gather.inputs[0])
    if cast.kind != "Cast" or not _takes_rows(gather):
        return False
    table = cast.inputs[0]
    spec = tf.TensorSpec(gather.specs[0].shape, table.spec.dtype)
    attrs = {**gather.attrs, "Tparams": _type(spec.dtype)}
    controls = [*gather.controls, *cast.controls]
    rows = Node("GatherV2", [table, *gather.inputs[1:]], [spec], attrs, controls, gather.device)
    rows.source = gather.source
    gather.kind, gather.inputs, gather.attrs = "Cast", [Value(rows)], cast.attrs
    return True


def _spread_lookup(gather: Node, flow: Dataflow) -> bool:
    """Turns a lookup in all the parts of a partitioned variable, joined, into one in each."""
    table, ids, _ = gather.inputs
    joined = _origin(table)
    if joined.kind != "ConcatV2" or not _takes_rows(gather):
        return False
    *parts, axis = joined.inputs
    if not _is_zero(axis) or not all(_read_behind(part) for part in parts):
        return False
    if not table.spec.shape.is_fully_defined():
        return False
    found = identity(flow.splice(_look_up_in_parts, [ids, *parts], gather.device))
    gather.controls = [*gather.controls, *joined.controls]
    gather.kind, gather.inputs, gather.attrs = found.kind, found.inputs, found.attrs
    return True


def _look_up_in_parts(ids: tf.Tensor, *parts: tf.Tensor) -> tf.Tensor:
    sizes, flat = [part.shape[0] for part in parts], tf.reshape(ids, [-1])
    strays = tf.boolean_mask(flat, (flat < 0) | (flat >= sum(sizes)))
    complaint = ["The ids", strays, f"are not in [0, {sum(sizes)})"]
    with tf.control_dependencies(
        [tf.raw_ops.Assert(condition=tf.size(strays) < 1, data=complaint)]
    ):
        flat = tf.identity(flat)
    local, places = zip(*split_rows(sizes, flat, tf.range(tf.size(flat))), strict=True)
    rows = tf.dynamic_stitch(places, [*map(tf.gather, parts, local)])
    return tf.reshape(rows, tf.concat([tf.shape(ids), tf.shape(parts[0])[1:]], 0))


def _takes_rows(gather: Node) -> bool:
    _, ids, axis = gather.inputs
    plain = ids.spec.dtype in (tf.int32, tf.int64) and not gather.attrs["batch_dims"].i
    return plain and _is_zero(axis)


def _is_zero(value: Value) -> bool:
    node = _origin(value)
    return node.kind == "Const" and tf.make_ndarray(node.attrs["value"].tensor) == 0


def _rewrite_bodies(node: Node, flow: Dataflow) -> bool:
    changed = False
    for name, attr in list(node.attrs.items()):
        fresh = tf.compat.v1.AttrValue()
        fresh.CopyFrom(attr)
        for reference in [fresh.func] if fresh.HasField("func") else fresh.list.func:
            body = Dataflow.of_body(flow.library[reference.name])
            if body and rewrite(body):
                function = _as_function(body, reference.name)
                reference.name = tf.compat.as_str(function.name)
                flow.library[reference.name] = function
                node.attrs[name], changed = fresh, True
    return changed


def _as_function(flow: Dataflow, name: str) -> Any:
    def build(*inputs: tf.Tensor) -> tuple[list[tf.Tensor], tf.Operation]:
        start = tf.no_op()
        body = Emitter(flow, Routes(flow, [None] * len(inputs)), inputs, lambda location: start)
        given = dict(zip(flow.parameters, inputs, strict=True))
        # A loop knows that a variable stays on its ps only if the body returns the handle itself.
        outputs = [
            given.get(_origin(value), tensor) if tensor.dtype == tf.resource else tensor
            for value, tensor in zip(flow.outputs, body.outputs, strict=True)
        ]
        return outputs, body.end

    return make_function(name, [p.specs[0] for p in flow.parameters], build)


def _share_reads(flow: Dataflow) -> bool:
    """Reads of one variable that wait for the same things might run at one instant, so one will do.

    An optimizer reads its step count and its rate again for every variable.
    """
    first: dict[tuple[Value, frozenset[Node]], Node] = {}
    twins: dict[Node, Node] = {}
    for node in flow.nodes():
        node.inputs = [Value(twins.get(source, source), slot) for source, slot in node.inputs]
        node.controls = list(dict.fromkeys(twins.get(other, other) for other in node.controls))
        if node.kind == "ReadVariableOp":
            twin = first.setdefault((node.inputs[0], frozenset(node.controls)), node)
            if twin is not node:
                twins[node] = twin
    return bool(twins)


def _drop_unused_reads(flow: Dataflow) -> None:
    """Reading a table would copy it. What waited for such a read waits for what that waited for."""
    nodes, used = flow.nodes(), {output.node for output in flow.outputs}
    dropped: dict[Node, list[Node]] = {}
    for node in reversed(nodes):
        if node not in used and node.kind in ("ReadVariableOp", "Identity", "Cast", *_UPDATES):
            dropped[node] = []
        else:
            used.update(value.node for value in node.inputs)

    def remaining(needs: list[Node]) -> list[Node]:
        return list(dict.fromkeys(n for needed in needs for n in dropped.get(needed, [needed])))

    for node in nodes:
        if node in dropped:
            dropped[node] = remaining(node.before)
        else:
            node.controls = remaining(node.controls)


def _origin(value: Value) -> Node:
    while value.node.kind == "Identity":
        value = value.node.inputs[0]
    return value.node


def _read_behind(value: Value) -> Node | None:
    """The read that `value` comes from, if it is of a variable that the function was given."""
    node = _origin(value)
    is_read = node.kind == "ReadVariableOp" and _origin(node.inputs[0]).kind == "Parameter"
    return node if is_read else None


def _broadcast(value: Value, shape: tf.TensorShape) -> Value:
    if value.spec.shape.is_fully_defined() and value.spec.shape == shape:
        return value
    dims = tf.make_tensor_proto(shape.as_list(), tf.int64, [shape.rank])
    attrs = {"dtype": _type(tf.int64), "value": tf.compat.v1.AttrValue(tensor=dims)}
    constant = Node("Const", specs=[tf.TensorSpec([shape.rank], tf.int64)], attrs=attrs)
    spec = tf.TensorSpec(shape, value.spec.dtype)
    attrs = {"T": _type(spec.dtype), "Tidx": _type(tf.int64)}
    return Value(Node("BroadcastTo", [value, Value(constant)], [spec], attrs))


def _type(dtype: tf.DType) -> tf.compat.v1.AttrValue:
    return tf.compat.v1.AttrValue(type=dtype.as_datatype_enum)
