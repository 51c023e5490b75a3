"""The shards, reader and position of a `ShardedDataset`, as other psclient code uses them."""

from __future__ import annotations

import contextlib
import copy
import functools
import json
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from psclient.data.data_record import DataRecorder, count_change
from psclient.data.positions import ShardPositions
from psclient.data.shard_layout import Layouts, ShardLayout
from psclient.data.shard_reader import ShardReader, describe_shard
from psclient.graphs.locate import locate

FORMAT_VERSION = 2  # of the JSON that `DatasetInternals.serialize` writes


class EpochState:
    """How far the current epoch has got, and the sum of its outputs so far.

    Attributes:
        positions: The batches that have been acknowledged in each shard.
        layout: The shards that `positions` counts in.
        sums: The sum of each flat output over those batches. It is `None` before the first batch,
            and in an epoch whose outputs are not summed.
        summed_step: The traced step of those outputs, unless it has failed or was in another run.
        lock: Held to change these fields, so that a checkpoint sees values that match.
    """

    def __init__(self, positions: ShardPositions, layouts: Layouts, layout: ShardLayout) -> None:
        self.positions, self._layouts, self.layout = positions, layouts, layout
        self.sums: list[np.ndarray] | None = None
        self.summed_step: Any = None
        self.lock = threading.Lock()

    def next_epoch(self) -> None:
        """Goes to the start of the next epoch."""
        with self.lock:
            self.positions.next_epoch()
            self._start(self._layouts.of_position(self.layout.saved, begun=False, ended=True))

    def rewind(self) -> None:
        """Goes back to the start of the current epoch."""
        with self.lock:
            self.positions.rewind()
            self._start(self._layouts.of_position(self.layout.saved, begun=False, ended=False))

    def has_shards(self) -> bool:
        """Returns whether the epoch has its shards. One that follows files looks for new ones."""
        if not self.layout.shards:
            filled = self._layouts.filled(self.layout)
            with self.lock:
                self._start(filled)
        return bool(self.layout.shards)

    def copy(self) -> EpochState:
        with self.lock:
            positions = ShardPositions.from_json(self.positions.to_json())
            twin = EpochState(positions, self._layouts, self.layout)
            twin.sums = copy.deepcopy(self.sums)
        return twin

    def _start(self, layout: ShardLayout) -> None:
        self.layout, self.positions.count, self.sums = layout, len(layout.shards), None


class DatasetInternals:
    """The contents of one `ShardedDataset`, for the epoch runner and the Keras trainer.

    Attributes:
        seed: Seeds the order if `shuffle` is set, and each random op in `read_fn` with no seed.
        epoch_state: The current position. `deserialize` replaces this object, which is how a
            running epoch notices that a checkpoint was restored.
    """

    def __init__(
        self, layouts: Layouts, read_fn: Callable[[Any], Any], shuffle: bool, seed: int
    ) -> None:
        self.layouts, self.read_fn, self.shuffle, self.seed = layouts, read_fn, shuffle, seed
        self.usual_layout = usual = layouts.usual
        positions = ShardPositions(len(usual.shards), seed if shuffle else None)
        self.epoch_state = EpochState(positions, layouts, usual)
        self._in_use = threading.Lock()
        # Set by the first `serialize` in each epoch, because a program may rewrite its files or
        # shuffle its arrays between epochs. It holds that epoch's number and layout.
        self._recorder: tuple[tuple[int, ShardLayout], DataRecorder] | None = None
        # The hash of each text that this dataset wrote or has checked. It is not checked again, so
        # a running job can always go back to one of its own positions.
        self._known_positions: set[int] = set()

    @functools.cached_property
    def reader(self) -> ShardReader:
        """The traced `read_fn`. It is traced on first use."""
        return ShardReader(self.usual_layout, self.read_fn)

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
        """Returns all the data with the same reader, in order, with a new position at the start."""
        twin = DatasetInternals(Layouts(self.layouts.whole()), self.read_fn, False, self.seed)
        twin.reader = self.reader
        return twin

    def read_in_client(self) -> Iterator[Any]:
        """Yields every batch in order, as this process reads it. The position does not move."""
        layout = self.layouts.whole()
        for index in range(len(layout.shards)):
            try:
                yield from self.reader.read_in_client(index, layout, self.seed)
            except tf.errors.OpError as error:
                raise locate(error, describe_shard(layout, index), {}, {}) from None

    def serialize(self) -> str:
        """Returns the position as the JSON that checkpoints hold. Later releases must read it."""
        epoch_state = self.epoch_state
        with epoch_state.lock:
            sums = epoch_state.sums and [total.tolist() for total in epoch_state.sums]
            position, layout = epoch_state.positions.to_json(), epoch_state.layout
        recorder, key = self._recorder, (position["epoch"], layout)
        if not recorder or recorder[0] != key:
            recorder = self._recorder = key, DataRecorder(layout.shards, layout.source)
        record = recorder[1].record(position, self._batch_sizes(position, layout))
        fields = {**layout.saved, "sums": sums, "data": record}
        text = json.dumps({"version": FORMAT_VERSION, **position, **fields})
        self._known_positions.add(hash(text))
        return text

    def deserialize(self, string_value: str | bytes) -> None:
        """Goes to a position that `serialize` returned, or raises and changes nothing."""
        text = string_value if isinstance(string_value, str) else string_value.decode()
        saved = _in_current_format(json.loads(text))
        positions = ShardPositions.from_json(saved)
        layout = self.layouts.of_position(saved, positions.begun, positions.at_end)
        restored = EpochState(positions, self.layouts, layout)
        restored.sums = None if saved["sums"] is None else [*map(np.array, saved["sums"])]
        is_new = hash(text) not in self._known_positions
        changes = self._changes(saved, layout) if is_new and positions.begun else []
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
        positions.count = count = len(restored.layout.shards)
        if positions.plan and positions.plan.shards > count:  # a later shard must not join a group
            positions.plan = positions.plan._replace(shards=count)
        # The running program decides whether to shuffle. If both do, the saved order goes on.
        current_seed = self.epoch_state.positions.seed
        if positions.seed is None or current_seed is None:
            positions.seed = current_seed
        self.epoch_state = restored

    def _changes(self, saved: dict[str, Any], layout: ShardLayout) -> list[str]:
        """Returns a sentence for each change to the data that makes a saved position wrong."""
        if saved["data"] is None:
            return count_change(saved["shards"], len(layout.shards))
        recorder = DataRecorder(layout.shards, layout.source)  # a new one sees the data as it is
        return recorder.changes(saved, saved["data"], self._batch_sizes(saved, layout))

    def _batch_sizes(self, position: dict[str, Any], layout: ShardLayout) -> list[int | None]:
        """Returns the batch size in each partly read shard, or `None` where it is unknown.

        Before the first epoch it uses a trace of `read_fn` that it throws away, because the program
        may not yet have set up all that `read_fn` needs.
        """
        indexes = [index for index, _ in position["positions"] if index < len(layout.shards)]
        if layout.source.batch_size or not indexes:
            return [layout.source.batch_size] * len(indexes)
        if "reader" in vars(self) and layout is self.usual_layout:
            return [*map(self.reader.batch_size, indexes)]
        reader = ShardReader(
            ShardLayout([layout.shards[i] for i in indexes]), self.read_fn, warn=False
        )
        return [*map(reader.batch_size, range(len(indexes)))]


def _in_current_format(saved: dict[str, Any]) -> dict[str, Any]:
    """Returns a stored position with the fields that an earlier release did not write."""
    if saved["version"] > FORMAT_VERSION:
        raise ValueError(
            f"This checkpoint holds an epoch position of format {saved['version']}, which "
            "needs a newer psclient."
        )
    if saved["version"] == 1:  # which records only the number of shards
        saved["data"] = None
    return {"range_bytes": None, "plan": None, "sizes": [], **saved}
