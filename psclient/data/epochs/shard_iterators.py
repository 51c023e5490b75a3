"""The iterators through which workers read shards.

A shard is opened at a position by skipping the batches before it, which takes as long as reading
them. So an iterator is kept from call to call, and also while `fit` pauses in the middle of a pass.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.remote_tensor_handle_pb2 import RemoteTensorHandle

from psclient.data.dataset_internals import EpochState
from psclient.data.shard_reader import ShardReader, describe_shard
from psclient.execution.runner import RemoteRunner
from psclient.graphs.dataset_seeds import Draw
from psclient.rpc import tensors
from psclient.rpc.channel import EagerChannel
from psclient.rpc.health import ProbedChannel
from psclient.tfcompat.data.datasets import element_layout


class ShardIterator:
    """A position in one shard, with the iterator that is at that position on a worker, if any.

    Attributes:
        shard: The shard's index.
        name: Names the shard in errors.
        position: How many batches have been read. Whoever reads a batch adds to it.
        element_spec: The structure and types of one batch.
        element_layout: The flat tensors of one batch.
        step_seconds: How long each batch took, with its step, in the open iterator's latest call.
    """

    def __init__(self, reader: ShardReader, epoch_state: EpochState, shard: int) -> None:
        positions, layout = epoch_state.positions, epoch_state.layout
        self.shard, self.position = shard, positions.position(shard)
        self.name = " and ".join(describe_shard(layout, each) for each in positions.group(shard))
        self._opener = opener = reader.opener(shard, layout, positions)
        self.element_spec = opener.element_spec
        self.element_layout = element_layout(opener.element_spec)
        self._draw = positions.plan and Draw(positions.plan.seed, positions.epoch, shard)
        self._skips_empty = tf.constant(bool(positions.plan and positions.plan.skips_empty))
        # Set while the shard is open on a worker: that worker's channel, and the iterator there.
        self._open: tuple[EagerChannel, RemoteTensorHandle] | None = None
        self.step_seconds: float | None = None
        self._unchecked: Iterator[Any] | None = layout.check and itertools.chain.from_iterable(
            map(layout.check, positions.group(shard))
        )

    @property
    def worker(self) -> int | None:
        """The index of the worker on which the shard is open, or `None`."""
        return self._open[0].task.index if self._open else None

    def is_open_on(self, channel: EagerChannel) -> bool:
        return bool(self._open and self._open[0] is channel)

    def is_checked_for(self, channel: ProbedChannel, seconds: float) -> bool:
        """Checks for up to `seconds` what a plain server cannot. Returns whether it is done."""
        if self._unchecked is None or self.is_open_on(channel):
            return True
        if not channel.exchange.is_plain:
            return True
        deadline = time.monotonic() + seconds
        try:
            return all(time.monotonic() < deadline for _ in self._unchecked)
        except OSError as error:
            raise tf.errors.DataLossError(None, None, str(error)) from None

    def handle_on(self, runner: RemoteRunner) -> RemoteTensorHandle:
        """Returns the iterator on the runner's worker. A new worker opens it at the position."""
        if not self._open or self._open[0] is not runner.channel:
            self.close()
            function, reseeded, *_, arguments = self._opener
            inputs = [self._skips_empty, *arguments, *function.captured_inputs]
            operands = [tensors.encode_int(self.position), *map(runner.operands.of, inputs)]
            if reseeded and self._draw:
                handle = reseeded.run_and_keep(runner.channel, operands, self._draw)
            else:
                handle = runner.channel.run_and_keep(function, operands, tf.resource)
            self._open, self.step_seconds = (runner.channel, handle), None
        return self._open[1]

    def batches_in(self, seconds: float) -> int:
        """Returns about how many batches would begin within `seconds`.

        It is 1 for a new iterator, whose first read does the skipping and may take any time.
        """
        return 1 + int(seconds / self.step_seconds) if self.step_seconds else 1

    def forget(self) -> None:
        """Drops an iterator that was lost with its worker, so that there is nothing to free."""
        self._open = None

    def close(self) -> None:
        """Frees the iterator on the worker, with its buffers and threads."""
        opened, self._open = self._open, None
        if opened:
            opened[0].release(opened[1])


class OpenShards:
    """The `ShardIterator`s of one dataset that are in use, or are kept for its next run.

    Only the thread that runs the epoch uses it. Whoever makes it must close it.
    """

    def __init__(self) -> None:
        self._iterators: dict[int, ShardIterator] = {}
        self._epoch: tuple[EpochState, int] | None = None  # the state and number they belong to

    def begin_run(self, epoch_state: EpochState) -> list[int]:
        """Returns the shards that are left to run, with those that are open first.

        It frees each iterator that no longer fits, as when a checkpoint was restored meanwhile.
        """
        positions = epoch_state.positions
        remaining, epoch = positions.remaining(), (epoch_state, positions.epoch)
        unfinished = set(remaining) if epoch == self._epoch else set()
        self._epoch = epoch
        for shard, iterator in list(self._iterators.items()):
            fits = shard in unfinished and 0 < iterator.position == positions.position(shard)
            if not fits or iterator.worker is None:
                self._iterators.pop(shard).close()
        return sorted(remaining, key=lambda shard: shard not in self._iterators)

    def iterator(self, reader: ShardReader, epoch_state: EpochState, shard: int) -> ShardIterator:
        """Returns the iterator that is kept for `shard`, or else a new one at its position."""
        if shard not in self._iterators:
            self._iterators[shard] = ShardIterator(reader, epoch_state, shard)
        return self._iterators[shard]

    def end_use(self, iterator: ShardIterator) -> None:
        """Keeps an iterator whose closure has settled only if it is still open."""
        if iterator.worker is None:
            del self._iterators[iterator.shard]

    def close(self) -> None:
        """Frees every iterator. The object can be used again."""
        while self._iterators:
            self._iterators.popitem()[1].close()
