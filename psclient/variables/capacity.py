"""Refusing a variable that would overflow a ps task, and warning when one task holds too much."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Callable, Sequence

from psclient.store.plan import Load, crowded_task

_LARGE_MODEL_BYTES = 100 << 20


class PsCapacity:
    """The room on the ps tasks of one client.

    Args:
        loads: Returns what each ps task holds now.
        memory: The bytes that each ps task has declared, or `None` if that is not known.
        partitioned: Whether the client has a partitioner.
    """

    def __init__(
        self, loads: Callable[[], list[Load]], memory: int | None, *, partitioned: bool
    ) -> None:
        self.loads = loads
        self._memory = memory
        self._may_warn = not partitioned

    def check_room(self, name: str, parts: Sequence[tuple[int, int]]) -> None:
        """Raises `ValueError` unless there is room for `parts`, each a ps's index and a size."""
        if self._memory is None or max(self._bytes_with(parts)) <= self._memory:
            return
        gc.collect()  # a model that the program has dropped may be waiting for this
        needed = self._bytes_with(parts)
        if (most := max(needed)) <= self._memory:
            return
        advice = "start more of them"
        if sum(needed) <= self._memory * len(needed):
            advice = 'spread the variables evenly with variable_partitioner="auto"'
        raise ValueError(
            f"The variable {name!r} of {describe_bytes(sum(size for _, size in parts))} does not "
            f"fit. With it, ps {needed.index(most)} would hold {describe_bytes(most)}, and its "
            f"memory is {describe_bytes(self._memory)}. The variables and optimizer slots so far "
            f"need {describe_bytes(sum(needed))}, and the ps tasks have "
            f"{describe_bytes(self._memory * len(needed))} in all. Give the ps tasks more memory, "
            f"or {advice}."
        )

    def warn_if_uneven(self) -> None:
        """Warns, once, if there is no partitioner and one ps holds most of a large model."""
        if not self._may_warn:
            return
        loads = self.loads()
        total, task = sum(load.bytes for load in loads), crowded_task(loads)
        if total >= _LARGE_MODEL_BYTES and task is not None:
            self._may_warn = False
            warnings.warn(
                f"ps {task} holds {describe_bytes(loads[task].bytes)} of the "
                f"{describe_bytes(total)} of variables on {len(loads)} ps tasks. Pass "
                'variable_partitioner="auto" to the client to spread large variables evenly.',
                stacklevel=2,
            )

    def _bytes_with(self, parts: Sequence[tuple[int, int]]) -> list[int]:
        held = [load.bytes for load in self.loads()]
        for task, size in parts:
            held[task] += size
        return held


def describe_bytes(size: int) -> str:
    """Returns a size in MiB, the unit of a task's memory, or in bytes if it is small."""
    return f"{size / (1 << 20):,.1f} MiB" if size >= 1 << 20 else f"{size:,} bytes"
