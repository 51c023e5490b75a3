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

from psclient.data.data_record import DataRecorder, DataSource, count_change
from psclient.data.positions import ShardPositions
from psclient.data.shard_reader import ShardReader

FORMAT_VERSION = 2  # of the JSON that `DatasetInternals.serialize` writes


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
        source: What is known about the data. The `from_` constructors set it.
        epoch_state: The current position. `deserialize` replaces this object, which is how a
            running epoch notices that a checkpoint was restored.
    """

    def __init__(
        self, shards: list[Any], read_fn: Callable[[Any], tf.data.Dataset], shuffle_seed: int | None
    ) -> None:
        self.shards = shards
        self.source = DataSource()
        self.epoch_state = EpochState(ShardPositions(len(shards), shuffle_seed))
        self._read_fn = read_fn
        self._in_use = threading.Lock()
        # Set by the first `serialize` in each epoch, because a program may rewrite its files or
        # shuffle its arrays between epochs. It holds that epoch's number and its recorder.
        self._recorder: tuple[int, DataRecorder] | None = None
        # The hash of each text that this dataset wrote or has checked. It is not checked again, so
        # a running job can always go back to one of its own positions.
        self._known_positions: set[int] = set()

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
        copy.source = self.source
        copy.reader = self.reader
        return copy

    def serialize(self) -> str:
        """Returns the position as the JSON that checkpoints hold. Later releases must read it."""
        epoch_state = self.epoch_state
        with epoch_state.lock:
            sums = (
                None if epoch_state.sums is None else [total.tolist() for total in epoch_state.sums]
            )
            position = epoch_state.positions.to_json()
        recorder = self._recorder
        if not recorder or recorder[0] != position["epoch"]:
            recorder = self._recorder = position["epoch"], DataRecorder(self.shards, self.source)
        record = recorder[1].record(position, self._batch_sizes(position))
        text = json.dumps({"version": FORMAT_VERSION, **position, "sums": sums, "data": record})
        self._known_positions.add(hash(text))
        return text

    def deserialize(self, string_value: str | bytes) -> None:
        """Goes to a position that `serialize` returned, or raises and changes nothing."""
        text = string_value if isinstance(string_value, str) else string_value.decode()
        saved = json.loads(text)
        if saved["version"] > FORMAT_VERSION:
            raise ValueError(
                f"This checkpoint holds an epoch position of format {saved['version']}, which "
                "needs a newer psclient."
            )
        positions, count = ShardPositions.from_json(saved), len(self.shards)
        sums = None if saved["sums"] is None else [np.array(total) for total in saved["sums"]]
        changes = [] if hash(text) in self._known_positions else self._changes_since(saved)
        if positions.finished_count == positions.count and (changes or positions.count != count):
            # The saved epoch has read all of its data, so the new data is for the next epoch.
            positions.next_epoch()
            sums = None
        elif changes:
            raise ValueError(
                "This checkpoint was saved in the middle of an epoch, and going on with this "
                f"ShardedDataset would skip or repeat records. {' '.join(changes)} Use the same "
                "data until that epoch ends, or restore without the dataset to start a new epoch."
            )
        else:
            self._known_positions.add(hash(text))
        positions.count = count
        # The running program decides whether to shuffle. If both do, the saved order goes on.
        current_seed = self.epoch_state.positions.seed
        if positions.seed is None or current_seed is None:
            positions.seed = current_seed
        self.epoch_state = EpochState(positions, sums)

    def _changes_since(self, saved: dict[str, Any]) -> list[str]:
        """Returns a sentence for each change to the data that makes a saved position wrong."""
        if not saved["finished"] and not saved["positions"]:
            return []
        if saved["version"] == 1:  # which records only the number of shards
            return count_change(saved["shards"], len(self.shards))
        recorder = DataRecorder(self.shards, self.source)  # a new one sees the data as it is now
        return recorder.changes(saved, saved["data"], self._batch_sizes(saved))

    def _batch_sizes(self, position: dict[str, Any]) -> list[int | None]:
        """Returns the batch size in each partly read shard, or `None` where it is unknown.

        Before the first epoch it uses a trace of `read_fn` that it throws away, because the program
        may not yet have set up all that `read_fn` needs.
        """
        indexes = [index for index, _ in position["positions"] if index < len(self.shards)]
        if self.source.batch_size or not indexes:
            return [self.source.batch_size] * len(indexes)
        if "reader" in vars(self):
            return [self.reader.batch_size(index) for index in indexes]
        reader = ShardReader([self.shards[index] for index in indexes], self._read_fn, warn=False)
        return [reader.batch_size(index) for index in range(len(indexes))]
