"""The two ways to collect the outputs of an epoch's batches: as a sum, or one by one.

Workers' threads call `acknowledge`, which stores the outputs and moves the shard's position under
one lock. The thread that runs the epoch calls the other methods.
"""

from __future__ import annotations

import collections
import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from psclient.core.closure import Closure
from psclient.data.dataset_internals import EpochState
from psclient.data.epochs import totals
from psclient.data.epochs.shard_work import ShardWork
from psclient.data.epochs.totals import EpochProgress
from psclient.rpc import tensors
from psclient.submit.closures import TracedWork
from psclient.tfcompat.tracing.function_definitions import nodes_of
from psclient.values.outputs import TracedOutputDecoder
from psclient.values.remote_value import RemoteValue

# The most results in one call. The client has several copies of them while it decodes that.
_CALL_BYTES = 2 << 20


class OutputSummer:
    """Sums the outputs of an epoch's batches, for `Client.run_epoch`.

    Args:
        epoch_state: Holds the sums, so that a checkpoint saves them with the position.
        step: The traced step. If another has begun the epoch, that one's batches do not count.
    """

    def __init__(self, epoch_state: EpochState, step: TracedWork) -> None:
        self._epoch_state, self._spec = epoch_state, step.traced.decoder.spec
        totals.check_summable(self._spec)
        positions, last = epoch_state.positions, epoch_state.summed_step or step.concrete
        if (by_fit := positions.plan and positions.plan.skips_empty) and positions.at_end:
            epoch_state.next_epoch()
        elif by_fit and positions.begun:
            raise ValueError(
                "fit has read a part of this ShardedDataset's epoch, so the total would lack those "
                "batches. Give run_epoch a dataset of its own, which begins at the start."
            )
        fits = epoch_state.sums is not None and totals.match_spec(epoch_state.sums, self._spec)
        if positions.batches and not (fits and _is_same(last, step.concrete)):
            warnings.warn(
                "This epoch was begun by another step, so its result will cover only the batches "
                "from here on.",
                stacklevel=4,
            )
            with epoch_state.lock:
                epoch_state.sums, positions.batches = None, 0
        epoch_state.summed_step = step.concrete

    def acknowledge(
        self, shard: int, outputs: TracedOutputDecoder, results: Sequence[Any], last: bool
    ) -> None:
        """Adds the `results` of a shard's next batches. `last` says that the shard is finished."""
        epoch_state, output_count = self._epoch_state, len(outputs.dtypes)
        arrays = [[*map(tensors.decode_array, result[:output_count])] for result in results]
        with epoch_state.lock:
            if arrays:
                epoch_state.sums = totals.add(epoch_state.sums, arrays)
            epoch_state.positions.acknowledge(shard, len(arrays), finished=last)

    def progress(self) -> EpochProgress:
        """Returns the epoch's counts and its total so far."""
        epoch_state, positions = self._epoch_state, self._epoch_state.positions
        with epoch_state.lock:
            sums = totals.zeros(self._spec) if epoch_state.sums is None else epoch_state.sums
            total = totals.pack(sums, self._spec)
            return EpochProgress(
                positions.epoch, positions.count, positions.finished_count, positions.batches, total
            )


class BatchResults:
    """Keeps each batch's result until it is taken as a finished `RemoteValue`, for the trainer.

    Args:
        epoch_state: The position to move.
        ordered: Whether to hold a shard's values back until all earlier shards are finished.
        most: How many values may be taken in all. Any later ones are dropped.
    """

    def __init__(self, epoch_state: EpochState, ordered: bool, most: int | None = None) -> None:
        self._room = most
        self._epoch_state = epoch_state
        self._ordered = ordered
        self._shard_order = collections.deque(epoch_state.positions.remaining() * ordered)
        # The results of each call. A `RemoteValue` may take more memory than its outputs do.
        self._calls: dict[int, list[tuple[TracedOutputDecoder, Sequence[Any]]]] = {}
        self._finished_shards: set[int] = set()
        self._batches_in_call = 1

    def in_small_calls(self, work: ShardWork) -> ShardWork:
        """Returns the same work, with calls that end before their results are large."""
        return dataclasses.replace(
            work, steps_allowed=lambda: min(work.steps_allowed(), self._batches_in_call)
        )

    def acknowledge(
        self, shard: int, outputs: TracedOutputDecoder, results: Sequence[Any], last: bool
    ) -> None:
        """Keeps the `results` of a shard's next batches. `last` says that the shard is finished."""
        if results:
            self._batches_in_call = 1 + _CALL_BYTES // max(1, sum(map(len, results[0])))
        with self._epoch_state.lock:
            self._epoch_state.sums = None  # which would lack these batches
            self._calls.setdefault(shard, []).append((outputs, results))
            self._epoch_state.positions.acknowledge(shard, len(results), finished=last)
            if last:
                self._finished_shards.add(shard)

    def take(self) -> Iterator[RemoteValue]:
        """Removes and yields the values that are not held back, and frees them as it goes."""
        with self._epoch_state.lock:
            shards = self._releasable_shards() if self._ordered else list(self._calls)
            calls = collections.deque(c for shard in shards for c in self._calls.pop(shard, ()))
        while calls:
            outputs, results = calls.popleft()
            if self._room is not None:
                results = results[: self._room]
                self._room -= len(results)
            for result in results:
                (closure := Closure()).settle(result)
                yield RemoteValue(closure, outputs)

    def _releasable_shards(self) -> list[int]:
        """Returns the finished shards at the front of the order, and the first unfinished one."""
        shards = []
        while self._shard_order and self._shard_order[0] in self._finished_shards:
            shards.append(self._shard_order.popleft())
        return [*shards, self._shard_order[0]] if self._shard_order else shards


def _is_same(*functions: Any) -> bool:
    """Returns whether two traces have the same ops, constants and variables."""
    graphs = (nodes_of(function.graph.as_graph_def()) for function in functions)
    ops = (sorted((n.op, str(n.attr.get("value"))) for n in nodes) for nodes in graphs)
    first, second = ([*map(id, function.graph.external_captures)] for function in functions)
    return functions[0] is functions[1] or (first == second and next(ops) == next(ops))
