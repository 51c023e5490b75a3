"""Finds the registry's entries for the variables that a traced function uses."""

from __future__ import annotations

from typing import NamedTuple

from psclient.kinds import ConcreteFunction
from psclient.tfcompat.tracing.traced_functions import written_inputs
from psclient.tfcompat.variables import handle_of
from psclient.variables.entries import Entry, Part, VariablePart
from psclient.variables.registry import variable_registry


class EntryPart(NamedTuple):
    """One part of a variable, with the entry of that whole variable."""

    entry: Entry
    part: VariablePart


def captured_parts(concrete: ConcreteFunction) -> dict[int, EntryPart]:
    """Returns the parts that a concrete function has captured, by their index among its inputs."""
    indexes = {id(tensor): index for index, tensor in enumerate(concrete.inputs)}
    by_handle = {id(handle): indexes.get(id(inner)) for handle, inner in concrete.graph.captures}
    found = {}
    # A part may have an entry of its own too, and that of the whole must come last.
    for entry in sorted(
        variable_registry().entries() if by_handle else (), key=lambda e: len(e.parts)
    ):
        for part in entry.parts:
            owner = part.owner
            if owner is not None and (index := by_handle.get(id(handle_of(owner)))) is not None:
                found[index] = EntryPart(entry, part)
    return found


def written_parts(concrete: ConcreteFunction) -> set[Part] | None:
    """Returns the parts that a concrete function may write to, or `None` if it only reads."""
    written = written_inputs(concrete)
    parts: set[Part] = {use.part for i, use in captured_parts(concrete).items() if i in written}
    return parts if written else None
