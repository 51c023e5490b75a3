"""`StoredVariable`, whose ops are accesses of the store, and `StoredPart`, one of its parts."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from psclient.rpc.tensors import CLIENT, task_of
from psclient.store import specs
from psclient.store.specs import DTYPES, Access, Kind, VariableSpec
from psclient.store.store import command
from psclient.tfcompat.resourceless import ResourcelessVariable, python_op
from psclient.variables.entries import VariablePart, in_ranges, rows_spec
from psclient.variables.stored.stores import Stores

_SMALL_BYTES = 64 << 10  # this much passes through the client sooner than an op runs on a ps


class StoreOp:
    """What one op of a trace asks of the store.

    As it is traced, the op runs in the client. `graphs/store_steps.py` merges those of a scheduled
    function into a pull and a push on the worker.
    """

    def __init__(self, stores: Stores, accesses: Sequence[Access]) -> None:
        self.stores, self.accesses = stores, accesses

    @functools.cached_property
    def _program(self) -> bytes:
        return specs.encode(self.accesses)

    def __call__(self, *operands: np.ndarray) -> list[np.ndarray]:
        (kind, spec, *_), stores = self.accesses[0], self.stores
        if kind is Kind.READ:  # in ranges, so that a variable of any size can be read
            whole = np.empty((spec.rows, spec.width), spec.dtype)
            for task, number, start, rows in _ranges(spec):
                text = command("get", number=number, start=start, stop=start + len(rows))
                whole[rows.start : rows.stop].reshape(-1)[:] = stores.ask(task, text)[0].view(
                    whole.dtype
                )
            return [whole.reshape(spec.shape)]
        if kind is Kind.SET:
            whole = np.reshape(operands[0], (spec.rows, spec.width))
            for task, number, start, rows in _ranges(spec):
                stores.ask(
                    task, command("set", number=number, start=start), whole[rows.start : rows.stop]
                )
            return []
        return stores.run(self._program, *map(np.asarray, operands))


class StoredVariable(ResourcelessVariable):
    """The `tf.Variable` inside a Keras 3 variable that lives in the store.

    Making it contacts no store: each of its `new_parts` must then be created.

    Args:
        fill: What each element starts as.
        slot_of: The spec of the variable that this is a slot of. It is split as that is.
        options: The arguments of `tf.Variable`.

    Attributes:
        table: The `DynamicTable` that it belongs to, if any.
        is_copy: Whether it is a slot that starts as a copy of its variable.
    """

    table: Any = None
    is_copy = False

    def __init__(
        self,
        stores: Stores,
        spec: VariableSpec,
        options: Mapping[str, Any],
        fill: Any = 0,
        slot_of: VariableSpec | None = None,
        exported_shape: Sequence[int | None] | None = None,
    ) -> None:
        name, dtype = options.get("name") or "Variable", tf.as_dtype(spec.dtype)
        super().__init__(name, spec.shape, dtype, exported_shape or spec.shape, options)
        self.stores, self.spec, self.slot_of = stores, spec, slot_of
        self.fill = np.asarray(fill, spec.dtype)

    @property
    def device(self) -> str:
        return self.stores.device(self.spec.tasks[0])

    def new_parts(self) -> list[StoredPart]:
        return [StoredPart(self, number, rows) for number, rows in enumerate(self.spec.sizes)]

    def read_whole(self) -> tf.Tensor:
        result = tf.TensorSpec(self.shape, self.dtype)
        return self._access(Kind.READ, [], result, lambda dy: dy)

    def read_rows(self, ids: tf.Tensor) -> tf.Tensor:
        if ids.dtype not in (tf.int32, tf.int64) or not self.shape.rank:
            raise TypeError(f"{self.spec.name} has no rows for ids of the type {ids.dtype.name}.")
        row, shape = self.shape[1:].as_list(), self.shape.as_list()

        def gradient(dy: Any, ids: tf.Tensor) -> tf.IndexedSlices:
            if ids.shape.rank != 1:
                dy, ids = tf.reshape(dy, [-1, *row]), tf.reshape(ids, [-1])
            return tf.IndexedSlices(tf.convert_to_tensor(dy), ids, tf.constant(shape, ids.dtype))

        result = tf.TensorSpec(ids.shape.concatenate(row), self.dtype)
        return self._access(Kind.LOOK_UP, [ids], result, gradient)

    def write_whole(self, value: tf.Tensor, *, add: bool) -> Any:
        return self._access(Kind.ADD if add else Kind.SET, [value])

    def write_rows(self, ids: tf.Tensor, values: tf.Tensor, *, add: bool) -> Any:
        return self._access(Kind.ADD_ROWS if add else Kind.SET_ROWS, [ids, values])

    def write_changes(self, old: tf.Tensor, new: tf.Tensor) -> Any:
        return self._access(Kind.SWAP, [old, new])

    def slices(self) -> dict[str, StoredPart]:
        parts, starts = self.new_parts(), itertools.accumulate(self.spec.sizes, initial=0)
        spans = itertools.starmap(range, itertools.pairwise(starts))
        texts = (rows_spec(self.spec.shape, rows) if parts[1:] else "" for rows in spans)
        return dict(zip(texts, parts, strict=True))

    def _access(
        self,
        kind: Kind,
        operands: Sequence[tf.Tensor],
        result: tf.TensorSpec | None = None,
        gradient: Callable[..., Any] | None = None,
        flags: int = 0,
    ) -> Any:
        op = StoreOp(self.stores, [Access(kind, self.spec, flags)])
        writes = not kind.is_pull or bool(flags)
        return python_op(op, [self], operands, result, writes=writes, gradient=gradient)


class StoredPart(VariablePart):
    """One part of a stored variable. Its large tensors are read and written on its own task.

    Attributes:
        number: What its store knows it by.
    """

    def __init__(self, variable: StoredVariable, position: int, rows: int) -> None:
        super().__init__(variable)
        spec, self._stores = variable.spec, variable.stores
        self.number, self._index = spec.number + position, spec.tasks[position]
        self.device, self.task = self._stores.device(self._index), self._stores.task(self._index)
        self.shape = tf.TensorShape([rows, *spec.shape[1:]] if spec.shape else [])
        self.bytes = rows * spec.row_bytes
        self._fill, self.is_copy = variable.fill, variable.is_copy
        self._creation = {"name": spec.name, "dtype": spec.dtype, "rows": rows, "width": spec.width}
        if variable.slot_of:
            self._creation["beside"] = variable.slot_of.number + position

    @property
    def identity(self) -> int:
        return id(self)

    def create(self) -> None:
        """Makes it in its store, or makes it again in one that has lost it."""
        self._stores.prepare([self._index])
        self.ask("create", self._fill, **self._creation)

    def ask(self, name: str, /, *arrays: np.ndarray, **options: Any) -> list[np.ndarray]:
        """Runs a command for this part."""
        return self._stores.ask(self._index, command(name, number=self.number, **options), *arrays)

    def has_value(self) -> bool:
        return bool(self.ask("has")[0][0])

    def read(self) -> tf.Tensor:
        return self._get("get", [], self.shape, self.bytes)

    def read_rows(self, rows: range) -> tf.Tensor:
        shape, size = [len(rows), *self.shape[1:]], self.bytes * len(rows) // len(self.rows)
        return self._get("get", [], shape, size, start=rows.start, stop=rows.stop)

    def read_at(self, numbers: Any) -> tf.Tensor:
        return self._get("get", [np.int64(numbers)], [len(numbers), *self.shape[1:]], self.bytes)

    def write(self, value: tf.Tensor) -> None:
        self._put("set", [value])

    def write_rows(self, rows: range, value: tf.Tensor) -> None:
        self._put("set", [value], start=rows.start)

    def write_at(self, numbers: Any, value: tf.Tensor) -> None:
        if value.shape.rank == 0:
            with tf.device(self.device):
                value = tf.fill([len(numbers), *self.shape[1:]], value)
        self._put("set", [value, numbers if tf.is_tensor(numbers) else np.int64(numbers)])

    def fill(self, value: Any) -> None:
        if not self.rows:
            return super().fill(value)
        for rows in self.ranges(self.rows):
            with tf.device(self.device):
                block = tf.broadcast_to(tf.cast(value, self.dtype), [len(rows), *self.shape[1:]])
            self.write_rows(rows, block)

    def _get(
        self, name: str, arrays: list[Any], shape: Any, size: int, **options: Any
    ) -> tf.Tensor:
        result = tf.TensorSpec(shape, self.dtype)
        if size > _SMALL_BYTES or not tf.executing_eagerly():
            text = command(name, number=self.number, **options)
            return self._stores.ask_by_op(self._index, text, arrays, result)
        found = self.ask(name, *arrays, **options)[0].view(DTYPES[self.dtype.name])
        with tf.device(None):
            return tf.constant(found.reshape([-1 if n is None else n for n in result.shape]))

    def _put(self, name: str, arrays: list[Any], **options: Any) -> None:
        if tf.executing_eagerly() and task_of(getattr(arrays[0], "device", "")) == CLIENT:
            self.ask(name, *map(np.asarray, arrays), **options)
        else:
            self._stores.ask_by_op(
                self._index, command(name, number=self.number, **options), arrays
            )


def _ranges(spec: VariableSpec) -> list[tuple[int, int, int, range]]:
    """Returns each run of rows that one message holds, with its task, part and start there."""
    firsts = [*itertools.accumulate(spec.sizes, initial=0)]
    return [
        (task, spec.number + part, rows.start - firsts[part], rows)
        for part, task in enumerate(spec.tasks)
        for rows in in_ranges(range(firsts[part], firsts[part + 1]), spec.row_bytes)
    ]
