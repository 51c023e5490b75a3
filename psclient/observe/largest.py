"""Finds the variables that take the most room on each ps."""

from __future__ import annotations

import collections
import contextlib
from typing import NamedTuple

import tensorflow as tf

from psclient.variables.entries import Entry
from psclient.variables.registry import VariableRegistry

_SHOWN = 4
_LEAST_SHARE = 0.001  # of the largest one's bytes


class VariableSize(NamedTuple):
    """The bytes that one ps holds of one variable, and of its optimizers' slots."""

    name: str
    bytes: int
    slot_bytes: int


def largest_variables(
    registry: VariableRegistry, strategy: tf.distribute.Strategy
) -> dict[int, list[VariableSize]]:
    """Returns the largest few variables of `strategy` on each ps, by index, the largest first."""

    def bytes_by_ps(*entries: Entry) -> collections.Counter[int]:
        sizes = collections.Counter[int]()
        for part in (part for entry in entries for part in entry.parts):
            if part.task.job == "ps" and part.strategy is strategy:
                sizes[part.task.index] += part.bytes
        return sizes

    slots_of: dict[Entry, list[Entry]] = {}
    for entry in registry.entries():
        with contextlib.suppress(RuntimeError):  # another thread is adding a slot to it
            slots_of[entry] = list(entry.slots)
    every_slot = {slot for slots in slots_of.values() for slot in slots}
    found = collections.defaultdict[int, list[VariableSize]](list)
    for entry, slots in slots_of.items():
        if entry not in every_slot:
            slot_bytes = bytes_by_ps(*slots)
            for index, size in bytes_by_ps(entry).items():
                found[index].append(VariableSize(entry.name, size, slot_bytes[index]))
    return {index: _largest_few(sizes) for index, sizes in found.items()}


def _largest_few(sizes: list[VariableSize]) -> list[VariableSize]:
    sizes = sorted(sizes, key=lambda size: -size.bytes - size.slot_bytes)[:_SHOWN]
    return [size for size in sizes if size.bytes >= _LEAST_SHARE * sizes[0].bytes]
