"""A caller's side of a pull and of a push: from a step's operands to one frame for each ps.

The arrays of all those frames are numbered together, one ps after another.
"""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from psclient.store import records, specs
from psclient.store.frames import Frame, Purpose
from psclient.store.kernels import routing
from psclient.store.memory import address_of
from psclient.store.specs import (
    BY_ROWS,
    DTYPES,
    SCATTERS,
    WITH_FACTOR,
    Access,
    Kind,
    RefusedError,
    VariableSpec,
)

Exchange = Callable[[Mapping[int, Frame]], list[Frame]]
Operands = Sequence[np.ndarray]


class _Share(NamedTuple):
    """One access of one part.

    Attributes:
        operand: The number of the access's first operand.
        frame: The number of the frame that it goes in.
        array: The number of its first array within that.
        reply: The same for the reply.
    """

    access: Access
    operand: int
    part: int
    rows: range
    frame: int
    array: int
    reply: int


class _Program:
    """What a pull and a push share: the frames' texts, and the routing of ids.

    Attributes:
        needs_sync: Whether a store may refuse it for its content, and would not say so at once.
    """

    needs_sync = False

    def __init__(self, accesses: Sequence[Access], quotas: dict[int, np.ndarray]) -> None:
        self._tasks = sorted({task for access in accesses for task in access.variable.tasks})
        self._lists: list[list[Any]] = [[] for _ in self._tasks]  # what each text lists
        self._array_counts = [0] * len(self._tasks)
        self._shares = [*self._share_out(accesses)]  # for each access
        self._texts = [json.dumps(each, separators=(",", ":")).encode() for each in self._lists]
        self._firsts = [*itertools.accumulate(self._array_counts, initial=0)]
        replies = (records.REPLY_ARRAYS * len(each) for each in self._lists)
        self._first_replies = [*itertools.accumulate(replies, initial=0)]
        self._sizes = np.zeros(self._firsts[-1], np.int64)
        self._routed = [shares for shares in self._shares if shares[0].access.kind in BY_ROWS]
        self._quotas: list[np.ndarray] = []  # the pieces have their addresses
        segments: list[tuple[Any, ...]] = []
        pieces: list[tuple[int, ...]] = []
        for shares in self._routed:
            segments.append((len(pieces), len(shares), *_segment(shares[0].access)))
            pieces += self._pieces_of(shares, quotas)
        self._segments = np.array(segments, records.SEGMENT)
        self._pieces = np.array(pieces, records.PIECE)
        is_wide = set(self._segments["is_float64"].tolist())
        self._types = [np.float64(0) if wide else np.float32(0) for wide in is_wide]

    def _share_out(self, accesses: Sequence[Access]) -> Iterator[list[_Share]]:
        """Yields the shares of each access, but for the numbers, which go where updates do."""
        operand, numbers = 0, None
        has_numbers: set[int] = set()
        for access in accesses:
            spec = access.variable
            if access.kind is Kind.NUMBERS:
                numbers, has_numbers = (access, operand), set()
            else:
                shares, ends = [], itertools.accumulate(spec.sizes)
                for part, (task, size, end) in enumerate(
                    zip(spec.tasks, spec.sizes, ends, strict=True)
                ):
                    if access.kind >= Kind.UPDATE and numbers and task not in has_numbers:
                        has_numbers.add(task)
                        settings = numbers[0]._replace(variable=spec)
                        yield [self._share(settings, numbers[1], part, range(0))]
                    shares.append(self._share(access, operand, part, range(end - size, end)))
                yield shares
            operand += access.kind.operand_count

    def _share(self, access: Access, operand: int, part: int, rows: range) -> _Share:
        kind, frame = access.kind, self._tasks.index(access.variable.tasks[part])
        array, reply = self._array_counts[frame], records.REPLY_ARRAYS * len(self._lists[frame])
        slots = [slot + part for slot in access.slots]
        self._lists[frame].append(
            [kind, access.variable.number + part, access.flags, access.rule, slots]
        )
        self._array_counts[frame] += (
            records.REQUEST_ARRAYS if kind in BY_ROWS else kind.operand_count
        )
        return _Share(access, operand, part, rows, frame, array, reply)

    def _pieces_of(
        self, shares: list[_Share], quotas: dict[int, np.ndarray]
    ) -> Iterator[tuple[int, ...]]:
        spec = shares[0].access.variable
        if spec.is_dynamic:  # no part takes a quota of version -1
            self._quotas.append(quotas.setdefault(spec.number, np.full((len(shares), 2), -1)))
        for share in shares:
            array, quota = self._firsts[share.frame] + share.array, 0
            if spec.is_dynamic:
                self._sizes[array + records.QUOTA] = 16
                quota = address_of(self._quotas[-1][share.part])
            yield share.rows.start, array, self._first_replies[share.frame] + share.reply, quota

    def _frames(
        self, purpose: Purpose, operands: Operands, sizes: np.ndarray, gradients: Sequence[int]
    ) -> tuple[list[Frame], np.ndarray, np.ndarray]:
        """Returns frames that have their ids and sparse gradients, and how the ids were routed."""
        given = [operands[shares[0].operand] for shares in self._routed]
        counts = [each.size for each in given]
        ends = np.array(counts, np.int64).cumsum()
        work = np.empty((routing.WORK_ROWS, sum(counts)), np.int32)
        if given:
            if work.shape[1] >= 1 << 30:
                raise RefusedError(
                    f"One step has {work.shape[1]:,} ids, and the most is {1 << 30:,}."
                )
            ids = np.concatenate(given, axis=None, dtype=np.int64, casting="unsafe")
            cells = np.zeros(4 << max(counts).bit_length() >> 1, np.int32)
            layout = ids, ends, self._segments, self._pieces
            problem, place = routing.route(*layout, cells, work, sizes)
            if problem:
                number = (
                    place if problem == records.TOO_MANY_IDS else ends.searchsorted(place, "right")
                )
                raise _refusal(problem, self._routed[number][0].access.variable, given[number])
        spans = itertools.pairwise(self._firsts)
        frames = [
            Frame.blank(purpose, text, sizes[first:end])
            for text, (first, end) in zip(self._texts, spans, strict=True)
        ]
        if given:
            arrays = np.concatenate([frame.addresses for frame in frames])
            for like in self._types:
                routing.pack(*layout, work, arrays, np.array(gradients, np.int64), like)
        return frames, ends, work


class Pull(_Program):
    """Reads and lookups, which cost one round trip together."""

    def __init__(self, accesses: Sequence[Access], quotas: dict[int, np.ndarray]) -> None:
        super().__init__(accesses, quotas)
        self._row_bytes = self._segments["row_bytes"]
        self._piece_bytes = self._row_bytes.repeat(self._segments["pieces"])
        self._id_bytes = 4 << self._segments["is_dynamic"].repeat(self._segments["pieces"])
        self._least_reply = np.zeros(self._first_replies[-1], np.int64)
        for share in itertools.chain.from_iterable(self._shares):
            spec, at = share.access.variable, self._first_replies[share.frame] + share.reply
            self._least_reply[at : at + 2] = len(share.rows) * spec.row_bytes, 16 * spec.is_dynamic

    def run(self, exchange: Exchange, operands: Operands) -> list[np.ndarray]:
        sizes, pieces = self._sizes.copy(), self._pieces
        frames, ends, work = self._frames(Purpose.PULL, operands, sizes, [0])
        replies = exchange(dict(zip(self._tasks, frames, strict=True)))
        expected = self._least_reply.copy()
        expected[pieces["reply"]] = sizes[pieces["array"]] // self._id_bytes * self._piece_bytes
        if not np.array_equal(expected, np.concatenate([reply.sizes for reply in replies])):
            raise RefusedError("A ps holds a variable with another shape or type.")
        if self._routed:
            looked_up = Frame.room(np.diff(ends, prepend=0) * self._row_bytes)
            arrays = np.concatenate([reply.addresses for reply in replies])
            routing.spread(ends, self._segments, pieces, work, arrays, looked_up.addresses)
        results, segment = [], 0
        for shares in self._shares:
            spec = shares[0].access.variable
            dtype = DTYPES[spec.dtype]
            if shares[0].access.kind is Kind.LOOK_UP:
                shape = *operands[shares[0].operand].shape, *spec.shape[1:]
                results.append(looked_up.array(segment, dtype).reshape(shape))
                segment += 1
            else:
                parts = [replies[share.frame].array(share.reply, dtype) for share in shares]
                results.append(
                    (np.concatenate(parts) if parts[1:] else parts[0]).reshape(spec.shape)
                )
        return results


class Push(_Program):
    """Writes and updates, which each ps carries out in their order. It waits for no reply."""

    def __init__(self, accesses: Sequence[Access], quotas: dict[int, np.ndarray]) -> None:
        super().__init__(accesses, quotas)
        self.needs_sync = any(access.flags & specs.ADMITS for access in accesses)
        self._scatters = [each for each in self._shares if each[0].access.kind in SCATTERS]
        # For each dense array: its operand, which values of that, its frame, its number and type.
        self._copies: list[tuple[int, slice, int, int, np.dtype]] = []
        for share in itertools.chain.from_iterable(self._shares):
            kind, spec = share.access.kind, share.access.variable
            dtype = specs.working_dtype(spec.dtype) if kind is Kind.UPDATE else spec.dtype
            spans = [slice(share.rows.start * spec.width, share.rows.stop * spec.width)]
            if kind is Kind.NUMBERS:
                dtype, spans = "float64", [slice(0, specs.NUMBER_COUNT)]
            elif kind in WITH_FACTOR:
                spans.insert(0, slice(0, 1))
            elif kind is Kind.SWAP:
                spans *= 2
            for n, span in enumerate(() if kind in (*BY_ROWS, *SCATTERS) else spans):
                self._copies.append(
                    (share.operand + n, span, share.frame, share.array + n, DTYPES[dtype])
                )
                size = (span.stop - span.start) * DTYPES[dtype].itemsize
                self._sizes[self._firsts[share.frame] + share.array + n] = size
        self._whole_sizes = {
            shares[0].operand + shares[0].access.kind.operand_count - 1: shares[0].access.variable
            for shares in self._shares
            if shares[0].access.kind not in (*BY_ROWS, *SCATTERS, Kind.NUMBERS)
        }

    def run(self, exchange: Exchange, operands: Operands) -> list[np.ndarray]:
        for operand, spec in self._whole_sizes.items():
            if operands[operand].size != math.prod(spec.shape):
                raise _misfit(spec, operands[operand])
        sizes, scattered = self._sizes.copy(), [*self._scattered(operands)]
        for frame, array, values in scattered:
            sizes[self._firsts[frame] + array] = values.nbytes
        gradients = [_rows_for(shares[0], operands) for shares in self._routed]
        frames, *_ = self._frames(Purpose.PUSH, operands, sizes, [*map(address_of, gradients)])
        for frame, array, values in scattered:
            frames[frame].array(array, values.dtype)[:] = values.reshape(-1)
        for operand, span, frame, array, dtype in self._copies:
            frames[frame].array(array, dtype)[:] = operands[operand].reshape(-1)[span]
        exchange(dict(zip(self._tasks, frames, strict=True)))
        return []

    def _scattered(self, operands: Operands) -> Iterator[tuple[int, int, np.ndarray]]:
        """Yields the frame, the number and the content of each array of the writes by rows."""
        for shares in self._scatters:
            spec = shares[0].access.variable
            ids = operands[shares[0].operand].reshape(-1).astype(np.int64)
            if ((ids < 0) | (ids >= spec.rows)).any():
                raise _refusal(records.OUT_OF_RANGE, spec, ids)
            values = _rows_for(shares[0], operands).reshape(len(ids), spec.width)
            for share in shares:
                own = (ids >= share.rows.start) & (ids < share.rows.stop)
                yield share.frame, share.array, ids[own] - share.rows.start
                yield share.frame, share.array + 1, values[own]


def compile_program(accesses: Sequence[Access], quotas: dict[int, np.ndarray]) -> Pull | Push:
    return (Pull if accesses[0].kind.is_pull else Push)(accesses, quotas)


def _segment(access: Access) -> tuple[int, ...]:
    """Returns the fields of a `records.SEGMENT` that follow those about its pieces."""
    spec, working = access.variable, specs.working_dtype(access.variable.dtype)
    squares = access.rule in specs.SQUARING_RULES
    gradient_bytes = (access.kind is Kind.UPDATE_ROWS) * spec.width * DTYPES[working].itemsize
    sizes = spec.rows, spec.width, spec.row_bytes, gradient_bytes
    admits = bool(access.flags & specs.ADMITS)
    return *sizes, spec.is_dynamic, working == "float64", admits, admits or squares, squares


def _rows_for(share: _Share, operands: Operands) -> np.ndarray:
    """Returns the second operand of an access by rows, which must have a row for each id."""
    spec, (ids, rows) = share.access.variable, operands[share.operand : share.operand + 2]
    if rows.size != ids.size * spec.width:
        raise _misfit(spec, rows)
    is_gradient = share.access.kind is Kind.UPDATE_ROWS
    return np.ascontiguousarray(
        rows, specs.working_dtype(spec.dtype) if is_gradient else spec.dtype
    )


def _misfit(spec: VariableSpec, value: np.ndarray) -> RefusedError:
    return RefusedError(
        f"A value of the shape {value.shape} does not fit {spec.name}, whose shape is "
        f"{tuple(spec.shape)}."
    )


def _refusal(problem: int, spec: VariableSpec, ids: np.ndarray) -> RefusedError:
    if problem == records.TOO_MANY_IDS:
        return RefusedError(
            f"One step has more different ids than {spec.name} can hold. Its capacity is "
            f"{spec.rows:,}. Raise capacity, or use smaller batches."
        )
    wrong = ids[(ids < 0) | (ids >= spec.rows)]
    shown = " ".join([*map(str, wrong[:3]), *["..."] * (len(wrong) > 3)])
    return RefusedError(f"The ids [{shown}] are not in [0, {spec.rows}), the rows of {spec.name}")
