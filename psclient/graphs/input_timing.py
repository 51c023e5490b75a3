"""Has a function time its own waits for input."""

from __future__ import annotations

import tensorflow as tf

from psclient.graphs.dataflow import Dataflow, Node, Value

_SECONDS = tf.TensorSpec([], tf.float64)


def time_input(flow: Dataflow) -> None:
    """Sets `flow.input_seconds`, if it reads an iterator outside any loop or branch."""
    waits = []
    for node in flow.nodes():
        if "IteratorGetNext" in node.kind:
            before = Node("Timestamp", specs=[_SECONDS], controls=node.before)
            node.controls = [*node.controls, before]
            after = Node("Timestamp", specs=[_SECONDS], controls=[node])
            waits.append([Value(before), Value(after)])
    if waits:
        flow.input_seconds = flow.splice(_total, [stamp for wait in waits for stamp in wait], "")
        flow.end.controls.append(flow.input_seconds.node)


def _total(*stamps: tf.Tensor) -> tf.Tensor:
    return tf.add_n(
        [after - before for before, after in zip(stamps[::2], stamps[1::2], strict=True)]
    )
