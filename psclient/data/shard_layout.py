"""One way of dividing a dataset into shards, with the function that reads them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from psclient.data.data_record import DataSource
from psclient.data.shard_reader import ShardReader


@dataclasses.dataclass(eq=False)
class ShardLayout:
    """The shards of a dataset and their `read_fn`.

    A position counts in one layout. Files can be divided in several ways, so a restored position
    brings back the layout in which it was saved, until its epoch ends.

    Attributes:
        shards: The shards, as the user or a `from_` constructor gave them.
        read_fn: Takes one shard, and returns its batches.
        source: What is known about the data.
        current_shard: Returns the shard of an index as it is to be read now. It is set if that
            can differ from the entry in `shards`.
        range_bytes: The least size of the ranges into which large files are cut. It is 0 if none
            is cut, and `None` in the layout of format 1, where even a hidden file is a shard.
        with_range_bytes: Returns the layout for another `range_bytes`. It is set for files only.
    """

    shards: Sequence[Any]
    read_fn: Callable[[Any], tf.data.Dataset]
    source: DataSource = dataclasses.field(default_factory=DataSource)
    current_shard: Callable[[int], Any] | None = None
    range_bytes: int | None = 0
    with_range_bytes: Callable[[int | None], ShardLayout] | None = None

    @functools.cached_property
    def reader(self) -> ShardReader:
        """The traced `read_fn`. It is traced on first use."""
        return ShardReader(self.shards, self.read_fn, self.current_shard)

    def mapped(self, fn: Callable[..., Any]) -> ShardLayout:
        """Returns the same shards, with `fn` applied to each batch."""
        read_fn, other = self.read_fn, self.with_range_bytes
        return dataclasses.replace(
            self,
            read_fn=lambda shard: _mapped(read_fn(shard), fn),
            with_range_bytes=(lambda size: other(size).mapped(fn)) if other else None,
        )


def _mapped(batches: Any, fn: Callable[..., Any]) -> Any:
    """Applies `fn` ahead of the step. A value that is no dataset is left for `ShardReader`."""
    return batches.map(fn).prefetch(1) if isinstance(batches, tf.data.Dataset) else batches
