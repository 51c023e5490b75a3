"""Which variables are on which ps. They are counted as they are made, since a search is slow."""

from __future__ import annotations

import weakref
from typing import Any

import tensorflow as tf

from psclient.clusters.spec import Task
from psclient.rpc import tensors
from psclient.tfcompat.variables import parts_of, resource_holders, unwrap_variable


class VariableRegistry:
    """Forgets a variable when the program does."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Task, int]] = {}  # by the id of a variable

    def add(self, variable: Any) -> None:
        for part in parts_of(variable) or [variable]:
            stored = unwrap_variable(part)
            size = (stored.shape.num_elements() or 0) * stored.dtype.size
            self._entries[id(stored)] = tensors.task_of(stored.device), size
            weakref.finalize(stored, self._entries.pop, id(stored), None).atexit = False

    def add_existing(self, strategy: tf.distribute.Strategy) -> None:
        for holder, _ in resource_holders(strategy):
            if isinstance(holder, tf.Variable):
                self.add(holder)

    def sizes_on(self, task: Task) -> list[int]:
        return [size for home, size in self._entries.copy().values() if home == task]
