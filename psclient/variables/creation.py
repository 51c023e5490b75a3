"""Making a variable part by part, so that no process holds the whole of a large one.

TensorFlow calls a Keras 3 initializer for the whole shape on each part's task, and slices the
result. Here a large part starts empty, and its task fills it a few megabytes at a time.
*Options* are the arguments of `tf.Variable`, with `colocate_with` for a slot.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import gc
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from psclient.rpc.tensors import CLIENT, device_of, task_of
from psclient.store import plan
from psclient.tfcompat.context import connected_spec
from psclient.tfcompat.keras.state import pending_keras_variable
from psclient.tfcompat.partitioning import VariableMaker, adopt_partitioned, initial_part
from psclient.variables import initializers
from psclient.variables.capacity import PsCapacity, describe_bytes
from psclient.variables.entries import unwritten_value
from psclient.variables.partitioned import PartitionedVariable

AUTO = "auto"
"""The `variable_partitioner` that has `plan.plan` split and place each variable."""

NEEDS_STORE = (
    "That needs psclient's parameter store, which a plain tf.distribute.Server lacks. Start each "
    "worker and each ps with `psclient serve`, and give a worker one GPU at most."
)

_LARGE_BYTES = 32 << 20  # up to this size, the whole is built once and sliced
_SMALL_BYTES = 64 << 10  # sending this much costs less than a round trip for each initializer op


_unsplit: contextvars.ContextVar[bool] = contextvars.ContextVar("unsplit", default=False)


@contextlib.contextmanager
def unsplit() -> Iterator[None]:
    """Has the variables of the block stay whole, and warns if the partitioner would split one."""
    token = _unsplit.set(True)
    try:
        yield
    finally:
        _unsplit.reset(token)


def create_variable(make: VariableMaker, capacity: PsCapacity, options: dict[str, Any]) -> Any:
    """Makes a variable, whole or partitioned, if the ps tasks have room for it."""
    if options.get("per_worker_variable"):
        return make(**options)
    neighbour, initial = options.get("colocate_with"), options.get("initial_value")
    if isinstance(neighbour, PartitionedVariable) and (
        options.get("shape") is None or neighbour.shape != options["shape"]
    ):
        neighbour = options["colocate_with"] = neighbour.variables[0]
    may_split = isinstance(neighbour, PartitionedVariable) or (
        neighbour is None and make.partitioner is not None
    )
    shape, dtype = tf.TensorShape(options.get("shape")), options.get("dtype")
    has_fixed_shape = options.get("shape") is None or shape.is_fully_defined()
    if initial is not None and not (callable(initial) and shape.rank is not None and dtype):
        if may_split:
            with on_client():
                initial = tf.convert_to_tensor(initial() if callable(initial) else initial, dtype)
        shape, dtype = _shape_and_dtype(initial, dtype)
    if not shape.is_fully_defined() or dtype is None:
        return _create_unsized(make, capacity, options)

    new = _OrdinaryVariable(make, options, initial, tuple(shape), tf.as_dtype(dtype))
    if isinstance(neighbour, PartitionedVariable):
        places, split = neighbour.variables, True
    elif neighbour is not None:
        places, split = [neighbour], False
    else:
        places, split = choose_tasks(
            make.partitioner, make.next_tasks, capacity, new, has_fixed_shape
        )
        if split and _unsplit.get():
            if len(places) > 1:
                warnings.warn(
                    "A variable of Keras 3 stays whole here, whatever the partitioner says. "
                    + NEEDS_STORE,
                    stacklevel=2,
                )
            places, split = places[:1], False
    rows = neighbour.sizes if split and neighbour is not None else None
    rows = rows or plan.part_rows(new.rows, len(places))
    capacity.check_room(new.name, _sizes_by_task(places, [n * new.row_bytes for n in rows]))
    return new.create(places, rows, split=split)


class NewVariable:
    """A variable of a known size that is about to be made.

    Attributes:
        initializer: Its Keras 3 initializer, if it has one.
    """

    def __init__(
        self, options: dict[str, Any], initial: Any, shape: tuple[int, ...], dtype: tf.DType
    ) -> None:
        self._keras = pending_keras_variable(initial)
        named = pending_keras_variable(options.get("initial_value"))
        self.name = named.path if named else options.get("name") or "Variable"
        self.initializer = self._keras and self._keras.initializer
        self.options, self.shape, self.dtype = options, shape, dtype
        self.rows = shape[0] if shape else 1
        self.row_bytes = math.prod(shape[1:]) * dtype.size
        self.is_large = self.rows * self.row_bytes > _LARGE_BYTES
        self._initial = initial
        self._whole: tf.Tensor | None = None  # set once the whole value has had to be built

    def whole_value(self, value: Any = None) -> tf.Tensor:
        """Keeps and returns the whole value, which is `value` if that has been computed."""
        if self.is_large:
            warnings.warn(
                f"The initial value of {self.name!r} cannot be computed part by part, so all "
                f"{describe_bytes(self.rows * self.row_bytes)} of it is built in one process. If "
                "that is too much, use one of Keras's own initializers, and restore or assign "
                "the values afterwards.",
                stacklevel=2,
            )
        with on_client():
            if value is None:
                value = self._initial() if callable(self._initial) else self._initial
            self._whole = whole = tf.convert_to_tensor(value, self.dtype)
        if not whole.shape.is_compatible_with(self.shape):
            raise ValueError(
                f"The initial value of {self.name!r} has the shape {whole.shape}, which is not "
                f"the variable's shape {self.shape}."
            )
        return whole


class _OrdinaryVariable(NewVariable):
    """A new ordinary variable. A *place* is a ps's index, or a variable to be beside."""

    def __init__(self, make: VariableMaker, *description: Any) -> None:
        super().__init__(*description)
        self._make = make

    def create(self, places: Sequence[Any], rows: Sequence[int], *, split: bool) -> Any:
        """Makes a part of so many `rows` at each place. Unless `split`, the one part is all."""
        make_part = self._by_rows() if self._keras and self.is_large else None
        if not split and not make_part:
            return self._whole_at(places[0])
        parts, starts = [], itertools.accumulate(rows, initial=0)
        for number, (place, first, count) in enumerate(zip(places, starts, rows, strict=False)):
            options = {**self.options, "shape": tf.TensorShape([count, *self.shape[1:]])}
            if split and isinstance(place, int) and options.get("name") is not None:
                options["name"] += f"/part_{number}"
            parts.append((make_part or self._part_of_value)(place, first, options))
        return PartitionedVariable(parts) if split else parts[0]

    def _whole_at(self, place: Any) -> Any:
        """Makes the variable in one piece. The client computes a small one's Keras initializer."""
        is_small = self.rows * self.row_bytes <= _SMALL_BYTES
        if not (self._keras and is_small and tf.executing_eagerly()):
            return self._make.part(place, **self.options)

        def initial() -> Any:
            with on_client():
                return self._initial()

        return self._make.part(place, **{**self.options, "initial_value": initial})

    def _by_rows(self) -> Callable[..., tf.Variable] | None:
        """Returns a way to make a part that computes only its rows, if the initializer has one."""
        assert self._keras
        with tf.init_scope(), on_client():
            value = initializers.repeated_value(self._keras.initializer, self.shape)
            if value is not None and not tf.is_symbolic_tensor(value):
                return functools.partial(self._repeating_part, value)
            rows = initializers.rows_of(self._keras.initializer, self.shape, self.dtype)
        return functools.partial(self._filled_part, rows) if rows else None

    def _repeating_part(self, value: Any, place: Any, _: int, options: dict[str, Any]) -> Any:
        """Makes a part with `value` in every row. It does so at once, even in a `tf.function`.

        With `None` the rows are to be written later, and take no memory until then if possible.
        """

        def initial() -> tf.Tensor:
            if value is None:
                return unwritten_value(options["shape"], self.dtype)
            dims = np.array(options["shape"].as_list(), np.int64)
            return tf.broadcast_to(tf.cast(value, self.dtype), dims)

        own = {"initial_value": initial, "experimental_enable_variable_lifting": False}
        with tf.init_scope():
            return self._make.part(place, **{**options, **own})

    def _filled_part(
        self, rows: initializers.Rows, place: Any, first: int, options: dict[str, Any]
    ) -> Any:
        """Makes an empty part, and writes its `rows` into it block by block."""
        part = self._repeating_part(None, place, first, options)
        with tf.init_scope(), tf.device(part.device):
            for start, stop in initializers.row_blocks(0, part.shape[0], self.row_bytes):
                begin, end, strides = np.array([[start], [stop], [1]], np.int64)
                value = rows(first + start, first + stop)
                tf.raw_ops.ResourceStridedSliceAssign(
                    ref=part.handle, begin=begin, end=end, strides=strides, value=value
                )
            tf.raw_ops.DisableCopyOnRead(resource=part.handle)  # which those writes turned on
        return part

    def _part_of_value(self, place: Any, first: int, options: dict[str, Any]) -> Any:
        """Makes a part from an initial value that gives either that part or the whole."""
        shape = options["shape"]

        def initial() -> Any:
            if self._whole is None and callable(self._initial) and not self._keras:
                value = initial_part(self._initial, shape, first)
                if value is not None and getattr(value, "shape", shape) == shape:
                    return value
                self.whole_value(value)
            return self._slice(first, first + shape[0])

        if self._initial is None:  # `tf.saved_model.load` assigns the value later
            return self._make.part(place, **options)
        has_whole = self._keras or self._whole is not None or not callable(self._initial)
        if has_whole and self.is_large and tf.executing_eagerly() and self.dtype.is_numeric:
            return self._filled_part(self._slice, place, first, options)
        return self._make.part(place, **{**options, "initial_value": initial})

    def _slice(self, first: int, stop: int) -> tf.Tensor:
        whole = self.whole_value() if self._whole is None else self._whole
        with tf.device(whole.device) if tf.executing_eagerly() else contextlib.nullcontext():
            return whole[first:stop]


def choose_tasks(
    partitioner: Any,
    next_tasks: Callable[[int], list[int]],
    capacity: PsCapacity,
    new: NewVariable,
    has_fixed_shape: bool = True,
) -> tuple[list[int], bool]:
    """Returns the ps task of each part, and whether the variable is to be a partitioned one."""
    if partitioner == AUTO:
        if new.is_large:
            gc.collect()  # so that a model that the program has dropped does not count
        rows = max(1, new.rows) if has_fixed_shape else 1
        tasks = plan.plan(rows, new.rows * new.row_bytes // rows, capacity.loads())
        return tasks, len(tasks) > 1
    if partitioner is None or not new.shape:
        return next_tasks(1), False
    counts = partitioner(shape=tf.TensorShape(new.shape), dtype=new.dtype)
    if not counts or counts[0] < 1 or any(count != 1 for count in counts[1:]):
        raise ValueError(
            "variable_partitioner must return a number of parts for each axis, which is above 0 "
            f"for the first and 1 for the others. For {new.name!r} it returned {counts!r}."
        )
    return next_tasks(max(1, min(counts[0], new.rows))), counts[0] > 1


def _create_unsized(make: VariableMaker, capacity: PsCapacity, options: dict[str, Any]) -> Any:
    """Makes a variable whose size is known only once its initial value has been computed."""
    neighbour = options.get("colocate_with")
    if make.partitioner == AUTO and neighbour is None:
        variable = make.part(plan.plan(1, 0, capacity.loads())[0], **options)
    else:
        variable = adopt_partitioned(PartitionedVariable, make(**options))
    if isinstance(variable, tf.Variable):
        size = (variable.shape.num_elements() or 0) * variable.dtype.size
        capacity.check_room(variable.name, _sizes_by_task([variable], [size]))
    return variable


def _shape_and_dtype(value: Any, dtype: Any) -> tuple[tf.TensorShape, tf.DType | None]:
    """Returns what can be told of an initial value without converting or calling it."""
    if isinstance(value, tf.Tensor | tf.Variable | np.ndarray):
        with contextlib.suppress(TypeError):
            return tf.TensorShape(value.shape), tf.as_dtype(dtype or value.dtype)
    return tf.TensorShape(None), None


def _sizes_by_task(places: Sequence[Any], sizes: Sequence[int]) -> list[tuple[int, int]]:
    """Pairs each size with the index of its ps task, and leaves out those that are on none."""
    tasks = [("ps", at) if isinstance(at, int) else task_of(at.device) for at in places]
    return [(index, size) for (job, index), size in zip(tasks, sizes, strict=True) if job == "ps"]


def on_client() -> contextlib.AbstractContextManager[Any]:
    """Runs eager ops in this process. The ops of a `tf.function` stay where they would be."""
    device = device_of(CLIENT) if connected_spec() else "CPU:0"
    return tf.device(device) if tf.executing_eagerly() else contextlib.nullcontext()
