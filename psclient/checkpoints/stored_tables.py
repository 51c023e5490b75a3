"""Grouping the stored variables of a checkpoint as the stores do: each with its slots and ids."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from psclient.checkpoints.bundle_writer import Holder
from psclient.store.snapshot import Baseline
from psclient.store.specs import VariableSpec
from psclient.variables.stored import dynamic
from psclient.variables.stored.variable import StoredVariable

SMALL_BYTES = 16 << 10
"""A variable that has no more with its slots is written whole each time, by the client."""


@dataclass(eq=False)
class StoredTable:
    """A stored variable and its slots, with the key of each.

    Attributes:
        entries: With `state`, the keys of the other two variables of a dynamic table.
    """

    keys: list[str]
    columns: list[StoredVariable]
    entries: str | None = None
    state: str = ""

    @property
    def spec(self) -> VariableSpec:
        return self.columns[0].spec

    @property
    def holders(self) -> list[Holder]:
        """The store of each part."""
        return [Holder(self.columns[0].stores, task) for task in self.spec.tasks]

    @property
    def most_bytes(self) -> int:
        return self.spec.rows * sum(each.spec.row_bytes for each in self.columns)

    @property
    def is_small(self) -> bool:
        return self.most_bytes <= SMALL_BYTES and not self.spec.is_dynamic


class Earlier(NamedTuple):
    """One table as the newest checkpoint has it, which an increment can go on from.

    Attributes:
        keys: The key of each column there, by its variable's number.
        is_restored: Whether the table was loaded from that checkpoint, and not saved to it.
    """

    keys: dict[int, str]
    parts: Sequence[Baseline]
    is_restored: bool

    def keys_of(self, table: StoredTable) -> list[str | None]:
        return [self.keys.get(each.spec.number) for each in table.columns]


def stored_tables(variables: Mapping[str, StoredVariable]) -> list[StoredTable]:
    """Returns the tables of some variables. A slot whose variable is not among them is alone."""
    found: list[StoredTable] = []
    by_number: dict[int, StoredTable] = {}
    for key, variable in sorted(variables.items(), key=lambda pair: bool(_owner_of(pair[1]))):
        role, table = getattr(variable, "role", None), by_number.get(_owner_of(variable))
        if table and role == dynamic.ENTRIES:
            table.entries = key
        elif table and role == dynamic.STATE:
            table.state = key
        elif table:
            table.keys.append(key)
            table.columns.append(variable)
        else:
            found.append(StoredTable([key], [variable]))
            by_number.setdefault(variable.spec.number, found[-1])
    return found


def _owner_of(variable: StoredVariable) -> int:
    """Returns the number of the variable whose rows this one's go with, or 0 if that is itself."""
    owner = variable.table.spec if variable.table else variable.slot_of
    return owner.number if owner and owner.number != variable.spec.number else 0
