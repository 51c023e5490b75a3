"""Adds nodes to a dataflow that measure how long it waits for its iterators."""

from __future__ import annotations

import tensorflow as tf

from psclient.graphs.dataflow import Dataflow, Node, NodeOutput
from psclient.tfcompat.tracing.op_conventions import reads_an_iterator

_SECONDS = tf.TensorSpec([], tf.float64)


def time_input(flow: Dataflow) -> None:
    """Puts a timestamp on each side of every iterator read, and sets `flow.input_seconds`.

    Reads within a loop or a branch are not timed. With no other reads, nothing is set.
    """
    stamps = []
    for node in flow.nodes():
        if reads_an_iterator(node.kind):
            started = Node("Timestamp", specs=[_SECONDS], controls=node.predecessors)
            node.controls = [*node.controls, started]
            ended = Node("Timestamp", specs=[_SECONDS], controls=[node])
            stamps += [NodeOutput(started), NodeOutput(ended)]
    if stamps:
        flow.input_seconds = flow.splice(_total_seconds, stamps, "")
        flow.end.controls.append(flow.input_seconds.node)


def _total_seconds(*stamps: tf.Tensor) -> tf.Tensor:
    """Adds up intervals, whose starts and ends alternate in `stamps`."""
    return tf.add_n(
        [ended - started for started, ended in zip(stamps[::2], stamps[1::2], strict=True)]
    )
