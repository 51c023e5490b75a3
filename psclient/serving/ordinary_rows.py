"""`OrdinaryRows`: the rows of an `Embedding` that is in no store, as with no cluster."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from psclient.checkpoints import storage
from psclient.checkpoints.tables import runs_of
from psclient.cluster import row_files
from psclient.cluster.row_files import Span
from psclient.process_state import PROCESS
from psclient.serving.output_folder import OutputFolder
from psclient.store.pieces import as_numbers
from psclient.store.specs import VariableSpec
from psclient.tfcompat.heap import instances_of
from psclient.tfcompat.keras.state import first_slot_value, slots_of, starts_as_copy
from psclient.variables.entries import in_ranges
from psclient.variables.registry import variable_registry


class OrdinaryRows:
    """The rows of one ordinary variable of Keras 3. It has the methods of `StoredRows`."""

    def __init__(self, variable: keras.Variable) -> None:
        self._variable, shape = variable, tuple(variable.shape)
        (self._part,) = variable_registry().entry_of(variable).parts
        self.spec = VariableSpec(0, variable.path, shape, self._part.dtype.name, [0], shape[:1])

    def get(self, ids: np.ndarray) -> np.ndarray:
        runs = in_ranges(ids, self.spec.row_bytes) or [ids]
        return np.concatenate([self._part.read_at(run).numpy() for run in runs])

    def set(self, ids: np.ndarray, rows: np.ndarray) -> None:
        slots = self._slots()
        for run in in_ranges(range(len(ids)), self.spec.row_bytes):
            self._put(ids[run.start : run.stop], rows[run.start : run.stop], slots)

    def write(self, folder: OutputFolder) -> list[str]:
        """Writes one file. Nothing keeps the old rows, so training waits."""
        step = -(-row_files.GROUP_BYTES // self.spec.row_bytes)
        runs = map(as_numbers, runs_of(range(self.spec.rows), step))
        with PROCESS.at_rest():
            address = storage.address_of(file := f"{folder.scratch}/0")
            row_files.write_file(address, self.spec, ([ids, self.get(ids)] for ids in runs))
        return [file]

    def load(self, spans: Sequence[Span], count: int, padding: Sequence[int]) -> None:
        def runs() -> Iterator[Any]:
            return (run for span in spans for run in row_files.read_rows(span, self.spec, padding))

        collections.deque(runs(), 0)  # which checks them all
        slots = self._slots()
        for ids, rows in runs():
            self._put(ids[own := row_files.last_of_each(ids)], rows[own], slots)

    def _put(self, ids: np.ndarray, rows: np.ndarray, slots: Sequence[tuple[Any, Any]]) -> None:
        self._part.write_at(ids, tf.constant(rows))
        for part, fresh in slots:
            part.write_at(ids, tf.constant(rows if fresh is None else fresh, part.dtype))

    def _slots(self) -> list[tuple[Any, Any]]:
        """Returns the part of each slot, with what it starts as, or `None` if that is the row.

        Nothing leads from a variable to its optimizer, so this searches the heap.
        """
        found = []
        for optimizer in instances_of(keras.Optimizer):
            for owner, kind, slot in slots_of(optimizer) if vars(optimizer).get("built") else ():
                if owner is self._variable and slot.shape[:1] == (self.spec.rows,):
                    (part,) = variable_registry().entry_of(slot).parts
                    is_copy = starts_as_copy(optimizer, kind)
                    found.append((part, None if is_copy else first_slot_value(optimizer, kind)))
        return found
