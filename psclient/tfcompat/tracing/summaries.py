"""Turns the `tf.summary` calls in a traced step into an output, which the client then writes.

A summary writer belongs to the process that made it, and a traced function keeps the writer and the
step number that it was traced with. So a step is traced with a writer that only collects. A *row*
is one collected summary, as a vector of strings.

Covered by `tests/tfcompat/test_summaries.py`.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.python.eager import context
from tensorflow.python.ops import gen_summary_ops, summary_ops_v2

from psclient.kinds import ConcreteFunction
from psclient.tfcompat.attributes import attributes_set
from psclient.tfcompat.tracing.function_definitions import nodes_of
from psclient.tfcompat.tracing.functions import key_traces_by

_state = summary_ops_v2._summary_state  # this thread's default writer, step and condition
_DEFAULT_STEP = -(2**63)  # stands for the client's default step at the time of writing
_ROW_LENGTH = 6
_SUMMARY_SCOPE = re.compile(r"(^|/)(write_summary|write_raw_pb)(_\d+)?/")


def default_writer() -> Any:
    """Returns the writer that `tf.summary` uses in this thread, or `None`."""
    return _state.writer


def defaults_restored() -> contextlib.AbstractContextManager[None]:
    """Puts back this thread's default writer, step and condition when the block ends."""
    return _defaults(_state.writer, _state.step, _state.is_recording)


def no_default_writer() -> contextlib.AbstractContextManager[None]:
    """Hides this thread's default writer, step and condition within the block."""
    return _defaults(None, None, None)


def _defaults(writer: Any, step: Any, condition: Any) -> contextlib.AbstractContextManager[None]:
    return attributes_set(_state, writer=writer, step=step, is_recording=condition)


def has_summaries(concrete: ConcreteFunction) -> bool:
    """Returns whether `tf.summary` was called while a function was traced, at any depth.

    With no writer, such a call still leaves a constant in a name scope of its own. See
    `test_a_summary_is_seen_though_there_is_no_writer`.
    """
    nodes = nodes_of(concrete.graph.as_graph_def())
    return any(_SUMMARY_SCOPE.search(node.name) for node in nodes)


class SummaryCollector(tf.summary.SummaryWriter):
    """A writer that keeps the summaries of one run of the function that is being traced.

    They are kept in an anonymous variable, because branches and loops can write to that too, and
    because each run gets a new one.

    Args:
        wanted: A boolean tensor. A run computes no summary if it is false, unless the function has
            a `tf.summary.record_if` of its own.
    """

    _mesh = None  # TensorFlow reads this and `_resource` from the default writer

    def __init__(self, wanted: tf.Tensor) -> None:
        _patch_writing()
        key_traces_by(_collector)
        self._resource = self
        self._wanted = wanted
        with tf.device("cpu:0"):
            self._handle = tf.raw_ops.VarHandleOp(
                dtype=tf.string, shape=[None, _ROW_LENGTH], shared_name=context.anonymous_name()
            )
            empty = tf.zeros([0, _ROW_LENGTH], tf.string)
            tf.raw_ops.AssignVariableOp(resource=self._handle, value=empty)

    def collecting(self) -> contextlib.AbstractContextManager[None]:
        """Makes this the default writer within the block."""
        return _defaults(self, _DEFAULT_STEP, self._wanted)

    def rows(self) -> tf.Tensor:
        """Returns the rows that have been collected so far."""
        with tf.device("cpu:0"):
            return tf.raw_ops.ReadVariableOp(resource=self._handle, dtype=tf.string)

    def flush(self) -> None:
        """Does nothing, since the client's writer is the one that has a file."""

    def add(self, kind: str, step: Any, tensor: Any, tag: Any = "", metadata: Any = "") -> Any:
        """Returns an op that adds one row. `kind` is "tensor", or "raw" for a `Summary` message."""
        condition = "client's" if _state.is_recording is self._wanted else "own"
        step = tf.as_string(tf.convert_to_tensor(step, tf.int64))
        row = tf.stack([kind, condition, step, tf.io.serialize_tensor(tensor), tag, metadata])
        rows = tf.concat([self.rows(), [row]], 0)
        return tf.raw_ops.AssignVariableOp(resource=self._handle, value=rows)


def write_rows(rows: Iterable[Sequence[bytes]]) -> None:
    """Writes collected summaries, with this thread's default writer, step and condition."""
    for kind, condition, number, serialized, tag, metadata in rows:
        step = None if int(number) == _DEFAULT_STEP else int(number)
        with tf.summary.record_if(True) if condition == b"own" else contextlib.nullcontext():
            if not tf.summary.should_record_summaries():
                continue
            tensor = tf.io.parse_tensor(serialized, TensorProto.FromString(serialized).dtype)
            if kind == b"raw":
                tf.summary.experimental.write_raw_pb(tensor, step)
            else:
                tf.summary.write(tag, tensor, step, metadata)


@functools.cache
def _patch_writing() -> None:
    """Makes the two ops behind `tf.summary` add a row if their writer is a `SummaryCollector`."""

    def redirected(original: Any, kind: str) -> Any:
        def write(writer: Any, *args: Any, **options: Any) -> Any:
            if isinstance(writer, SummaryCollector):
                return writer.add(kind, *args)
            return original(writer, *args, **options)

        return write

    ops = gen_summary_ops
    ops.write_summary = redirected(ops.write_summary, "tensor")
    ops.write_raw_proto_summary = redirected(ops.write_raw_proto_summary, "raw")


def _collector() -> SummaryCollector | None:
    """Returns the collector in use, for which a nested `tf.function` needs a trace of its own.

    TensorFlow would reuse a trace that was made with another writer, or with none. See
    `test_summaries_come_out_of_branches_loops_and_nested_functions`.
    """
    return _state.writer if isinstance(_state.writer, SummaryCollector) else None
