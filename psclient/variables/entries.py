"""What the registry knows about one variable or lookup table.

An *entry* is a variable as the program sees it. A *part* is one resource on one task: a piece of a
partitioned variable, a whole variable, or a table. Neither keeps its TensorFlow object alive.
"""

from __future__ import annotations

import abc
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from psclient.rpc import tensors
from psclient.tfcompat.eager import EagerTensor
from psclient.tfcompat.variables import (
    ANONYMOUS_NAME,
    create_table_handle,
    handle_of,
    initialize_table,
    strategy_of,
)
from psclient.variables.partitioned import split_rows


class Part(abc.ABC):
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

    @abc.abstractmethod
    def create_handle(self) -> tf.Tensor:
        """Makes a new resource, with no value yet, in place of one that its task has lost."""


class VariablePart(Part):
    """A whole variable, or one part of a partitioned variable."""

    def __init__(self, variable: tf.Variable) -> None:
        super().__init__(variable)
        self.shape: tf.TensorShape = variable.shape
        self.dtype: tf.DType = variable.dtype
        self.bytes = (self.shape.num_elements() or 0) * self.dtype.size

    def create_handle(self) -> tf.Tensor:
        with tf.device(self.device):
            return tf.raw_ops.VarHandleOp(
                dtype=self.dtype, shape=self.shape, shared_name=ANONYMOUS_NAME
            )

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


class TablePart(Part):
    """A lookup table, or any other resource that can create and initialise itself."""

    @property
    def constants(self) -> list[tf.Tensor]:
        """The plain tensors that it keeps, such as its default value."""
        found = [each for each in vars(self.owner).values() if isinstance(each, EagerTensor)]
        return [tensor for tensor in found if tensor.dtype not in tensors.OPAQUE]

    def create_handle(self) -> tf.Tensor:
        with tf.device(self.device):
            return create_table_handle(self.owner)

    def initialize(self) -> None:
        initialize_table(self.owner)


class Entry:
    """A variable, whole or partitioned, with its parts and its optimizers' slots.

    Attributes:
        parts: In the order of their rows. Each knows its own task.
        slots: The variables that were made to live beside this one and have its shape. They are
            split in the same way, so a row of one is on the same task as that row here.
    """

    def __init__(self, variable: Any, parts: Sequence[VariablePart]) -> None:
        self.name = parts[0].name.partition("/part_")[0].partition(":")[0]
        self.shape: tf.TensorShape = variable.shape
        self.dtype: tf.DType = variable.dtype
        self.parts = list(parts)
        self.slots: weakref.WeakSet[Entry] = weakref.WeakSet()

    def __repr__(self) -> str:
        tasks = ", ".join(str(part.task) for part in self.parts)
        return f"<Entry {self.name}, shape {self.shape}, on {tasks}>"

    @property
    def bytes(self) -> int:
        """The size of its parts, without its slots."""
        return sum(part.bytes for part in self.parts)

    @property
    def first_rows(self) -> list[int]:
        """The number, in the whole variable, of each part's first row."""
        return [*itertools.accumulate((part.shape[0] for part in self.parts[:-1]), initial=0)]

    def route(self, ids: tf.Tensor, rows: tf.Tensor) -> list[tuple[tf.Tensor, tf.Tensor]]:
        """Returns for each part the `ids` in it, counted from its first row, and their `rows`."""
        return split_rows([part.shape[0] for part in self.parts], ids, rows)

    def slice_spec(self, number: int) -> str:
        """Returns how a checkpoint describes one part. That is empty if the part is the whole."""
        if len(self.parts) == 1:
            return ""
        return rows_spec(self.shape, self.first_rows[number], self.parts[number].shape[0])

    def restore_part(
        self, number: int, path: str, key: str, shape: Sequence[int], io_device: str | None
    ) -> None:
        """Reads one part from the tensor `key` of a checkpoint, on its task or on `io_device`.

        The saved tensor has `shape`. If that has fewer rows, the rows beyond keep their values.
        """
        part, spec, whole_part = self.parts[number], "", True
        if len(self.parts) > 1 or not self.shape.is_compatible_with(shape):
            first = self.first_rows[number]
            rows = min(part.shape[0], shape[0] - first)
            if rows <= 0:
                return
            spec, whole_part = rows_spec(shape, first, rows), rows == part.shape[0]
        with tf.device(io_device or part.device):
            (value,) = tf.raw_ops.RestoreV2(
                prefix=path, tensor_names=[key], shape_and_slices=[spec], dtypes=[self.dtype]
            )
        if whole_part:
            part.write(value)
        else:
            with tf.device(part.device):
                part.owner[:rows].assign(value)


def rows_spec(shape: Sequence[int], first: int, count: int) -> str:
    """Returns how a checkpoint describes `count` rows of a tensor of `shape`."""
    return " ".join([*map(str, shape), ":".join([f"{first},{count}", *"-" * (len(shape) - 1)])])
