"""Describes the data that a saved epoch position refers to, and checks it at a restore.

A position gives shards by their index, and counts batches. So it is right for other data if each
shard that was begun, which means finished or partly read, is the same and has the same index, and
if each partly read shard is cut into the same batches. Nothing else is required.

The record stays small however many shards there are. They are divided into at most `_MAX_GROUPS`
groups of neighbours. The first begun shard of a group has a whole fingerprint in the record, and
the other begun shards of the group share a checksum.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from psclient.data.fingerprints import Fingerprint, checksum, fingerprint

_MAX_GROUPS = 500
_SHARDS_TO_NAME = 3  # in one error message


@dataclass(frozen=True)
class DataSource:
    """What the constructor of a `ShardedDataset` knows about its data.

    Attributes:
        reader: The name of the constructor, or "read_fn" if the user's function reads the shards.
        batch_size: It is `None` if the user's function makes the batches.
        files: The size of each file, by path. It is empty unless the shards come from a pattern.
        shard_keys: What identifies each shard, such as a path or a path and a range within it. If
            it is empty, the shards themselves do.
        mixes: What `shuffle` mixes within the shards. It is empty if only their order can change.
        rows: The length of the arrays. Only `from_arrays` sets it.
        shard_size: The rows in a shard. Only `from_arrays` sets it.
    """

    reader: str = "read_fn"
    batch_size: int | None = None
    files: Mapping[str, int | None] = field(default_factory=dict)
    shard_keys: Sequence[Any] = ()
    mixes: str = ""
    rows: int | None = None
    shard_size: int | None = None


class DataRecorder:
    """Writes and checks the record of one dataset's data. It looks at each shard only once.

    Here a `position` is what `ShardPositions.to_json` returns. `batch_sizes` has the size in each
    of its partly read shards, or `None` where that is unknown.

    Args:
        shards: The dataset's shards.
        source: What its constructor knows.
    """

    def __init__(self, shards: Sequence[Any], source: DataSource) -> None:
        self._shards = source.shard_keys or shards
        self._source = source
        self._fingerprints: dict[int, Fingerprint] = {}
        self._named_checksums: dict[int, int] = {}
        self._nameless_checksums: dict[int, int] = {}

    def record(self, position: Mapping[str, Any], batch_sizes: list[int | None]) -> dict[str, Any]:
        """Returns the record for `position` as JSON values. Checkpoints hold these keys."""
        source = self._source
        return {
            "reader": self._reader(position),
            "rows": source.rows,
            "shard_size": source.shard_size,
            "batch_sizes": batch_sizes,
            "groups": [
                [self._fingerprint(first), *self._checksums(others)]
                for first, *others in _groups(position)
            ],
        }

    def changes(
        self, position: Mapping[str, Any], record: Mapping[str, Any], batch_sizes: list[int | None]
    ) -> list[str]:
        """Returns a sentence for each change since `record`, or none if `position` still fits."""
        source, count = self._source, len(self._shards)
        shard_changes = list(self._shard_changes(position, record))
        changes = []
        if position["positions"]:  # those shards must be cut into the same batches
            changes += _change("The reader", record["reader"], self._reader(position))
            pairs = zip(record["batch_sizes"], batch_sizes, strict=False)
            changes += [c for a, b in pairs if a and b for c in _change("The batch size", a, b)][:1]
        # The user's own shards may mean something else when there are more, as in "part 2 of 8".
        may_resize = source.files or source.rows
        if shard_changes or (position["shards"] != count and not may_resize):
            if record["rows"] and source.rows:
                changes += _change("The length of the arrays", record["rows"], source.rows)
                changes += _change("The shard size", record["shard_size"], source.shard_size)
            changes += count_change(position["shards"], count)
        changes += shard_changes[:_SHARDS_TO_NAME]
        if len(shard_changes) > _SHARDS_TO_NAME:
            changes.append("More shards have changed too.")
        return changes

    def _reader(self, position: Mapping[str, Any]) -> str:
        """Returns what makes the batches. A release that cannot mix rows sees a change in this."""
        source, is_mixed = self._source, position["plan"] and position["plan"]["groups"]
        return f"{source.reader}, mixing {source.mixes or 'nothing'}" if is_mixed else source.reader

    def _shard_changes(
        self, position: Mapping[str, Any], record: Mapping[str, Any]
    ) -> Iterator[str]:
        """Yields a sentence for each group in which a begun shard has changed."""
        count = len(self._shards)
        for (first, *others), (fields, *sums) in zip(
            _groups(position), record["groups"], strict=True
        ):
            old = Fingerprint(*fields)
            if first >= count:
                yield f"Shard {first} was {old}, and has been removed."
            elif not old.matches(new := self._fingerprint(first)):
                yield f"Shard {first} was {old}, and is now {new}{_likely_cause(old, new)}."
            elif others and others[-1] >= count:
                yield f"Shard {others[-1]} has been removed."
            elif others:
                # If the first file is the same under a new name, the others may be renamed too.
                which = 0 if old.names == new.names else 1
                if sums[which] != self._checksums(others)[which]:
                    yield (
                        f"One of shards {others[0]} to {others[-1]}, which are now "
                        f"{self._fingerprint(others[0])} to {self._fingerprint(others[-1])}, has "
                        "another name, size or value, or their order has changed."
                    )

    def _fingerprint(self, index: int) -> Fingerprint:
        """Returns the whole fingerprint of a shard."""
        if index not in self._fingerprints:
            shard = self._shards[index]
            self._fingerprints[index] = fingerprint(shard, self._source.files, read=True)
        return self._fingerprints[index]

    def _checksums(self, indexes: list[int]) -> list[int]:
        """Returns a checksum of these shards with their files' names, and one without, if any."""
        named, nameless = self._named_checksums, self._nameless_checksums
        for index in indexes:
            if index not in named:
                found = fingerprint(self._shards[index], self._source.files, read=False)
                text = f"{index}/{found.values}/{found.size}"
                nameless[index] = int(checksum(text), 16)
                named[index] = int(checksum(f"{text}/{found.names}"), 16)
        return [sum(map(each.__getitem__, indexes)) for each in (named, nameless) if indexes]


def count_change(old: int, new: int) -> list[str]:
    """Returns a sentence if the number of shards has changed, and otherwise nothing."""
    sentence = f"It holds a position in {old} shards, but the ShardedDataset has {new}."
    return [] if old == new else [sentence]


def _groups(position: Mapping[str, Any]) -> Iterator[list[int]]:
    """Yields the indexes of the begun shards in each group that has any."""
    begun = sorted([*position["finished"], *(index for index, _ in position["positions"])])
    width, start = math.ceil(position["shards"] / _MAX_GROUPS), 0
    while start < len(begun):
        end = bisect.bisect_left(begun, (begun[start] // width + 1) * width)
        yield begun[start:end]
        start = end


def _change(subject: str, old: object, new: object) -> list[str]:
    """Returns a sentence with both values if they differ, and otherwise nothing."""
    return [] if old == new else [f"{subject} was {old}, and is now {new}."]


def _likely_cause(old: Fingerprint, new: Fingerprint) -> str:
    """Returns the end of a sentence that says why two fingerprints may differ."""
    if old.names != new.names:
        return ", so files have been added, removed, renamed or put in another order"
    if old.values != new.values:
        return ", so the values or their order have changed"
    return ", so the file has changed in " + ("content" if old.size == new.size else "size")
