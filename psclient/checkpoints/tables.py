"""`SavedTable`: a saved variable with its slots, as a whole copy and the changes since."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from psclient.checkpoints import storage
from psclient.checkpoints.bundle import Bundle
from psclient.checkpoints.bundle_index import StoredTensor
from psclient.checkpoints.manifest import PartRecord, TableRecord, changes_key
from psclient.store.pieces import Hop, Piece, SavedArray, as_numbers
from psclient.store.snapshot import AGES, NUMBERS
from psclient.store.specs import BUCKET_BITS

PIECE_BYTES = 6 << 20
"""About how much of a table is in hand at a time. A ps reuses blocks of this size."""

REMOVED, HISTORY = "removed", "history"
EVERYTHING = range(1 << 62)


class _Copy(NamedTuple):
    """What one checkpoint of a chain holds of a table.

    Attributes:
        keys: What it calls each of the columns that the table has now, if it has that.
    """

    bundle: Bundle
    record: TableRecord
    keys: list[str | None]

    def key_of(self, key: str, *field: object) -> str:
        """Returns the key under which it has the values of a column, or another field of those."""
        return key if self.record.earlier is None else changes_key(key, *field)


class SavedTable:
    """Any saved tensor of numbers, with the others whose rows go with it.

    Args:
        earlier: The same table in the checkpoint before, if `record` is of changes.

    Attributes:
        keys: Those of its variable and its slots.
        histories: What the pieces that it has given need besides themselves.
    """

    def __init__(self, bundle: Bundle, record: TableRecord, earlier: SavedTable | None) -> None:
        self.record, self.keys = record, record.keys
        self.histories: list[np.ndarray] = []
        self._bundle, self._earlier = bundle, earlier
        self._hops: dict[int, list[Hop]] = {}  # by the copy that each ends at

    @classmethod
    def of_tensors(cls, bundle: Bundle, keys: Sequence[str], entries: str | None) -> SavedTable:
        """Returns the table of some tensors that have no record, as in an older format."""
        rows = (bundle.tensors[keys[0]][0].shape or (1,))[0]
        part = PartRecord(0, 1 << BUCKET_BITS if entries else rows, rows)
        return cls(bundle, TableRecord([*keys], entries, rows, [part]), None)

    @property
    def has_changes(self) -> bool:
        return self._earlier is not None

    @functools.cached_property
    def _copies(self) -> list[_Copy]:
        """The whole copy, and then each of changes."""
        table, copies = self, [_Copy(self._bundle, self.record, [*self.keys])]
        while earlier := table._earlier:
            renamed = dict(zip(table.keys, table.record.earlier or (), strict=True))
            keys = [key and renamed[key] for key in copies[-1].keys]
            table, copies = earlier, [*copies, _Copy(earlier._bundle, earlier.record, keys)]
        return copies[::-1]

    @property
    def most_rows(self) -> int:
        """The most rows that it has had at any checkpoint of its chain."""
        return max(copy.record.rows for copy in self._copies)

    def whole_of(self, key: str) -> StoredTensor:
        """Returns the type and the shape of a column or of the entries."""
        last = self._copies[-1]
        found = last.bundle.tensors[last.key_of(key)][0]
        shape = (self.record.rows, *found.shape[1:]) if self.has_changes else found.shape
        return StoredTensor(key, found.dtype, shape)

    def pieces(self, span: range = EVERYTHING) -> Iterator[Piece]:
        """Yields all that may be of some rows or buckets. A later piece overrides an earlier one.

        For a dynamic table, a piece with `numbers` lists ids that are removed.
        """
        wholes = [*map(self.whole_of, self.keys)]
        row_bytes = sum(math.prod(each.shape[1:]) * each.dtype.size for each in wholes)
        step = max(1, PIECE_BYTES // (row_bytes + 16))
        for number, (bundle, record, _) in enumerate(self._copies):
            if record.entries and number:
                key = changes_key(record.keys[0], REMOVED)
                for rows in runs_of(range(bundle.tensors[key][0].shape[0]), PIECE_BYTES // 8):
                    yield Piece(len(rows), 0, [], bundle.array_of(key, rows))
            starts = itertools.accumulate((part.count for part in record.parts), initial=0)
            for position, (part, start) in enumerate(zip(record.parts, starts, strict=False)):
                own = range(start, start + part.count)
                if not (number or record.entries):
                    own = range(max(own.start, span.start), min(own.stop, span.stop))
                if part.first < span.stop and span.start < part.stop and own:
                    hops = self._hops_of(number, position)
                    yield from (self._piece(number, part, run, hops) for run in runs_of(own, step))

    def final_entries(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the entries in all pieces of a dynamic table, and which of them are left."""
        with storage.reader() as files:
            found = [piece.read_index(files) for piece in self.pieces()]
        is_entry = np.repeat([each.ndim > 1 for each in found], [*map(len, found)]).astype(bool)
        found = [each if each.ndim > 1 else np.outer(each, [1, 0]) for each in found]
        entries = np.concatenate([np.zeros((0, 2), np.int64), *found])
        is_left = np.zeros(len(entries), bool)
        is_left[len(entries) - 1 - np.unique(entries[::-1, 0], return_index=True)[1]] = True
        return entries[is_entry], (is_left & (entries[:, 1] > 0))[is_entry]

    def joined(self, key: str) -> Iterator[np.ndarray]:
        """Yields the rows of a column or of the entries in order, with all their changes."""
        with storage.reader() as files:

            def read(piece: Piece) -> np.ndarray:
                if key == self.record.entries:
                    return piece.read_index(files)
                return piece.read_columns([self.keys.index(key)], self.histories, files)[0]

            if self.record.entries:
                is_left = self.final_entries()[1]
                for piece in (piece for piece in self.pieces() if piece.entries):
                    own, is_left = np.split(is_left, [piece.count])
                    yield read(piece)[own]
                return
            pieces, in_hand = [*self.pieces()], dict[int, np.ndarray]()
            changes = [
                (each, as_numbers(each.read_index(files))) for each in pieces if each.numbers
            ]
            for piece in (piece for piece in pieces if not piece.numbers):
                values = read(piece)
                for change, numbers in changes:
                    low, high = numbers.searchsorted([piece.first, piece.first + piece.count])
                    if high > low:
                        rows = in_hand.pop(id(change)) if low else read(change)
                        values[numbers[low:high] - piece.first] = rows[low:high]
                        in_hand.update({id(change): rows} if high < len(numbers) else {})
                yield values

    def _piece(self, number: int, part: PartRecord, rows: range, hops: list[Hop]) -> Piece:
        bundle, record, keys = copy = self._copies[number]
        columns = [
            bundle.array_of(copy.key_of(key), rows) if key else self._new_column(position)
            for position, key in enumerate(keys)
        ]
        piece = Piece(len(rows), part.first if number else rows.start, columns, hops=hops)
        if record.entries:
            least = max(later.record.least_mark for later in self._copies[number:])
            entries = bundle.array_of(copy.key_of(record.entries), rows)
            piece = piece._replace(entries=entries, least_mark=least)
        elif number:
            piece = piece._replace(
                numbers=bundle.array_of(copy.key_of(record.keys[0], NUMBERS), rows)
            )
        if number and part.clock:
            piece = piece._replace(ages=bundle.array_of(copy.key_of(record.keys[0], AGES), rows))
        return piece

    def _new_column(self, position: int) -> SavedArray:
        """Returns a slot that was made after an earlier copy, as it is in that copy's rows."""
        whole = self.whole_of(self.keys[position])
        fill = self.record.fills[position]
        return SavedArray(whole.dtype.name, math.prod(whole.shape[1:]), fill=fill)

    def _hops_of(self, number: int, position: int) -> list[Hop]:
        """Returns the steps that the rows of one part of one copy have missed.

        A restore has all rows catch up, and may move them. So they make a hop for each run.
        """
        part, hops = self._copies[number].record.parts[position], []
        starts = [n for n, copy in enumerate(self._copies) if copy.record.follows_restore and n]
        for first, stop in itertools.pairwise([0, *starts, len(self._copies)]):
            for hop in self._hops_to(max(first, 1), stop) if number < stop else ():
                if number >= first and hop.first == part.first and hop.stop == part.stop:
                    hops.append(hop._replace(age=hop.clock.now - part.now, adds_ages=True))
                elif number < first and hop.first < part.stop and part.first < hop.stop:
                    hops.append(hop)
        return hops

    def _hops_to(self, first: int, stop: int) -> list[Hop]:
        """Returns each part's hop through all the copies of changes that one run has saved."""
        if stop not in self._hops:
            self._hops[stop], copies = [], self._copies[first:stop]
            for position, part in enumerate(copies[-1].record.parts if copies else ()):
                if not (clock := part.clock):
                    continue
                start = copies[0].record.parts[position].since
                slots = [copies[-1].keys.index(copies[-1].record.keys[at]) for at in clock.slots]
                clock = clock._replace(earliest=max(clock.earliest, start), slots=slots)
                history = np.zeros((clock.now - clock.earliest + 1, 3))
                for bundle, record, _ in copies:
                    then = record.parts[position]
                    if then.clock and (end := then.now - clock.earliest + 1) > 0:
                        own = bundle.read_whole(changes_key(record.keys[0], HISTORY, position))[
                            -end:
                        ]
                        history[end - len(own) : end] = own
                hop = Hop(
                    part.first, part.stop, clock, len(self.histories), clock.now - start, False
                )
                self._hops[stop].append(hop)
                self.histories.append(history)
        return self._hops[stop]


def runs_of(rows: range, step: int) -> list[range]:
    return [rows[at : at + step] for at in range(0, len(rows), step)]
