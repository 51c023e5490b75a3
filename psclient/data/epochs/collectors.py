"""What becomes of the results of an epoch's batches. Workers' threads call `acknowledge`."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Sequence
from typing import Any

from psclient.core.closure import Closure
from psclient.data.epochs import totals
from psclient.data.epochs.progress import EpochProgress
from psclient.data.sharded import Place
from psclient.rpc import tensors
from psclient.values.outputs import TracedOutputs
from psclient.values.remote_value import RemoteValue


class Tally:
    """Sums the outputs of a step, whose structure is `spec`, at a dataset's place."""

    def __init__(self, place: Place, spec: Any) -> None:
        totals.check_summable(spec)
        self._place = place
        self._spec = spec
        if place.sums is not None and not totals.fit(place.sums, spec):
            warnings.warn(
                "This epoch was begun by a step with other outputs, so its total will cover only "
                "the batches from here on.",
                stacklevel=4,
            )
            place.sums = None

    def acknowledge(
        self, shard: int, outputs: TracedOutputs, results: Sequence[Any], last: bool
    ) -> None:
        place, width = self._place, len(outputs.dtypes)
        arrays = [[*map(tensors.decode_array, result[:width])] for result in results]
        with place.lock:
            if arrays:
                place.sums = totals.add(place.sums, arrays)
            place.ledger.acknowledge(shard, len(arrays), finished=last)

    def progress(self) -> EpochProgress:
        place, ledger = self._place, self._place.ledger
        with place.lock:
            sums = totals.zeros(self._spec) if place.sums is None else place.sums
            total = totals.pack(sums, self._spec)
            return EpochProgress(ledger.epoch, ledger.count, ledger.finished, ledger.batches, total)


class Arrivals:
    """Keeps a value for each batch until it is taken: in the order of the shards, if `ordered`."""

    def __init__(self, place: Place, ordered: bool) -> None:
        self._place = place
        self._ordered = ordered
        self._turns = collections.deque(place.ledger.remaining())
        self._values: dict[int, list[RemoteValue]] = {}
        self._ended: set[int] = set()

    def acknowledge(
        self, shard: int, outputs: TracedOutputs, results: Sequence[Any], last: bool
    ) -> None:
        closures = [Closure() for _ in results]
        for closure, result in zip(closures, results, strict=True):
            closure.settle(result)
        with self._place.lock:
            self._values.setdefault(shard, []).extend(RemoteValue(c, outputs) for c in closures)
            self._place.ledger.acknowledge(shard, len(results), finished=last)
            if last:
                self._ended.add(shard)

    def take(self) -> list[RemoteValue]:
        with self._place.lock:
            shards = self._due() if self._ordered else list(self._values)
            return [value for shard in shards for value in self._values.pop(shard, ())]

    def _due(self) -> list[int]:
        due = []
        while self._turns and self._turns[0] in self._ended:
            due.append(self._turns.popleft())
        return [*due, self._turns[0]] if self._turns else due
