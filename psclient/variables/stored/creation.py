"""Making a Keras 3 variable in the store, with no process holding the whole of a large one."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from psclient.kinds import Variable
from psclient.store.specs import VariableSpec
from psclient.variables import initializers
from psclient.variables.creation import NewVariable, on_client
from psclient.variables.stored import dynamic
from psclient.variables.stored.dynamic import DynamicTable, DynamicVariable
from psclient.variables.stored.stores import Stores
from psclient.variables.stored.variable import StoredPart, StoredVariable

Placement = tuple[Sequence[int], Sequence[int]]
"""The index of each part's store, and how many rows or buckets that part has."""


class Role(NamedTuple):
    """What a new variable is to be: the variable `name` of a dynamic table, or a slot of `owner`.

    Attributes:
        dtype: Its type, if that is not the one that Keras would give it.
        is_copy: Whether it is a slot that starts as a copy of `owner`.
    """

    table: DynamicTable | None = None
    name: str = dynamic.SLOT
    owner: Variable = None
    dtype: str | None = None
    is_copy: bool = False


_role: contextvars.ContextVar[Role | None] = contextvars.ContextVar("role", default=None)


@contextlib.contextmanager
def making(role: Role | None) -> Iterator[None]:
    """Gives the Keras variables that are made in the block a role."""
    token = _role.set(role)
    try:
        yield
    finally:
        _role.reset(token)


def next_role() -> Role:
    return _role.get() or Role()


def describe(
    stores: Stores, new: NewVariable, role: Role, place: Callable[[], Placement]
) -> StoredVariable:
    """Returns a variable that no store has yet. It calls `place` unless it is beside another."""
    table, owner = role.table or dynamic.table_of(role.owner), role.owner
    beside = owner if owner is not None else table if role.name != dynamic.ROWS else None
    placement = place() if beside is None else (beside.spec.tasks, beside.spec.sizes)
    spec = VariableSpec(
        stores.new_number(), new.name, new.shape, new.dtype.name, *placement, bool(table)
    )
    fill = _sole_number(new)
    variable: StoredVariable
    if not table:
        slot_of = None if owner is None else owner.spec
        variable = StoredVariable(stores, spec, new.options, 0 if fill is None else fill, slot_of)
    elif fill is None:
        raise ValueError(
            f"{new.name} does not start as one number, so it cannot be a slot of the "
            f"DynamicEmbedding {table.name}."
        )
    else:
        if role.name == dynamic.ROWS:
            table.stores, table.spec = stores, spec
        variable = DynamicVariable(table, role.name, spec, new.options, fill)
    variable.is_copy = role.is_copy
    stores.keep_while(variable.handle, spec)
    return variable


def create(variable: StoredVariable, parts: Sequence[StoredPart], new: NewVariable) -> None:
    """Makes each part in its store, with its initial value. A large one's ps computes its rows."""
    for part in parts:
        part.create()
    if _sole_number(new) is not None:
        return
    row = rows = None
    if new.initializer and new.is_large:
        with on_client():
            row = initializers.repeated_value(new.initializer, new.shape)
            rows = initializers.rows_of(new.initializer, new.shape, new.dtype)
    if row is None and not rows:
        variable.assign(new.whole_value())
        return
    first = 0
    for part in parts:
        if rows:
            initializers.write_rows(part, first, rows)
        else:
            part.fill(row)
        first += len(part.rows)


def _sole_number(new: NewVariable) -> np.ndarray | None:
    """Returns the one number that a new variable is full of, if its initializer says so."""
    value = initializers.repeated_value(new.initializer, (1,)) if new.initializer else None
    with on_client():
        return None if value is None else tf.cast(value, new.dtype).numpy()
