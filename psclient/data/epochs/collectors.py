"""What becomes of the results of an epoch's batches. Workers' threads call `acknowledge`."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Sequence
from typing import Any

from psclient.core.closure import Closure
from psclient.data.epochs import totals
from psclient.data.epochs.progress import EpochProgress
from psclient.data.sharded import EpochState
from psclient.rpc import tensors
from psclient.values.outputs import TracedOutputs
from psclient.values.remote_value import RemoteValue


class OutputSummer:
    """Sums the outputs of a step, whose structure is `spec`, at a dataset's place."""

    def __init__(self, state: EpochState, spec: Any) -> None:
        totals.check_summable(spec)
        self._epoch_state = state
        self._spec = spec
        if state.sums is not None and not totals.fit(state.sums, spec):
            warnings.warn(
                "This epoch was begun by a step with other outputs, so its total will cover only "
                "the batches from here on.",
                stacklevel=4,
            )
            state.sums = None

    def acknowledge(
        self, shard: int, outputs: TracedOutputs, results: Sequence[Any], last: bool
    ) -> None:
        state, width = self._epoch_state, len(outputs.dtypes)
        arrays = [[*map(tensors.decode_array, result[:width])] for result in results]
        with state.lock:
            if arrays:
                state.sums = totals.add(state.sums, arrays)
            state.positions.acknowledge(shard, len(arrays), finished=last)

    def progress(self) -> EpochProgress:
        state, positions = self._epoch_state, self._epoch_state.positions
        with state.lock:
            sums = totals.zeros(self._spec) if state.sums is None else state.sums
            total = totals.pack(sums, self._spec)
            return EpochProgress(
                positions.epoch, positions.count, positions.finished, positions.batches, total
            )


class BatchResults:
    """Keeps a value for each batch until it is taken: in the order of the shards, if `ordered`."""

    def __init__(self, state: EpochState, ordered: bool) -> None:
        self._epoch_state = state
        self._ordered = ordered
        self._turns = collections.deque(state.positions.remaining())
        self._values: dict[int, list[RemoteValue]] = {}
        self._ended: set[int] = set()

    def acknowledge(
        self, shard: int, outputs: TracedOutputs, results: Sequence[Any], last: bool
    ) -> None:
        closures = [Closure() for _ in results]
        for closure, result in zip(closures, results, strict=True):
            closure.settle(result)
        with self._epoch_state.lock:
            self._values.setdefault(shard, []).extend(RemoteValue(c, outputs) for c in closures)
            self._epoch_state.positions.acknowledge(shard, len(results), finished=last)
            if last:
                self._ended.add(shard)

    def take(self) -> list[RemoteValue]:
        with self._epoch_state.lock:
            shards = self._due() if self._ordered else list(self._values)
            return [value for shard in shards for value in self._values.pop(shard, ())]

    def _due(self) -> list[int]:
        due = []
        while self._turns and self._turns[0] in self._ended:
            due.append(self._turns.popleft())
        return [*due, self._turns[0]] if self._turns else due
