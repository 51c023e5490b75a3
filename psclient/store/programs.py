"""A caller's side of a pull and of a push: from a step's operands to one frame for each ps.

The arrays of all those frames are numbered together, one ps after another.
"""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from psclient.store import records, specs
from psclient.store.frames import Frame, Purpose
from psclient.store.kernels import routing
from psclient.store.memory import ALIGNMENT, address_of, aligned_at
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

_NOTHING = np.zeros(0)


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


class _Output(NamedTuple):
    """The result of a lookup, or of some that are joined, with a row for each id of `segment`."""

    segment: int
    is_joined: bool
    row: tuple[int, ...]
    dtype: np.dtype
    row_bytes: int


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
        replies = [records.REPLY_ARRAYS * len(each) for each in self._lists]
        self._first_replies = [*itertools.accumulate(replies, initial=0)]
        self._sizes = np.zeros(self._firsts[-1], np.int64)
        self._routed = [shares for shares in self._shares if shares[0].access.kind in BY_ROWS]
        self._quotas: list[np.ndarray] = []  # the pieces have their addresses
        segments: list[tuple[Any, ...]] = []
        pieces: list[tuple[int, ...]] = []
        for shares in self._routed:
            segments.append((len(pieces), len(shares), *_segment(shares[0].access)))
            pieces += self._pieces_of(shares, quotas)
        frames = zip(
            self._firsts,
            self._array_counts,
            map(len, self._texts),
            self._first_replies,
            replies,
            strict=False,
        )
        self._routes = (
            np.array(segments, records.SEGMENT),
            np.array(pieces, records.PIECE),
            np.array([*frames], records.FRAME),
        )
        is_wide = set(self._routes[0]["is_float64"].tolist())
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
            operand += access.kind.operand_count - bool(access.columns and not access.kind.is_pull)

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
            reply = self._first_replies[share.frame] + share.reply
            yield share.rows.start, share.frame, array, reply, quota

    def _frames(
        self, purpose: Purpose, given: Operands, sizes: np.ndarray, gradients: Sequence[int]
    ) -> tuple[dict[int, Frame], Any, Any]:
        """Returns frames with the `given` ids and their gradients, and how they were routed."""
        counts = [each.size for each in given]
        if (count := sum(counts)) >= 1 << 30:
            raise RefusedError(f"One step has {count:,} ids, and the most is {1 << 30:,}.")
        ids = np.concatenate(given or [_NOTHING], axis=None, dtype=np.int64, casting="unsafe")
        ends = np.array([*itertools.accumulate(counts)], np.int64)
        cells = np.zeros(routing.CELLS_PER_ID * max(counts, default=0), np.uint32)
        distinct = np.empty(count + 1, records.DISTINCT)
        work = np.empty(count, np.uint32), distinct, np.empty(len(given), np.int64)
        starts, totals = np.empty(len(sizes), np.int64), np.empty(len(self._tasks), np.int64)
        layout = sizes, starts, totals
        problem, number = routing.route(ids, ends, self._routes, work, cells, layout)
        if problem:
            raise _refusal(problem, self._routed[number][0].access, given[number])
        frames = {}
        for number, total in enumerate(totals.tolist()):
            own = slice(self._firsts[number], self._firsts[number + 1])
            frame = Frame.blank(purpose, self._texts[number], sizes[own], total)
            frames[self._tasks[number]], frame.starts = frame, starts[own].data
        addresses = _addresses(frames.values()), np.array(gradients, np.int64)
        for like in self._types:
            routing.pack(ends, self._routes, work, layout, *addresses, like)
        return frames, ends, work


class Pull(_Program):
    """Reads and lookups, which cost one round trip together."""

    def __init__(self, accesses: Sequence[Access], quotas: dict[int, np.ndarray]) -> None:
        super().__init__(accesses, quotas)
        self._least_reply = np.zeros(self._first_replies[-1], np.int64)
        for share in itertools.chain.from_iterable(self._shares):
            spec, at = share.access.variable, self._first_replies[share.frame] + share.reply
            self._least_reply[at : at + 2] = len(share.rows) * spec.row_bytes, 16 * spec.is_dynamic
        alone = [shares for shares in self._shares if not shares[0].access.columns]
        # For each read: its result, shape and type, and the frame, array and size of each part.
        self._reads = [
            (result, spec.shape, DTYPES[spec.dtype], [*map(self._place_of_read, shares)])
            for result, shares in enumerate(alone)
            if (spec := shares[0].access.variable) and shares[0].access.kind is Kind.READ
        ]
        self._outputs: dict[int, _Output] = {}  # of the lookups, by the number of the result
        self._places: list[tuple[int, int]] = []  # each segment's result, and its first byte there
        results = {shares[0].operand: n for n, shares in enumerate(alone) if shares[0].access.kind}
        for segment, (share, *_) in enumerate(self._routed):
            spec, columns = share.access.variable, share.access.columns
            result = len(alone) + columns[0] if columns else results[share.operand]
            row, dtype = columns[2:] or spec.shape[1:], DTYPES[spec.dtype]
            new = _Output(
                segment, bool(columns), tuple(row), dtype, math.prod(row) * dtype.itemsize
            )
            self._outputs.setdefault(result, new)
            self._places.append((result, columns[1] * dtype.itemsize if columns else 0))
        self._result_count = len(self._reads) + len(self._outputs)

    def run(self, exchange: Exchange, operands: Operands) -> list[np.ndarray]:
        sizes, results = self._sizes.copy(), [_NOTHING] * self._result_count
        frames, ends, work = self._frames(Purpose.PULL, operands, sizes, ())
        outputs = self._make_room(operands, results)
        replies, starts = exchange(frames), np.empty(len(self._least_reply), np.int64)
        found = _addresses(replies), self._least_reply.copy(), starts
        if not routing.spread(ends, self._routes, work, sizes, found, outputs):
            raise RefusedError("A ps holds a variable with another shape or type.")
        for result, shape, dtype, parts in self._reads:
            values = [np.ndarray(n, dtype, replies[f].buffer, starts[at]) for f, at, n in parts]
            results[result] = (np.concatenate(values) if parts[1:] else values[0]).reshape(shape)
        return results

    def _place_of_read(self, share: _Share) -> tuple[int, int, int]:
        size = len(share.rows) * share.access.variable.width
        return share.frame, self._first_replies[share.frame] + share.reply, size

    def _make_room(self, ids: Operands, results: list[np.ndarray]) -> np.ndarray:
        """Gives the lookups their results, and returns where each segment's first row goes."""
        starts, end = {}, 0
        for result, output in self._outputs.items():
            starts[result] = end
            end += (ids[output.segment].size * output.row_bytes + ALIGNMENT - 1) & -ALIGNMENT
        room, address = aligned_at(end)
        for result, (segment, is_joined, row, dtype, _) in self._outputs.items():
            shape = (ids[segment].size,) if is_joined else ids[segment].shape
            results[result] = np.ndarray(shape + row, dtype, room, starts[result])
        for segment, (result, _) in enumerate(self._places):
            if (count := ids[segment].size) != (usual := ids[self._outputs[result].segment].size):
                raise RefusedError(
                    f"{self._routed[segment][0].access.variable.name} has {count:,} ids, but its "
                    f"rows are concatenated with those of {usual:,}."
                )
        return np.array([address + starts[result] + at for result, at in self._places], np.int64)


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
        self._wholes = [
            (share.operand + share.access.kind.operand_count - 1, spec.rows * spec.width, spec)
            for share, *_ in self._shares
            if (spec := share.access.variable)
            and share.access.kind not in (*BY_ROWS, *SCATTERS, Kind.NUMBERS)
        ]
        joined = len({access.columns[0] for access in accesses if access.columns})
        self._id_operands = [shares[0].operand for shares in self._routed]
        self._gradients = [_gradient_of(shares[0], joined) for shares in self._routed]

    def run(self, exchange: Exchange, operands: Operands) -> list[np.ndarray]:
        for operand, size, spec in self._wholes:
            if operands[operand].size != size:
                raise _misfit(spec, operands[operand])
        sizes, scattered = self._sizes.copy(), [*self._scattered(operands)]
        for frame, array, values in scattered:
            sizes[self._firsts[frame] + array] = values.nbytes
        ids, gradients = [operands[number] for number in self._id_operands], []
        matrices: dict[int, tuple[np.ndarray, int]] = {}  # each with its address
        for segment, (operand, dtype, width, first) in enumerate(self._gradients):
            if operand not in matrices:
                matrix = np.ascontiguousarray(operands[operand], dtype)
                matrices[operand] = matrix, address_of(matrix)
            if operands[operand].size != ids[segment].size * width:
                raise _misfit(self._routed[segment][0].access.variable, operands[operand])
            gradients.append(matrices[operand][1] + first)
        by_task, *_ = self._frames(Purpose.PUSH, ids, sizes, gradients)
        frames = [*by_task.values()]
        for frame, array, values in scattered:
            frames[frame].array(array, values.dtype)[:] = values.reshape(-1)
        for operand, span, frame, array, dtype in self._copies:
            frames[frame].array(array, dtype)[:] = operands[operand].ravel()[span]
        exchange(by_task)
        return []

    def _scattered(self, operands: Operands) -> Iterator[tuple[int, int, np.ndarray]]:
        """Yields the frame, the number and the content of each array of the writes by rows."""
        for shares in self._scatters:
            spec = shares[0].access.variable
            ids = operands[shares[0].operand].reshape(-1).astype(np.int64)
            if ((ids < 0) | (ids >= spec.rows)).any():
                raise _refusal(records.OUT_OF_RANGE, shares[0].access, ids)
            if (values := operands[shares[0].operand + 1]).size != len(ids) * spec.width:
                raise _misfit(spec, values)
            values = np.asarray(values, spec.dtype).reshape(len(ids), spec.width)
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
    flags = spec.is_dynamic, working == "float64", admits, admits or squares, squares, access.wraps
    item = DTYPES[working if gradient_bytes else spec.dtype].itemsize
    return *sizes, *flags, item * (access.columns[2] if access.columns else spec.width)


def _gradient_of(share: _Share, joined: int) -> tuple[int, np.dtype, int, int]:
    """Returns a gradient's operand, type and columns, and its first byte there."""
    spec, columns = share.access.variable, share.access.columns
    dtype = DTYPES[specs.working_dtype(spec.dtype)]
    if not columns:
        return share.operand + 1, dtype, spec.width, 0
    return columns[0] - joined, dtype, columns[2], columns[1] * dtype.itemsize


def _addresses(frames: Iterable[Frame]) -> np.ndarray:
    return np.array([frame.address for frame in frames], np.int64)


def _misfit(spec: VariableSpec, value: np.ndarray) -> RefusedError:
    return RefusedError(
        f"A value of the shape {value.shape} does not fit {spec.name}, whose shape is "
        f"{tuple(spec.shape)}."
    )


def _refusal(problem: int, access: Access, ids: np.ndarray) -> RefusedError:
    spec = access.variable
    if problem == records.TOO_MANY_IDS:
        return RefusedError(
            f"One step has more different ids than {spec.name} can hold. Its capacity is "
            f"{spec.rows:,}. Raise capacity, or use smaller batches."
        )
    wrong = ids[(ids < -spec.rows * access.wraps) | (ids >= spec.rows)]
    shown = " ".join([*map(str, wrong[:3]), *["..."] * (len(wrong) > 3)])
    return RefusedError(f"The ids [{shown}] are not in [0, {spec.rows}), the rows of {spec.name}")
