"""`FrozenTables`: writing variables of the store as of one moment, while training goes on."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from psclient.checkpoints import tables
from psclient.checkpoints.bundle_index import StoredTensor
from psclient.checkpoints.bundle_writer import BundleWriter, Holder
from psclient.checkpoints.ordinary_state import UNJOINABLE
from psclient.checkpoints.stored_tables import Earlier, StoredTable, stored_tables
from psclient.checkpoints.transfers import in_batches, run_by_device, shifted
from psclient.store.clocks import Clock
from psclient.store.saves import NOT_FINITE, Reading
from psclient.store.snapshot import Baseline, Field
from psclient.variables.stored.variable import StoredVariable


class NotFiniteError(ValueError):
    """A trainable variable holds a NaN or an infinity, so it is not saved."""

    def __init__(self, name: str, outcome: str = "no checkpoint was saved") -> None:
        self.name = name
        super().__init__(
            f"{name} is not finite, so {outcome}, and the earlier ones are kept. "
            "Look for a NaN in the data, or lower the learning rate. If the variable is not a "
            "weight, make it with trainable=False."
        )

    def __reduce__(self) -> Any:
        return ValueError, self.args


class FrozenPart:
    """The snapshot of one part of a table, which is the one at `position` in its store.

    Attributes:
        count: How many of its rows are to be written.
    """

    def __init__(self, table: StoredTable, index: int, position: int) -> None:
        self.table, self.index, self.position = table, index, position
        self.holder = table.holders[index]
        self.count = table.spec.sizes[index]
        self.removed, self.history = np.zeros(0, np.int64), np.zeros((0, 3))

    def take_in(self, baseline: Any, counters: list[int], clock: Any) -> None:
        self.baseline, self.counters = Baseline(*baseline), counters
        self.clock: Clock | None = clock and Clock(*clock)


class _Piece(NamedTuple):
    """Some of a part's chosen rows, with the slice that each of their fields is written as."""

    part: FrozenPart
    rows: range
    slices: Mapping[Field, StoredTensor]
    is_last: bool = True

    @property
    def sizes(self) -> list[int]:
        return [len(self.rows) * row_bytes_of(each) for each in self.slices.values()]


class FrozenTables:
    """Some stored variables on their way into a bundle. A subclass says which tensors they become.

    `frozen` begins in the pause. Any thread may then call `choose_rows`, `fetch_small` and `write`.

    Args:
        weights: The name to give if a variable is not finite, by the key of each that must be.

    Attributes:
        sizes: The most that each store may have to write.
    """

    def __init__(self, variables: Mapping[str, StoredVariable], weights: Mapping[str, str]) -> None:
        self._weights = weights
        self._by_holder = collections.defaultdict[Holder, list[FrozenPart]](list)
        self._parts: dict[StoredTable, list[FrozenPart]] = {}
        self._earlier: dict[StoredTable, Earlier] = {}  # of those of which changes are written
        self._save = ""
        for table in stored_tables(variables):
            self._parts[table] = []
            for index, holder in enumerate(table.holders):
                self._parts[table].append(FrozenPart(table, index, len(self._by_holder[holder])))
                self._by_holder[holder].append(self._parts[table][-1])
        self.sizes = [
            (holder, table.most_bytes // len(table.holders))
            for table in self._large
            for holder in table.holders
        ]

    @property
    def _large(self) -> list[StoredTable]:
        """The tables that are not small. The smaller of them change faster, so they come first."""
        return sorted((t for t in self._parts if not t.is_small), key=lambda t: t.most_bytes)

    def prepare(self) -> None:
        """Does ahead of the pause whatever `frozen` would be slow to do for the first time."""
        for holder in self._by_holder:
            holder.ask("expect_snapshots")
        self._trim()

    @contextlib.contextmanager
    def frozen(
        self, save: str, others: Iterable[Holder] = (), *, anchors: bool = False
    ) -> Iterator[None]:
        """Takes the snapshots, and keeps them until the block ends. No step may run at its start.

        Args:
            others: More stores that have files to write.
            anchors: Whether it is for a full checkpoint.
        """
        self._save = save
        self._trim()
        with contextlib.ExitStack() as stack:
            for holder in dict.fromkeys([*self._by_holder, *others]):
                parts = self._by_holder[holder]
                columns = [[v.spec.number + p.index for v in p.table.columns] for p in parts]
                stack.callback(self._end, holder)
                kind = {"anchors": anchors, "firsts": self._firsts(parts)}
                (text,) = holder.ask("freeze", save=save, tables=columns, **kind)
                for part, fields in zip(parts, json.loads(text.tobytes()), strict=True):
                    part.take_in(*fields)
            yield

    def baselines(self, *, is_restored: bool = False) -> dict[int, Earlier]:
        """Returns what the next increment needs to know of each table, by its variable's number."""
        return {
            table.spec.number: Earlier(
                {
                    each.spec.number: key
                    for each, key in zip(table.columns, table.keys, strict=True)
                },
                [part.baseline for part in self._parts[table]],
                is_restored,
            )
            for table in self._large
        }

    def choose_rows(self, earlier: Mapping[int, Earlier]) -> None:
        """Chooses each table's changes, or else all its rows."""
        for table in self._large:
            known = earlier.get(table.spec.number)
            if known and known.keys.keys() <= {each.spec.number for each in table.columns}:
                self._earlier[table] = known
        self._select([*self._parts])
        whole = [table for table in self._earlier if self._is_better_whole(table)]
        for table in whole:
            del self._earlier[table]
        self._select(whole)

    def fetch_small(self) -> dict[str, np.ndarray]:
        """Returns the small variables and the counters of each dynamic table, by key."""
        small = [table for table in self._parts if table.is_small]
        pieces = [_Piece(p, range(p.count), self._fields(t)) for t in small for p in self._parts[t]]
        fetched: dict[FrozenPart, list[np.ndarray]] = {}
        for holder in self._by_holder:
            own = [piece for piece in pieces if piece.part.holder == holder]
            for batch in in_batches(own, lambda piece: sum(piece.sizes)):
                arrays = iter(self._fetch(batch))
                fetched.update({each.part: [next(arrays) for _ in each.slices] for each in batch})
        values = {}
        for table in small:
            for position, whole in enumerate(self._fields(table).values()):
                raw = np.concatenate([fetched[part][position] for part in self._parts[table]])
                values[whole.key] = raw.view(whole.dtype.as_numpy_dtype).reshape(whole.shape)
        for table in (table for table in self._parts if table.state):
            counters = np.array([part.counters for part in self._parts[table]], np.int64)
            values[table.state] = np.array([[0, counters[:, 1].max(), *counters[:, 2:].sum(0)]])
        return values

    def write(self, files: BundleWriter) -> None:
        """Writes the tables that are not small, each part from its own store if it can."""
        by_holder = collections.defaultdict[Holder, list[_Piece]](list)
        for table in self._large:
            fields = self._fields(table)
            for field in [field for field in fields if self._must_be_joined(table, fields[field])]:
                self._write_joined(files, table, field, fields.pop(field))
            for piece in self._pieces(table, fields):
                by_holder[piece.part.holder].append(piece)
            files.tensors += [each for each in fields.values() if not math.prod(each.shape)]
            self._write_extras(files, table, fields)
        batches = (
            (holder, batch)
            for holder, pieces in by_holder.items()
            for batch in in_batches(pieces, lambda piece: sum(piece.sizes))
        )
        jobs = [(h.device, functools.partial(self._write, files, h, own)) for h, own in batches]
        jobs += [(h.device, functools.partial(files.close_file, h)) for h in by_holder]
        run_by_device(jobs)

    # What a subclass decides.

    def _fields(self, table: StoredTable) -> dict[Field, StoredTensor]:
        """Returns the tensor that each field of a table is written as."""
        raise NotImplementedError

    def _write_extras(
        self, files: BundleWriter, table: StoredTable, fields: Mapping[Field, StoredTensor]
    ) -> None:
        """Writes the tensors of a table that the client has, given the fields that have slices."""
        raise NotImplementedError

    def _must_be_joined(self, table: StoredTable, tensor: StoredTensor) -> bool:
        """Returns whether a tensor is written in one piece, since TensorFlow could not join it."""
        return tensor.dtype in UNJOINABLE and any(part.count for part in self._parts[table])

    def _blank_rows(self, table: StoredTable) -> int:
        """Returns how many rows of zeros each field begins with. Slices leave them out."""
        return 0

    def _firsts(self, parts: Sequence[FrozenPart]) -> list[int]:
        """Returns the option `firsts` of the command `freeze`."""
        return []

    # What they share.

    def _trim(self) -> None:
        held = collections.Counter[Any]()
        for holder, parts in self._by_holder.items():
            if own := [part for part in parts if part.table.spec.is_dynamic]:
                numbers = [part.table.columns[0].table.spec.number + part.index for part in own]
                counts = holder.ask("held", numbers=numbers)[0].view(np.int64).tolist()
                for part, count in zip(own, counts, strict=True):
                    held[part.table] += count
        for table, count in held.items():
            table.columns[0].table.trim(count)

    def _end(self, holder: Holder) -> None:
        with contextlib.suppress(tf.errors.OpError):  # a recovery ends every save
            holder.ask("end_saves", saves=[self._save])

    def _select(self, chosen: Sequence[StoredTable]) -> None:
        def select(holder: Holder, parts: list[FrozenPart]) -> None:
            asked = []
            for part in parts:
                table, earlier = part.table, self._earlier.get(part.table)
                keys = earlier.keys_of(table) if earlier else []
                new = [position for position, key in enumerate(keys) if not key]
                asked.append([part.position, earlier and earlier.parts[part.index], new])
            found = iter(holder.ask("select", save=self._save, tables=asked))
            for part in parts:
                part.count, part.removed = (
                    next(found).view(np.int64).item(),
                    next(found).view(np.int64),
                )
                part.history = next(found).view(np.float64).reshape(-1, 3)

        by_holder = collections.defaultdict[Holder, list[FrozenPart]](list)
        for part in (part for table in chosen for part in self._parts[table]):
            by_holder[part.holder].append(part)
        run_by_device((h.device, functools.partial(select, h, own)) for h, own in by_holder.items())

    def _is_better_whole(self, table: StoredTable) -> bool:
        """Returns whether the changes cannot be told, or are all there is, as in a dense layer."""
        parts = self._parts[table]
        is_all = not table.spec.is_dynamic and sum(part.count for part in parts) == table.spec.rows
        return any(p.count < 0 for p in parts) or (is_all and not any(p.clock for p in parts))

    def _pieces(
        self, table: StoredTable, fields: Mapping[Field, StoredTensor], *, is_last: bool = True
    ) -> Iterator[_Piece]:
        """Yields the pieces of a table in order. Each part has at least one, which may be empty."""
        parts, row_bytes = self._parts[table], sum(map(row_bytes_of, fields.values()))
        step = max(1, tables.PIECE_BYTES // max(1, row_bytes))
        counts = (part.count for part in parts)
        firsts = itertools.accumulate(counts, initial=self._blank_rows(table))
        for part, first in zip(parts, firsts, strict=False):
            for rows in tables.runs_of(range(part.count), step) or [range(0)]:
                slices = {k: each.with_rows(shifted(rows, first)) for k, each in fields.items()}
                yield _Piece(part, rows, slices, is_last)

    def _write(self, files: BundleWriter, holder: Holder, batch: Sequence[_Piece]) -> None:
        sizes = [size for piece in batch for size in piece.sizes]
        if not sum(sizes):
            self._fetch(batch)  # which ends their snapshots
            return
        file = files.file_of(holder)
        offsets = itertools.accumulate(sizes, initial=file.bytes)
        with self._naming_weights(holder):
            checksums = file.take(holder, [*map(self._reading_of, batch)], sum(sizes))
        slices = (each for piece in batch for each in piece.slices.values())
        for each, offset, size, checksum in zip(slices, offsets, sizes, checksums, strict=False):
            if size:
                files.note(each, file, offset, size, checksum)

    def _write_joined(
        self, files: BundleWriter, table: StoredTable, field: Field, whole: StoredTensor
    ) -> None:
        """Writes one field as a single tensor. From several parts, it passes through the client."""
        file = files.file_of(None if table.holders[1:] else table.holders[0])
        offset, blank = file.bytes, self._blank_rows(table) * row_bytes_of(whole)
        checksum = file.append(tf.constant(np.zeros(blank, np.uint8))) if blank else 0
        for piece in self._pieces(table, {field: whole}, is_last=False):
            with self._naming_weights(holder := piece.part.holder):
                (checksum,) = file.take(holder, [self._reading_of(piece)], piece.sizes[0], checksum)
        files.note(whole, file, offset, file.bytes - offset, checksum)

    def _reading_of(self, piece: _Piece) -> Reading:
        part, rows, slices, is_last = piece
        is_weight = part.table.keys[0] in self._weights and part.table.columns[0].dtype.is_floating
        return Reading(part.position, rows.start, rows.stop, [*slices], is_last, is_weight)

    def _fetch(self, batch: Sequence[_Piece]) -> list[np.ndarray]:
        with self._naming_weights(holder := batch[0].part.holder):
            return holder.ask("take", save=self._save, readings=[*map(self._reading_of, batch)])

    @contextlib.contextmanager
    def _naming_weights(self, holder: Holder) -> Iterator[None]:
        try:
            yield
        except tf.errors.InvalidArgumentError as error:
            if not error.message.startswith(NOT_FINITE):
                raise
            part = self._by_holder[holder][int(error.message.removeprefix(NOT_FINITE))]
            raise NotFiniteError(self._weights[part.table.keys[0]]) from None


def row_bytes_of(tensor: StoredTensor) -> int:
    return math.prod(tensor.shape[1:]) * tensor.dtype.size
