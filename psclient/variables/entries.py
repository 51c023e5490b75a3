"""What the registry knows about one variable or lookup table.

An *entry* is a variable as the program sees it. A *part* is one resource on one task: a piece of a
partitioned variable, a whole variable, or a table. Neither keeps its TensorFlow object alive.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from psclient.kinds import Initializer, Variable
from psclient.rpc import tensors
from psclient.tfcompat.eager import EagerTensor
from psclient.tfcompat.variables import handle_of, strategy_of
from psclient.variables.partitioned import whole_name

RANGE_BYTES = 34_000_000
"""A part of more bytes than this is *large*, and is read and written in ranges of this size.

It is just over 32 MiB, from which size glibc's malloc always gives freed memory back.
"""

# TensorFlow can gather, assign and join slices of these. It cannot join slices of float16.
_RANGED_DTYPES = {tf.float32, tf.float64, tf.bfloat16, tf.int8, tf.uint8, tf.int32, tf.int64}
_EMPTY_DTYPES = {tf.float16, tf.float32, tf.float64, tf.uint8, tf.int32, tf.int64}  # of `Empty`

Rows = TypeVar("Rows", range, np.ndarray)


def in_ranges(rows: Rows, row_bytes: int) -> list[Rows]:
    """Splits the numbers or ids of some rows into runs of about `RANGE_BYTES`."""
    step = -(-RANGE_BYTES // max(row_bytes, 8))  # a row's number takes 8
    return [rows[at : at + step] for at in range(0, len(rows), step)]


class Part:
    """One resource on one task.

    Attributes:
        task: Where it lives.
        strategy: The one that placed it there, if any did.
        bytes: Its size, or 0 if that can change.
    """

    bytes = 0

    def __init__(self, owner: Any) -> None:
        self._owner = weakref.ref(owner)
        self.name: str = getattr(owner, "name", None) or type(owner).__name__
        handle = handle_of(owner)  # a per-worker variable has none of its own
        self.device: str = handle.device if isinstance(handle, EagerTensor) else ""
        self.strategy = strategy_of(owner)
        self.task = tensors.task_of(self.device)

    @property
    def owner(self) -> Any:
        """The `tf.Variable` or the table. It is `None` once the program has dropped that."""
        return self._owner()

    @property
    def identity(self) -> int:
        """A number that it shares with each other part that has the same resource."""
        return id(handle_of(self.owner))


class VariablePart(Part):
    """A whole variable, or one part of a partitioned variable."""

    def __init__(self, variable: tf.Variable) -> None:
        super().__init__(variable)
        self.shape: tf.TensorShape = variable.shape
        self.dtype: tf.DType = variable.dtype
        self.bytes = (self.shape.num_elements() or 0) * self.dtype.size

    def has_value(self) -> bool:
        return bool(tf.raw_ops.VarIsInitializedOp(resource=self.owner.handle))

    def read(self) -> tf.Tensor:
        """Returns its value, as a tensor that stays on its task."""
        with tf.device(self.device):
            return tf.raw_ops.ReadVariableOp(resource=self.owner.handle, dtype=self.dtype)

    def write(self, value: tf.Tensor) -> None:
        """Replaces its value, or gives it its first."""
        with tf.device(self.device):
            tf.raw_ops.AssignVariableOp(resource=self.owner.handle, value=value)

    def fill(self, value: Any) -> None:
        """Puts one number, or one row, all through it."""
        with tf.device(self.device):
            self.write(tf.broadcast_to(tf.cast(value, self.dtype), np.array(self.shape, np.int64)))

    def bytes_now(self) -> int:
        """Returns how many bytes it holds. It asks its task if that can change."""
        if self.shape.is_fully_defined():
            return self.bytes
        with tf.device(self.device):
            return int(tf.size(self.read(), tf.int64)) * self.dtype.size if self.has_value() else 0

    @property
    def rows(self) -> range:
        """The numbers of its rows. A scalar has none, and nor has a part whose shape can change."""
        return range(self.shape[0] if self.bytes and self.shape.rank else 0)

    def ranges(self, rows: range) -> list[range]:
        """Splits some of its rows as `in_ranges` does."""
        return in_ranges(rows, self.bytes // len(self.rows))

    @property
    def is_large(self) -> bool:
        """Whether it should be saved in ranges."""
        return self.bytes > RANGE_BYTES and self.dtype in _RANGED_DTYPES

    def read_rows(self, rows: range) -> tf.Tensor:
        """Returns some rows, on its task. Unlike `read`, this never copies the others."""
        with tf.device(self.device):
            bounds = [tf.constant(n, tf.int64) for n in (rows.start, rows.stop, 1)]
            return self.read_at(tf.raw_ops.Range(start=bounds[0], limit=bounds[1], delta=bounds[2]))

    def write_rows(self, rows: range, value: tf.Tensor) -> None:
        """Replaces some rows in place. If it had no value, the other rows are then undefined."""
        with tf.device(self.device):
            if not self.has_value():
                self.write(unwritten_value(self.shape, self.dtype))
            begin, end, strides = (tf.constant([n], tf.int64) for n in (rows.start, rows.stop, 1))
            tf.raw_ops.ResourceStridedSliceAssign(
                ref=self.owner.handle, begin=begin, end=end, strides=strides, value=value
            )
            self._end_access_by_rows()

    def read_at(self, numbers: Any) -> tf.Tensor:
        """Returns the rows with these numbers, on its task."""
        with tf.device(self.device):
            handle = self.owner.handle
            value = tf.raw_ops.ResourceGather(resource=handle, indices=numbers, dtype=self.dtype)
            self._end_access_by_rows()
        return value

    def write_at(self, numbers: Any, value: tf.Tensor) -> None:
        """Replaces the rows with these numbers, in place."""
        with tf.device(self.device):
            handle = self.owner.handle
            tf.raw_ops.ResourceScatterUpdate(resource=handle, indices=numbers, updates=value)
            self._end_access_by_rows()

    def _end_access_by_rows(self) -> None:
        """Keeps TensorFlow from copying the variable at every later read of the whole."""
        tf.raw_ops.DisableCopyOnRead(resource=self.owner.handle)


class TablePart(Part):
    """A lookup table, or any other resource that can create and initialise itself."""

    @property
    def constants(self) -> list[tf.Tensor]:
        """The plain tensors that it keeps, such as its default value."""
        found = [each for each in vars(self.owner).values() if isinstance(each, EagerTensor)]
        return [tensor for tensor in found if tensor.dtype not in tensors.OPAQUE]


class Entry:
    """A variable, whole or partitioned, with its parts and its optimizers' slots.

    Attributes:
        name: Its Keras path, if Keras 3 made it from an initializer, or else `tensorflow_name`.
        tensorflow_name: What TensorFlow calls it, which is what checkpoints record.
        initializer: The one of Keras 3's own that gave it its first value, if any did.
        parts: In the order of their rows. Each knows its own task.
        slots: The variables that were made to live beside this one and have its shape. They are
            split in the same way, so a row of one is on the same task as that row here.
    """

    def __init__(self, variable: Variable, parts: Sequence[VariablePart]) -> None:
        self.tensorflow_name = whole_name(parts[0].name)
        self.name = self.tensorflow_name
        self.shape: tf.TensorShape = variable.shape
        self.dtype: tf.DType = variable.dtype
        self.parts = list(parts)
        self.initializer: Initializer = None
        self.slots: weakref.WeakSet[Entry] = weakref.WeakSet()

    @property
    def bytes(self) -> int:
        """The size of its parts, without its slots."""
        return sum(part.bytes for part in self.parts)

    @property
    def first_rows(self) -> list[int]:
        """The number, in the whole variable, of each part's first row."""
        return [*itertools.accumulate((part.shape[0] for part in self.parts[:-1]), initial=0)]


def rows_spec(shape: Sequence[int], rows: range) -> str:
    """Returns how a checkpoint describes some rows of a tensor of `shape`."""
    extents = [f"{rows.start},{len(rows)}", *"-" * (len(shape) - 1)]
    return " ".join([*map(str, shape), ":".join(extents)])


def unwritten_value(shape: tf.TensorShape, dtype: tf.DType) -> tf.Tensor:
    """Returns a tensor that, if possible, takes no memory until it is written.

    The task frees a tensor a moment after the client has dropped it. A write within that moment
    copies the variable, and zeros would then be in memory twice.
    """
    if dtype in _EMPTY_DTYPES and max(shape) < 2**31:
        return tf.raw_ops.Empty(shape=shape.as_list(), dtype=dtype)
    return tf.zeros(shape, dtype)
