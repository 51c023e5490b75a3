"""What the client keeps of a part's value, so that it can give that value back later."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from psclient.kinds import Initializer
from psclient.rpc.tensors import CLIENT, device_of
from psclient.tfcompat.checkpoints import is_mutable_table
from psclient.variables import initializers
from psclient.variables.entries import Entry, Part, TablePart, VariablePart
from psclient.variables.stored.dynamic import DynamicPart

_KEY_BYTES = 32  # about what one key of a mutable table takes


class EarlierValue(Protocol):
    """A way to give a part a value that it once had."""

    @property
    def bytes(self) -> int:
        """How much of the client's memory it takes."""

    def give_to(self, part: Any) -> None: ...


class Copy(NamedTuple):
    """A variable's value or the one number that fills it, or a table's keys and values."""

    arrays: Sequence[np.ndarray]

    @property
    def bytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    def give_to(self, part: Any) -> None:
        with tf.device(part.device):
            if isinstance(part, TablePart):
                keys, values = self.arrays
                handle = part.owner.resource_handle
                tf.raw_ops.LookupTableImportV2(table_handle=handle, keys=keys, values=values)
            else:
                (array,) = self.arrays
                value = tf.constant(array, part.dtype)
                (part.fill if not array.ndim and part.rows else part.write)(value)

    def equals(self, other: object) -> bool:
        return isinstance(other, Copy) and all(
            a.shape == b.shape and (a == b).all()
            for a, b in zip(self.arrays, other.arrays, strict=True)
        )


class Initial(NamedTuple):
    """The rows of a part that a Keras 3 initializer gives, which its seed makes repeatable."""

    initializer: Initializer
    shape: tuple[int, ...]
    first_row: int
    bytes: int = 0

    def give_to(self, part: Any) -> None:
        value = initializers.repeated_value(self.initializer, self.shape)
        if value is not None:
            return part.fill(value)
        with tf.device(device_of(CLIENT)):
            rows = self.shape and initializers.rows_of(self.initializer, self.shape, part.dtype)
            if not rows:
                whole = tf.convert_to_tensor(self.initializer(self.shape, part.dtype.name))
                own = slice(self.first_row, self.first_row + len(part.rows))
                return part.write(whole[own] if self.shape else whole)
        initializers.write_rows(part, self.first_row, rows)


class Nothing:
    """The value of a part that needs none: a table that fills itself, or a variable without one."""

    bytes = 0

    def give_to(self, part: Any) -> None:
        """Does nothing."""


NOTHING = Nothing()
FRESH = Nothing()
"""The value of a dynamic table's slot that is as it starts, as it will be for any restored id."""


def size_of(part: Part) -> int:
    """Returns about how many bytes a copy of a part takes now."""
    if isinstance(part, VariablePart):
        return part.bytes_now()
    if not is_mutable_table(table := part.owner) or not hasattr(table, "size"):
        return 0
    assert isinstance(part, TablePart)
    row = max((each.shape.num_elements() * each.dtype.size for each in part.constants), default=8)
    return int(table.size()) * (_KEY_BYTES + row)


def has_value(part: Part) -> bool:
    """Returns whether a part holds anything that it could not make again. It asks its task."""
    if isinstance(part, VariablePart):
        return part.has_value()
    return is_mutable_table(part.owner) and size_of(part) >= 0


def value_now(part: Part, *, fits: bool) -> EarlierValue | None:
    """Returns a copy of a part, if it `fits` in the client or is one number all through."""
    if isinstance(part, DynamicPart) and part.is_fresh():
        return FRESH
    if isinstance(part, DynamicPart) and not fits:
        return None
    if isinstance(part, VariablePart):
        return Copy([np.asarray(part.read().numpy())]) if fits else _sole_number(part)
    if fits and hasattr(table := part.owner, "export"):
        return Copy([np.asarray(tensor) for tensor in table.export()])
    return None


def initial_values(entry: Entry) -> dict[Part, EarlierValue]:
    """Returns the initial value of each part of a variable, if its initializer is known."""
    if entry.initializer is None or not entry.bytes or isinstance(entry.parts[0], DynamicPart):
        return {}
    firsts = entry.first_rows if entry.shape.rank else [0]
    return {
        part: Initial(entry.initializer, tuple(entry.shape), first)
        for part, first in zip(entry.parts, firsts, strict=True)
    }


def sample_of(part: VariablePart) -> bytes:
    """Returns a few rows from all over a part, by which to tell that it has been assigned to."""
    if not part.rows:
        return part.read().numpy().tobytes()
    return part.read_at(np.linspace(0, len(part.rows) - 1, 64, dtype=np.int64)).numpy().tobytes()


def _sole_number(part: VariablePart) -> Copy | None:
    if not part.rows or not part.dtype.is_numeric:
        return None
    with tf.device(part.device):
        first = tf.reshape(part.read_rows(part.rows[:1]), [-1])[0]
        for rows in part.ranges(part.rows):
            if not tf.reduce_all(part.read_rows(rows) == first):
                return None
    return Copy([np.asarray(first.numpy())])
