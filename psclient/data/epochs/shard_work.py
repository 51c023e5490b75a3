"""Runs the batches of one shard, one call at a time, on whichever worker has its closure."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from psclient.core.cancellation import CancelScope
from psclient.core.outcome import CallReport
from psclient.core.scheduler.fusion import CALL_SECONDS
from psclient.data.epochs.batch_limits import BatchLimit
from psclient.data.epochs.shard_iterators import ShardIterator
from psclient.execution.runner import RemoteRunner, StepSource
from psclient.graphs.locate import locate
from psclient.rpc import health
from psclient.submit.closures import TracedWork
from psclient.values.outputs import TracedOutputDecoder

Acknowledge = Callable[[int, TracedOutputDecoder, Sequence[Any], bool], None]
"""Records batches that have run. It takes the shard, the output types, the results, and `last`."""


@dataclass(eq=False, repr=False)
class ShardWork:
    """The work of one shard's closure, which runs a step on each batch of the shard.

    Each call runs some batches, and the closure is dispatched again until the shard ends or the
    limit is reached. No batch counts twice, because the closure is inflight on one worker at a
    time, and a batch is acknowledged only when the client has its outputs.

    Attributes:
        iterator: The shard and its position. It is left open if the limit is reached.
        step: The traced step.
        acknowledge: Is called after each call, with the results.
        limit: Limits the batches of all shards together.
        steps_allowed: Returns the most batches that the next call may run within the dispatch
            limit.
    """

    iterator: ShardIterator
    step: TracedWork
    acknowledge: Acknowledge
    limit: BatchLimit
    steps_allowed: Callable[[], int]

    def run(self, runner: RemoteRunner, scope: CancelScope) -> CallReport:
        """Makes one call on a worker. An error in its report names the shard and the batch."""
        iterator = self.iterator
        if self.limit.is_reached(iterator.shard):
            return CallReport([None], steps=0)
        try:
            report = self._run_one_call(runner, scope)
        except tf.errors.OpError as error:
            if health.is_transport_error(error):
                iterator.forget()
                raise
            report = CallReport(error=locate(error, "read_fn", {}, {}))
        if not report.has_more_steps:
            iterator.close()
        elif self.limit.is_reached(iterator.shard):
            return report._replace(results=[None], has_more_steps=False)
        if isinstance(failure := report.error, tf.errors.OpError):
            message = f"At batch {iterator.position} of {iterator.name}: {failure.message}"
            return report._replace(error=type(failure)(None, None, message))
        return report

    def _run_one_call(self, runner: RemoteRunner, scope: CancelScope) -> CallReport:
        """Runs the next batches, acknowledges them, and moves the position past them."""
        iterator, traced = self.iterator, self.step.traced
        began = time.perf_counter()
        if not iterator.is_checked_for(runner.channel, CALL_SECONDS):
            return CallReport(steps=0, has_more_steps=True)
        handle = iterator.handle_on(runner)
        open_seconds = time.perf_counter() - began
        # Twice the planned length, so that it is the clock that ends a call of the usual speed.
        expected = iterator.batches_in(2 * CALL_SECONDS * traced.stats.call_scale)
        reserved = self.limit.reserve(iterator.shard, self.steps_allowed(), expected)
        if not reserved:
            return CallReport(steps=0, has_more_steps=True)
        steps, finished = 0, False
        try:
            source = StepSource(reserved, handle, iterator.element_layout)
            report = runner.call(self.step, source, scope)
            last = not (report.has_more_steps or report.error or report.interrupted)
            self.acknowledge(iterator.shard, traced.decoder, report.results, last)
            steps, finished = len(report.results), last
        finally:
            self.limit.settle(iterator.shard, reserved, steps, finished=finished)
        iterator.position += steps
        if steps and report.seconds:
            traced.stats.seconds = iterator.step_seconds = report.seconds / steps
        # The closure settles with one empty result, and not with those of its batches.
        results: Sequence[None] = [None] if finished else []
        return report._replace(
            results=results,
            steps=steps,
            seconds=open_seconds + (report.seconds or 0),
            input_seconds=open_seconds + report.input_seconds,
        )
