"""The shards, reader and position of a `ShardedDataset`, as other psclient code uses them."""

from __future__ import annotations

import contextlib
import functools
import json
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from psclient.data.positions import ShardPositions
from psclient.data.shard_reader import ShardReader

FORMAT_VERSION = 1  # of the JSON that `DatasetInternals.serialize` writes


class EpochState:
    """How far the current epoch has got, and the sum of its outputs so far.

    Attributes:
        positions: The batches that have been acknowledged in each shard.
        sums: The sum of each flat output over those batches. It is `None` before the first batch,
            and in an epoch whose outputs are not summed.
        lock: Held to change both fields, so that a checkpoint sees a pair that matches.
    """

    def __init__(self, positions: ShardPositions, sums: list[np.ndarray] | None = None) -> None:
        self.positions = positions
        self.sums = sums
        self.lock = threading.Lock()

    def next_epoch(self) -> None:
        """Goes to the start of the next epoch."""
        with self.lock:
            self.positions.next_epoch()
            self.sums = None


class DatasetInternals:
    """The contents of one `ShardedDataset`, for the epoch runner and the Keras trainer.

    Attributes:
        shards: The shards, as the user gave them.
        epoch_state: The current position. `deserialize` replaces this object, which is how a
            running epoch notices that a checkpoint was restored.
    """

    def __init__(
        self, shards: list[Any], read_fn: Callable[[Any], tf.data.Dataset], shuffle_seed: int | None
    ) -> None:
        self.shards = shards
        self.epoch_state = EpochState(ShardPositions(len(shards), shuffle_seed))
        self._read_fn = read_fn
        self._in_use = threading.Lock()

    @functools.cached_property
    def reader(self) -> ShardReader:
        """The traced `read_fn`. It is traced on first use."""
        return ShardReader(self.shards, self._read_fn)

    @contextlib.contextmanager
    def reserved(self) -> Iterator[EpochState]:
        """Gives the epoch state to one caller at a time, and raises for a second caller."""
        if not self._in_use.acquire(blocking=False):
            raise RuntimeError("This ShardedDataset is in the middle of another run_epoch call.")
        try:
            yield self.epoch_state
        finally:
            self._in_use.release()

    def unshuffled_copy(self) -> DatasetInternals:
        """Returns the same shards and reader, in order, with a new position at the start."""
        copy = DatasetInternals(self.shards, self._read_fn, None)
        copy.reader = self.reader
        return copy

    def serialize(self) -> str:
        """Returns the position as the JSON that checkpoints hold. Later releases must read it."""
        epoch_state = self.epoch_state
        with epoch_state.lock:
            sums = (
                None if epoch_state.sums is None else [total.tolist() for total in epoch_state.sums]
            )
            return json.dumps(
                {"version": FORMAT_VERSION, **epoch_state.positions.to_json(), "sums": sums}
            )

    def deserialize(self, string_value: str | bytes) -> None:
        """Goes to a position that `serialize` returned, or raises if it is for other shards."""
        saved = json.loads(string_value)
        if saved["version"] > FORMAT_VERSION:
            raise ValueError(
                f"This checkpoint holds an epoch position of format {saved['version']}, which "
                "needs a newer psclient."
            )
        positions = ShardPositions.from_json(saved)
        if positions.count != len(self.shards):
            raise ValueError(
                f"This checkpoint holds a position in {positions.count} shards, but the "
                f"ShardedDataset has {len(self.shards)}. It needs the same shards, in order."
            )
        # The running program decides whether to shuffle. If both do, the saved order goes on.
        current_seed = self.epoch_state.positions.seed
        if positions.seed is None or current_seed is None:
            positions.seed = current_seed
        sums = None if saved["sums"] is None else [np.array(total) for total in saved["sums"]]
        self.epoch_state = EpochState(positions, sums)
