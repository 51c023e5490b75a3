"""The shards, reader and position of a `ShardedDataset`, as other psclient code uses them."""

from __future__ import annotations

import contextlib
import copy
import json
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from psclient.data.data_record import DataRecorder, count_change
from psclient.data.positions import ShardPositions
from psclient.data.shard_layout import ShardLayout
from psclient.data.shard_reader import ShardReader, describe_shard
from psclient.graphs.locate import locate

FORMAT_VERSION = 2  # of the JSON that `DatasetInternals.serialize` writes


class EpochState:
    """How far the current epoch has got, and the sum of its outputs so far.

    Args:
        usual_layout: The dataset's own layout, which every later epoch has.

    Attributes:
        positions: The batches that have been acknowledged in each shard.
        layout: The shards that `positions` counts in.
        sums: The sum of each flat output over those batches. It is `None` before the first batch,
            and in an epoch whose outputs are not summed.
        lock: Held to change these fields, so that a checkpoint sees values that match.
    """

    def __init__(self, positions: ShardPositions, usual_layout: ShardLayout) -> None:
        self.positions = positions
        self.layout = self._usual_layout = usual_layout
        self.sums: list[np.ndarray] | None = None
        self.lock = threading.Lock()

    def next_epoch(self) -> None:
        """Goes to the start of the next epoch."""
        with self.lock:
            self.positions.next_epoch()
            self._forget_epoch()

    def rewind(self) -> None:
        """Goes back to the start of the current epoch."""
        with self.lock:
            self.positions.rewind()
            self._forget_epoch()

    def copy(self) -> EpochState:
        with self.lock:
            twin = EpochState(
                ShardPositions.from_json(self.positions.to_json()), self._usual_layout
            )
            twin.layout, twin.sums = self.layout, copy.deepcopy(self.sums)
        return twin

    def _forget_epoch(self) -> None:
        self.layout, self.positions.count = self._usual_layout, len(self._usual_layout.shards)
        self.sums = None


class DatasetInternals:
    """The contents of one `ShardedDataset`, for the epoch runner and the Keras trainer.

    Attributes:
        usual_layout: The shards of every epoch but one that a restored position has begun.
        epoch_state: The current position. `deserialize` replaces this object, which is how a
            running epoch notices that a checkpoint was restored.
    """

    def __init__(self, layout: ShardLayout, shuffle_seed: int | None) -> None:
        self.usual_layout = layout
        self.epoch_state = EpochState(ShardPositions(len(layout.shards), shuffle_seed), layout)
        self._in_use = threading.Lock()
        # Set by the first `serialize` in each epoch, because a program may rewrite its files or
        # shuffle its arrays between epochs. It holds that epoch's number and layout.
        self._recorder: tuple[tuple[int, ShardLayout], DataRecorder] | None = None
        # The hash of each text that this dataset wrote or has checked. It is not checked again, so
        # a running job can always go back to one of its own positions.
        self._known_positions: set[int] = set()

    @property
    def shards(self) -> Sequence[Any]:
        """The shards of the current epoch."""
        return self.epoch_state.layout.shards

    @property
    def reader(self) -> ShardReader:
        """The traced `read_fn` of the current epoch."""
        return self.epoch_state.layout.reader

    @contextlib.contextmanager
    def reserved(self) -> Iterator[EpochState]:
        """Gives the epoch state to one caller at a time, and raises for a second caller."""
        if not self._in_use.acquire(blocking=False):
            raise RuntimeError("This ShardedDataset is in the middle of another run_epoch call.")
        try:
            yield self.epoch_state
        finally:
            self._in_use.release()

    def bookmark(self) -> EpochState:
        """Returns the position of now, for `go_back` in this process. It reads no data."""
        return self.epoch_state.copy()

    def go_back(self, bookmark: EpochState) -> None:
        self.epoch_state = bookmark.copy()

    def rewind(self) -> None:
        """Goes to the start of the current epoch, in a way that a running epoch notices."""
        (rewound := self.bookmark()).rewind()
        self.epoch_state = rewound

    def unshuffled_copy(self) -> DatasetInternals:
        """Returns the same shards and reader, in order, with a new position at the start."""
        return DatasetInternals(self.usual_layout, None)

    def read_in_client(self) -> Iterator[Any]:
        """Yields every batch in order, as this process reads it. The position does not move."""
        layout = self.usual_layout
        for index in range(len(layout.shards)):
            try:
                yield from layout.reader.read_in_client(index)
            except tf.errors.OpError as error:
                raise locate(error, describe_shard(layout.shards, index), {}, {}) from None

    def serialize(self) -> str:
        """Returns the position as the JSON that checkpoints hold. Later releases must read it."""
        epoch_state = self.epoch_state
        with epoch_state.lock:
            sums = (
                None if epoch_state.sums is None else [total.tolist() for total in epoch_state.sums]
            )
            position, layout = epoch_state.positions.to_json(), epoch_state.layout
        recorder, key = self._recorder, (position["epoch"], layout)
        if not recorder or recorder[0] != key:
            recorder = self._recorder = key, DataRecorder(layout.shards, layout.source)
        record = recorder[1].record(position, _batch_sizes(position, layout))
        fields = {"range_bytes": layout.range_bytes, "sums": sums, "data": record}
        text = json.dumps({"version": FORMAT_VERSION, **position, **fields})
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
        positions = ShardPositions.from_json(saved)
        restored = EpochState(positions, self.usual_layout)
        layout = restored.layout = self._layout_of(saved)
        restored.sums = None if saved["sums"] is None else [*map(np.array, saved["sums"])]
        changes = [] if hash(text) in self._known_positions else _changes_since(saved, layout)
        if positions.at_end and (changes or positions.count != len(layout.shards)):
            # The saved epoch has read all of its data, so the new data is for the next epoch.
            restored.next_epoch()
        elif changes:
            raise ValueError(
                "This checkpoint was saved in the middle of an epoch, and going on with this "
                f"ShardedDataset would skip or repeat records. {' '.join(changes)} Use the same "
                "data until that epoch ends, or restore without the dataset to start a new epoch."
            )
        else:
            self._known_positions.add(hash(text))
        positions.count = len(restored.layout.shards)
        # The running program decides whether to shuffle. If both do, the saved order goes on.
        current_seed = self.epoch_state.positions.seed
        if positions.seed is None or current_seed is None:
            positions.seed = current_seed
        self.epoch_state = restored

    def _layout_of(self, saved: dict[str, Any]) -> ShardLayout:
        """Returns the layout in which a saved position counts."""
        usual, range_bytes = self.usual_layout, saved.get("range_bytes")
        if not usual.with_range_bytes or not _has_begun(saved):
            return usual
        for known in (usual, self.epoch_state.layout):
            if known.range_bytes == range_bytes:
                return known
        return usual.with_range_bytes(range_bytes)


def _has_begun(position: dict[str, Any]) -> bool:
    return bool(position["finished"] or position["positions"])


def _changes_since(saved: dict[str, Any], layout: ShardLayout) -> list[str]:
    """Returns a sentence for each change to the data that makes a saved position wrong."""
    if not _has_begun(saved):
        return []
    if saved["version"] == 1:  # which records only the number of shards
        return count_change(saved["shards"], len(layout.shards))
    recorder = DataRecorder(layout.shards, layout.source)  # a new one sees the data as it is now
    return recorder.changes(saved, saved["data"], _batch_sizes(saved, layout))


def _batch_sizes(position: dict[str, Any], layout: ShardLayout) -> list[int | None]:
    """Returns the batch size in each partly read shard, or `None` where it is unknown.

    Before the first epoch it uses a trace of `read_fn` that it throws away, because the program
    may not yet have set up all that `read_fn` needs.
    """
    indexes = [index for index, _ in position["positions"] if index < len(layout.shards)]
    if layout.source.batch_size or not indexes:
        return [layout.source.batch_size] * len(indexes)
    if "reader" in vars(layout):
        return [layout.reader.batch_size(index) for index in indexes]
    reader = ShardReader([layout.shards[index] for index in indexes], layout.read_fn, warn=False)
    return [reader.batch_size(index) for index in range(len(indexes))]
