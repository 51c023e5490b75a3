"""The ways in which a dataset is divided into shards."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from psclient.data.data_record import DataSource


class Reading(NamedTuple):
    """The shards that one iterator reads.

    Attributes:
        shards: Their indexes. There are several only if their rows are mixed.
        seed: Mixes their rows. With `None` the rows stay in order.
        sizes: The size that the file of each opened shard had then, if the batches depend on it.
            Opening a shard adds to it.
    """

    shards: Sequence[int]
    seed: int | None
    sizes: dict[int, int]


@dataclasses.dataclass(eq=False)
class ShardLayout:
    """One division of a dataset into shards. A position counts in one layout.

    Attributes:
        shards: The shards, as the user or a `from_` constructor gave them.
        source: What is known about the data.
        load: Returns what psclient's own `read_fn` takes for a reading. Without it, `read_fn` is
            the user's, and takes one shard.
        saved: What a position holds, so that `Layouts.of_position` can make this layout again.
        check: Takes a shard's index, and looks in the client for damage that a plain server would
            miss. It yields after each piece of that work.
    """

    shards: Sequence[Any]
    source: DataSource = dataclasses.field(default_factory=DataSource)
    load: Callable[[Reading], Any] | None = None
    saved: dict[str, Any] = dataclasses.field(default_factory=lambda: {"range_bytes": 0})
    check: Callable[[int], Iterator[Any]] | None = None


class Layouts:
    """The layout of each epoch of a dataset. In this base class they are all the `usual` one.

    Attributes:
        label: The column that is the target of each batch, or a list of them, if the reader knows.
    """

    label: str | Sequence[str] | None = None

    def __init__(self, usual: ShardLayout) -> None:
        self.usual = usual

    def of_position(self, position: dict[str, Any], begun: bool, ended: bool) -> ShardLayout:
        """Returns the layout in which a saved position counts.

        With `ended` and not `begun` it is that of the next epoch, which may have no shards yet.
        """
        return self.usual

    def filled(self, layout: ShardLayout) -> ShardLayout:
        """Returns a layout that was waiting for shards, with any that have come."""
        return layout

    def whole(self) -> ShardLayout:
        """Returns the layout of all the data that there is now."""
        return self.usual
