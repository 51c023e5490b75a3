"""Runs the batches of one shard, and has their rows written as a few files."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from psclient.core.cancellation import CancelScope
from psclient.core.deadline import Deadline
from psclient.core.outcome import CallReport
from psclient.data.dataset_internals import EpochState
from psclient.data.epochs.shard_work import ShardWork
from psclient.data.writers.part_files import Names, PartFiles
from psclient.execution.runner import RemoteRunner
from psclient.rpc import tensors
from psclient.rpc.channel import EagerChannel

# A part ends with the call that takes it past either of these. A lost worker costs no more.
FILE_BYTES = 32 << 20
_FILE_SECONDS = 60.0


@dataclasses.dataclass
class _Part:
    """The rows that one worker holds for a shard, from the batch `first` on."""

    channel: EagerChannel
    names: Names
    first: int
    deadline: Deadline
    bytes: int = 0


class PartWork(ShardWork):
    """The work of a shard whose step takes the names of a part, and adds its rows to that.

    The epoch's position moves only when the client hears that a file is whole. The iterator runs
    ahead of that, and goes back if the worker that holds those rows is lost.

    Args:
        files: Gets each file, under `number`, the shard's index and that of its first batch.
        epoch_state: The position to move.
        work: What would run the shard if it wrote nothing.
    """

    def __init__(
        self, files: PartFiles, number: int, epoch_state: EpochState, work: ShardWork
    ) -> None:
        super().__init__(work.iterator, work.step, self._count, work.limit, work.steps_allowed)
        self._files, self._number, self._epoch_state = files, number, epoch_state
        self._part: _Part | None = None
        self._furthest = 0

    def _run_one_call(self, runner: RemoteRunner, scope: CancelScope) -> CallReport:
        if self._part and not self.iterator.is_open_on(runner.channel):
            self._take_over(self._part)
        if not self._part:
            names, first = self._files.begin(runner.channel), self.iterator.position
            self._part = _Part(runner.channel, names, first, Deadline(_FILE_SECONDS))
            self.step = self.step._replace(inputs=[None, tf.constant(names)])
        part, report = self._part, super()._run_one_call(runner, scope)
        last, is_full = bool(report.results), part.bytes >= FILE_BYTES or part.deadline.passed()
        if last or (report.has_more_steps and is_full):
            self._write(part, last=last)
        # A batch that runs again is no progress, or one that kills its workers would never fail.
        steps = min(report.steps or 0, max(0, self.iterator.position - self._furthest))
        self._furthest = max(self._furthest, self.iterator.position)
        return report._replace(steps=steps)

    def _count(self, shard: int, _: Any, results: Sequence[Any], last: bool) -> None:
        assert self._part
        self._part.bytes += sum(int(tensors.decode_array(result[0])) for result in results)

    def _take_over(self, part: _Part) -> None:
        """Ends a part whose reading broke off: has it written, or else goes back to its start."""
        with contextlib.suppress(tf.errors.OpError):
            return self._write(part, last=False)
        self.iterator.close()
        self.iterator.position, self._part = part.first, None

    def _write(self, part: _Part, *, last: bool) -> None:
        shard, batches = self.iterator.shard, self.iterator.position - part.first
        if batches:
            file = self._files.write(part.channel, part.names, batches)
            self._files.written[self._number, shard, part.first] = file
        self._part = None
        with self._epoch_state.lock:
            self._epoch_state.positions.acknowledge(shard, batches, finished=last)
