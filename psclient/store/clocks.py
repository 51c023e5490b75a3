"""`Clock`: one moment of a table whose rows catch up, by which copies of its rows can do so too.

`kernels/rules.py` explains catching up.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from psclient.store import records, specs
from psclient.store.memory import Block, address_of
from psclient.store.specs import RefusedError


class Clock(NamedTuple):
    """What rows need besides a *history*, which has a row for each step from `earliest` to `now`.

    Attributes:
        earliest: A row with an older stamp was at rest until then.
        slots: The position of each of the rule's slots among the columns.
    """

    rule: int
    numbers: Sequence[float]
    now: int
    earliest: int
    window: int
    slots: Sequence[int]

    def ages_of(self, stamps: np.ndarray) -> np.ndarray:
        """Returns how many steps the rows with these stamps have missed."""
        ages = (np.uint32(self.now & 0xFFFFFFFF) - stamps).view(np.int32)
        return ages.clip(0, self.now - self.earliest).astype(np.uint16)

    def as_table(self, history: np.ndarray) -> Block:
        """Returns a `records.TABLE` at this moment, with no rows. Its history follows it."""
        period, size = 1 << len(history).bit_length(), records.TABLE.itemsize
        block = Block([size + 24 * period], np.uint8)
        ring = block.array[size:].view(np.float64).reshape(period, 3)
        ring[np.arange(self.earliest, self.now + 1) & (period - 1)] = history
        state = block.array[:size].view(records.TABLE)[0]
        state["history"], state["period"], state["settled"] = address_of(ring), period, -1
        for name in "rule", "numbers", "now", "window":
            state[name] = getattr(self, name)
        return block

    def catch_up(
        self, history: np.ndarray, columns: Sequence[np.ndarray], ages: np.ndarray
    ) -> None:
        """Takes copies of some rows, with the variable's column first, to this moment."""
        if not (ages := np.minimum(ages, self.now - self.earliest)).any():
            return
        from psclient.store.kernels import rules

        values, slots = columns[0], [columns[position] for position in self.slots]
        working = np.dtype(specs.working_dtype(values.dtype.name))
        self._check(values, slots, working, ages)
        stamps = (self.now - ages.astype(np.int64)).astype(np.uint32)
        block, scratch = self.as_table(history), np.empty(values.shape[1])
        state = block.array[: records.TABLE.itemsize].view(records.TABLE)[0]
        state["taken"], state["width"] = values.shape
        state["encoding"] = specs.FLOAT_TYPES.index(values.dtype.name)
        state["values"], state["stamps"] = address_of(values), address_of(stamps)
        state["slots"][: len(slots)] = [*map(address_of, slots)]
        rules.settle(block.address, 0, -1, address_of(scratch), working.type(0))

    def _check(
        self, values: np.ndarray, slots: list[np.ndarray], working: np.dtype, ages: np.ndarray
    ) -> None:
        """Raises unless the arrays suit the rule, since the kernel checks no bounds."""
        shape = (len(values), 1) if self.rule == specs.ROWWISE else values.shape
        if not (
            len(slots) == specs.SLOT_COUNTS[self.rule]
            and ages.shape == values.shape[:1]
            and all(slot.shape == shape and slot.dtype == working for slot in slots)
            and all(each.flags.c_contiguous for each in (values, *slots))
        ):
            raise RefusedError("Some saved rows do not have the slots of their optimizer.")
