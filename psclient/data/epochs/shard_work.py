"""The work of one shard's closure: a call at a time, on whichever worker has it."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.remote_tensor_handle_pb2 import RemoteTensorHandle

from psclient.core.call_report import CallReport
from psclient.core.cancellation import CancelScope
from psclient.data.reading import ShardOpener
from psclient.execution.runner import Feed, RemoteRunner
from psclient.graphs.locate import locate
from psclient.rpc import health, tensors
from psclient.rpc.channel import EagerChannel
from psclient.submit.closures import TracedWork
from psclient.tfcompat.datasets import element_layout
from psclient.values.outputs import TracedOutputs

Acknowledge = Callable[[TracedOutputs, Sequence[Any], bool], None]
"""Takes the means to decode results, those of the next batches, and whether they are the last."""


class ShardWork:
    """Runs `step` on the batches of one shard from `position` on.

    Its closure is inflight on one worker at a time, and a batch is acknowledged only with its
    outputs in hand. That is why none counts twice.

    Args:
        name: The shard's, for errors.
        headroom: Gives the most batches that the next call may run.
    """

    def __init__(
        self,
        name: str,
        opener: ShardOpener,
        step: TracedWork,
        position: int,
        acknowledge: Acknowledge,
        headroom: Callable[[], int],
    ) -> None:
        self._name = name
        self._opener = opener
        self._step = step
        self._position = position
        self._acknowledge = acknowledge
        self._headroom = headroom
        self._element = element_layout(opener.element_spec)
        self._open: tuple[EagerChannel, RemoteTensorHandle] | None = None

    def run(self, runner: RemoteRunner, scope: CancelScope) -> CallReport:
        try:
            report = self._run(runner, scope)
        except tf.errors.OpError as error:
            if health.is_transport_error(error):
                self._open = None  # the worker's next context starts without it
                raise
            report = CallReport(error=locate(error, "read_fn", {}))
        if not report.more:
            self.close()
        if isinstance(failure := report.error, tf.errors.OpError):
            message = f"At batch {self._position} of {self._name}: {failure.message}"
            return report._replace(error=type(failure)(None, None, message))
        return report

    def close(self) -> None:
        """Frees the iterator, with its buffers and threads."""
        opened, self._open = self._open, None
        if opened:
            opened[0].release(opened[1])

    def _run(self, runner: RemoteRunner, scope: CancelScope) -> CallReport:
        began = time.perf_counter()
        feed = Feed(self._headroom(), self._iterator_on(runner), self._element)
        opening = time.perf_counter() - began
        report = runner.call(self._step, feed, scope)
        steps, trace = len(report.results), self._step.trace
        if steps and report.seconds:
            trace.stats.seconds = report.seconds / steps
        finished = not (report.more or report.error or report.interrupted)
        self._acknowledge(trace.outputs, report.results, finished)
        self._position += steps
        results: Sequence[None] = [None] if finished else []
        return report._replace(
            results=results,
            steps=steps,
            seconds=opening + (report.seconds or 0),
            input_seconds=opening + report.input_seconds,
        )

    def _iterator_on(self, runner: RemoteRunner) -> RemoteTensorHandle:
        if not self._open or self._open[0] is not runner.channel:
            self.close()
            function, _, arguments = self._opener
            operands = [*map(runner.operands.of, [*arguments, *function.captured_inputs])]
            position = tensors.encode_int(self._position)
            self._open = (
                runner.channel,
                runner.channel.run_and_keep(function, [position, *operands], tf.resource),
            )
        return self._open[1]
