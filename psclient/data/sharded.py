"""`ShardedDataset`: data in pieces, and the place that an epoch has reached in them."""

from __future__ import annotations

import functools
import json
import numbers
import os
import secrets
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from psclient.data import csv_files, sources
from psclient.data.positions import ShardPositions
from psclient.data.reading import ShardReader

FORMAT_VERSION = 1

Pattern = str | os.PathLike[str]


class EpochState:
    """A ledger, and the sums of the batches that it has acknowledged. Change both under `lock`."""

    def __init__(self, positions: ShardPositions, sums: list[np.ndarray] | None = None) -> None:
        self.positions = positions
        self.sums = sums
        self.lock = threading.Lock()

    def next_epoch(self) -> None:
        with self.lock:
            self.positions.next_epoch()
            self.sums = None


class ShardedDataset(tf.train.experimental.PythonState):
    """Data in shards that any worker can read, for `Client.run_epoch`.

    Pass it to `Client.checkpoint` to save the place that its epoch has reached.

    Args:
        shards: File names, numbers, arrays, or tuples or dicts of those. Several for each worker
            keep all busy to the end.
        read_fn: Takes one shard, and returns a finite `tf.data.Dataset` of batches. Its ops run on
            the worker. **It must be deterministic**, because a shard is resumed by skipping the
            batches that are done. It is traced once, with the shard as tensors. If it needs the
            Python value it is traced for each shard, which is slower.
        shuffle: Whether to hand out the shards in another order each epoch.
        seed: Makes those orders repeatable.
    """

    def __init__(
        self,
        shards: Iterable[Any],
        read_fn: Callable[[Any], tf.data.Dataset],
        *,
        shuffle: bool = False,
        seed: int | None = None,
    ) -> None:
        if isinstance(shards, str | bytes | Mapping) or not isinstance(shards, Iterable):
            raise ValueError(
                f"shards must be a list, not {shards!r}. For a file pattern, use "
                "ShardedDataset.from_files."
            )
        if not callable(read_fn):
            raise ValueError(f"read_fn must be a function of one shard, not {read_fn!r}.")
        if seed is not None and not isinstance(seed, numbers.Integral):
            raise ValueError(f"seed must be a whole number, not {seed!r}.")
        self._shards = list(shards)
        if not self._shards:
            raise ValueError("shards is empty: there must be at least one.")
        self._read_fn = read_fn
        seed = secrets.randbits(63) if seed is None else int(seed)
        self._epoch_state = EpochState(ShardPositions(len(self._shards), seed if shuffle else None))
        self._in_use = threading.Lock()

    @classmethod
    def from_files(
        cls, pattern: Pattern, read_fn: Callable[[Any], tf.data.Dataset], **order: Any
    ) -> ShardedDataset:
        """One shard for each file that matches `pattern`. `order` is `shuffle` and `seed`."""
        return cls(sources.matching(pattern), read_fn, **order)

    @classmethod
    def from_tfrecords(
        cls,
        pattern: Pattern,
        batch_size: int,
        features: Mapping[str, Any] | None = None,
        **order: Any,
    ) -> ShardedDataset:
        """Batches of records, parsed by `tf.io.parse_example` if there are `features`.

        A file whose name ends in ".gz" is decompressed, here and in `from_text`.
        """
        return cls.from_files(pattern, sources.record_reader(batch_size, features), **order)

    @classmethod
    def from_text(cls, pattern: Pattern, batch_size: int, **order: Any) -> ShardedDataset:
        """Batches of lines, without their line ends."""
        return cls.from_files(pattern, sources.line_reader(batch_size), **order)

    @classmethod
    def from_csv(
        cls, pattern: Pattern, batch_size: int, columns: Mapping[str, Any], **order: Any
    ) -> ShardedDataset:
        """Batches of rows, as a dict of columns.

        The header and the separator are found by the columns' names, whatever their case and
        spacing. Lines above the header, and empty rows, are skipped.

        Args:
            columns: For each name, a `tf.DType` if every row has a value, or else a default.
        """
        return cls(*csv_files.plan(sources.matching(pattern), batch_size, columns), **order)

    @classmethod
    def from_arrays(
        cls, arrays: Any, batch_size: int, *, shard_size: int | None = None, **order: Any
    ) -> ShardedDataset:
        """Batches of rows of an array, or of a tuple or dict of arrays of one length.

        A worker is sent one shard at a time.

        Args:
            shard_size: Rows in a shard. By default there are 32 shards, or more of 16 MB.
        """
        shards = sources.split(arrays, batch_size, shard_size)
        return cls(shards, functools.partial(sources.read_rows, batch_size), **order)

    @property
    def epoch(self) -> int:
        """How many epochs have been completed. A checkpoint restores it."""
        return self._epoch_state.positions.epoch

    def serialize(self) -> str:
        """The place, as the JSON that a checkpoint holds. Every later release must read it."""
        place = self._epoch_state
        with place.lock:
            sums = None if place.sums is None else [total.tolist() for total in place.sums]
            return json.dumps(
                {"version": FORMAT_VERSION, **place.positions.to_json(), "sums": sums}
            )

    def deserialize(self, string_value: str | bytes) -> None:
        """Goes to a place that `serialize` gave."""
        state = json.loads(string_value)
        if state["version"] > FORMAT_VERSION:
            raise ValueError(
                f"This checkpoint holds an epoch position of format {state['version']}, which "
                "needs a newer psclient."
            )
        positions = ShardPositions.from_json(state)
        if positions.count != len(self._shards):
            raise ValueError(
                f"This checkpoint holds a position in {positions.count} shards, but the "
                f"ShardedDataset has {len(self._shards)}. It needs the same shards, in order."
            )
        if None in (
            positions.seed,
            self._epoch_state.positions.seed,
        ):  # whether to shuffle is today's choice
            positions.seed = self._epoch_state.positions.seed
        sums = None if state["sums"] is None else [np.array(total) for total in state["sums"]]
        self._epoch_state = EpochState(positions, sums)

    @functools.cached_property
    def _reader(self) -> ShardReader:
        return ShardReader(self._shards, self._read_fn)
