"""Runs the batches of one shard, one call at a time, on whichever worker has its closure."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.remote_tensor_handle_pb2 import RemoteTensorHandle

from psclient.core.call_report import CallReport
from psclient.core.cancellation import CancelScope
from psclient.data.shard_reader import ShardOpener
from psclient.execution.runner import RemoteRunner, StepSource
from psclient.graphs.locate import locate
from psclient.rpc import health, tensors
from psclient.rpc.channel import EagerChannel
from psclient.submit.closures import TracedWork
from psclient.tfcompat.datasets import element_layout
from psclient.values.outputs import TracedOutputDecoder

Acknowledge = Callable[[TracedOutputDecoder, Sequence[Any], bool], None]
"""Records batches that have run. It takes the output types, the results, and `last`."""


class ShardWork:
    """The work of one shard's closure, which runs a step on each batch of the shard.

    Each call runs some batches, and the closure is dispatched again until the shard ends. No batch
    counts twice, because the closure is inflight on one worker at a time, and a batch is
    acknowledged only when the client has its outputs.

    Args:
        name: Names the shard in errors.
        opener: Opens the shard on a worker.
        step: The traced step.
        position: How many batches have been run before, and are skipped.
        acknowledge: Is called after each call, with the results.
        steps_allowed: Returns the most batches that the next call may run within the dispatch
            limit.
    """

    def __init__(
        self,
        name: str,
        opener: ShardOpener,
        step: TracedWork,
        position: int,
        acknowledge: Acknowledge,
        steps_allowed: Callable[[], int],
    ) -> None:
        self._name = name
        self._opener = opener
        self._step = step
        self._position = position
        self._acknowledge = acknowledge
        self._steps_allowed = steps_allowed
        self._element_layout = element_layout(opener.element_spec)
        # Set while the shard is open on a worker: that worker's channel, and the iterator there.
        self._iterator: tuple[EagerChannel, RemoteTensorHandle] | None = None

    def run(self, runner: RemoteRunner, scope: CancelScope) -> CallReport:
        """Makes one call on a worker. An error in its report names the shard and the batch."""
        try:
            report = self._run_one_call(runner, scope)
        except tf.errors.OpError as error:
            if health.is_transport_error(error):
                self._iterator = None  # it was lost with the worker, so there is nothing to free
                raise
            report = CallReport(error=locate(error, "read_fn", {}, {}))
        if not report.has_more_steps:
            self.close()
        if isinstance(failure := report.error, tf.errors.OpError):
            message = f"At batch {self._position} of {self._name}: {failure.message}"
            return report._replace(error=type(failure)(None, None, message))
        return report

    def close(self) -> None:
        """Frees the iterator on the worker, with its buffers and threads."""
        iterator, self._iterator = self._iterator, None
        if iterator:
            iterator[0].release(iterator[1])

    def _run_one_call(self, runner: RemoteRunner, scope: CancelScope) -> CallReport:
        """Runs the next batches, acknowledges them, and moves the position past them."""
        began = time.perf_counter()
        source = StepSource(self._steps_allowed(), self._iterator_on(runner), self._element_layout)
        open_seconds = time.perf_counter() - began
        report = runner.call(self._step, source, scope)
        steps, traced = len(report.results), self._step.traced
        if steps and report.seconds:
            traced.stats.seconds = report.seconds / steps
        finished = not (report.has_more_steps or report.error or report.interrupted)
        self._acknowledge(traced.decoder, report.results, finished)
        self._position += steps
        # The closure settles, with one empty result, only when the whole shard is done.
        results: Sequence[None] = [None] if finished else []
        return report._replace(
            results=results,
            steps=steps,
            seconds=open_seconds + (report.seconds or 0),
            input_seconds=open_seconds + report.input_seconds,
        )

    def _iterator_on(self, runner: RemoteRunner) -> RemoteTensorHandle:
        """Returns the iterator on the runner's worker. A new worker opens it at the position."""
        if not self._iterator or self._iterator[0] is not runner.channel:
            self.close()
            function, arguments = self._opener.function, self._opener.arguments
            operands = [*map(runner.operands.of, [*arguments, *function.captured_inputs])]
            position = tensors.encode_int(self._position)
            self._iterator = (
                runner.channel,
                runner.channel.run_and_keep(function, [position, *operands], tf.resource),
            )
        return self._iterator[1]
