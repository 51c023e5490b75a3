"""Has the worker make ids unique, so that each row crosses the network only once each way."""

from __future__ import annotations

import tensorflow as tf

from psclient.graphs.dataflow import Dataflow, Node, NodeOutput, producer
from psclient.graphs.routing import location_of_device

# So few ids are not worth the extra ops.
_FEW_IDS = 16


def send_rows_once(flow: Dataflow) -> bool:
    """Changes the lookups in, and the sums into, ps variables. Returns whether there is any."""
    nodes, changed = flow.nodes(), False
    repeated_rows: dict[Node, NodeOutput] = {}  # what replaces the result of each lookup
    for node in nodes:
        node.inputs = [repeated_rows.get(value.node, value) for value in node.inputs]
        if node.kind == "ResourceGather" and _may_repeat_ids(node, flow):
            if not ("batch_dims" in node.attrs and node.attrs["batch_dims"].i):
                repeated_rows[node], changed = _look_up_once(node, flow), True
        elif node.kind in ("ResourceScatterAdd", "ResourceScatterSub"):
            changed |= _may_repeat_ids(node, flow) and _sum_before_sending(node, flow)
        elif node.kind == "UnsortedSegmentSum":
            changed |= _move_sum_to_worker(node)
    return changed


def _look_up_once(gather: Node, flow: Dataflow) -> NodeOutput:
    """Makes a lookup fetch unique ids, and returns its rows repeated as the ids were."""
    handle, ids = gather.inputs
    spec, row = gather.specs[0], flow.variables[producer(handle)].part.shape[1:]
    unique, places = flow.splice_all(_unique, [ids], "")
    gather.inputs = [handle, unique]
    gather.specs = [tf.TensorSpec([None, *row], spec.dtype)]
    rows = flow.splice(tf.gather, [NodeOutput(gather), places], "")
    rows.node.specs = [spec]
    return rows


def _unique(ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the distinct ids, and the place among those of each of `ids`."""
    if ids.shape.rank == 1:
        return tf.unique(ids)
    unique, places = tf.unique(tf.reshape(ids, [-1]))
    return unique, tf.reshape(places, tf.raw_ops.Shape(input=ids))


def _sum_before_sending(scatter: Node, flow: Dataflow) -> bool:
    """Makes a scatter take the sum of each id's rows. Returns whether it could."""
    handle, ids, rows = scatter.inputs
    if not (rows.spec.shape.rank and _is_on_worker(rows)):  # a scalar goes to every row
        return False

    def summed(ids: tf.Tensor, rows: tf.Tensor) -> list[tf.Tensor]:
        unique, places = _unique(ids)
        return [unique, tf.math.unsorted_segment_sum(rows, places, tf.size(unique))]

    scatter.inputs = [handle, *flow.splice_all(summed, [ids, rows], "")]
    return True


def _move_sum_to_worker(total: Node) -> bool:
    """Moves to the worker a sum by id that was placed on a ps, as tf-keras's optimizers do."""
    rows, places, count = total.inputs
    unique, counting = places.node, [count.node]
    while counting[-1].kind in ("StridedSlice", "Shape", "Size"):
        counting.append(counting[-1].inputs[0].node)
    if (
        unique.kind != "Unique"
        or counting[-1] is not unique
        or not location_of_device(total.device)
    ):
        return False
    if not (_is_on_worker(rows) and _is_on_worker(unique.inputs[0])):
        return False
    for node in total, *counting:
        node.device = ""
    return True


def _may_repeat_ids(node: Node, flow: Dataflow) -> bool:
    """Returns whether a node takes a ps variable, and ids from the worker that may be repeated."""
    variable, ids = flow.variables.get(producer(node.inputs[0])), node.inputs[1]
    if (
        not variable
        or variable.is_stored
        or variable.part.task.job != "ps"
        or not variable.part.shape.rank
    ):
        return False
    count = ids.spec.shape.num_elements()
    known_unique = producer(ids).kind == "Unique" and ids.slot == 0
    return _is_on_worker(ids) and not known_unique and (count is None or count > _FEW_IDS)


def _is_on_worker(value: NodeOutput) -> bool:
    node = value.node
    reads_a_variable = node.kind in ("ReadVariableOp", "ResourceGather")
    return not (reads_a_variable or location_of_device(node.device))
