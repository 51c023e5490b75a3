"""`StoredRows`: the rows of a table in the store, which are read and written by id."""

from __future__ import annotations

import contextlib
import functools
import itertools
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from absl import logging

from psclient.checkpoints import storage
from psclient.checkpoints.bundle_writer import Holder
from psclient.checkpoints.tables import runs_of
from psclient.checkpoints.transfers import run_by_device
from psclient.cluster import row_files
from psclient.cluster.row_files import Span
from psclient.process_state import PROCESS
from psclient.serving.output_folder import OutputFolder
from psclient.serving.served_tables import ServedTables
from psclient.store import plan, specs
from psclient.store.row_edits import Census, Destination
from psclient.store.saves import SAVE_HAS_ENDED
from psclient.store.specs import Access, Kind
from psclient.variables.entries import in_ranges
from psclient.variables.registry import variable_registry
from psclient.variables.stored.stores import ClusterStores
from psclient.variables.stored.variable import StoredVariable

FILE_BYTES = 256 << 20
"""The rows that one file has at most."""

_LOADS_ON_A_PS = 2  # one decodes while the other waits for a store
_CHECKED_FIRST_BYTES = 16 << 20  # to read more than this twice would double the time of a load


class StoredRows:
    """The rows of one stored variable. Ids are a checked vector of int64."""

    def __init__(self, variable: StoredVariable) -> None:
        self.spec, self._variable, self._stores = variable.spec, variable, variable.stores
        self._holders = [Holder(self._stores, task) for task in self.spec.tasks]

    def get(self, ids: np.ndarray) -> np.ndarray:
        program = specs.encode([Access(Kind.LOOK_UP, self.spec)])
        rows = np.empty((len(ids), self.spec.width), specs.DTYPES[self.spec.dtype])
        for run in in_ranges(range(len(ids)), self.spec.row_bytes):
            at = slice(run.start, run.stop)
            rows[at] = self._stores.run(program, ids[at])[0]
        return rows

    def set(self, ids: np.ndarray, rows: np.ndarray) -> None:
        """Gives rows to ids, which are all different. In a full table, the oldest rows make way."""
        to = self._destination()
        if self.spec.is_dynamic:
            self._make_way(to, ids)
        for run in in_ranges(range(len(ids)), self.spec.row_bytes):
            to.put(self._ask, ids[run.start : run.stop], rows[run.start : run.stop])

    def remove(self, ids: np.ndarray) -> None:
        """Removes ids from a dynamic table."""
        for position, _, own in self._destination().shares(ids):
            for run in in_ranges(own, 16):
                self._variable.table.ask(position, "edit", np.stack([run, 0 * run], 1))

    def write(self, folder: OutputFolder) -> list[str]:
        """Has each ps write its rows, as of one moment, and returns the files."""
        storage.write(probe := f"{folder.scratch}/probe", b"probe")
        is_direct, to = self._can_see(probe), Destination(self.spec, save=uuid.uuid4().hex)
        frozen, files, jobs = ServedTables({"": self._variable}, {}), list[str](), []
        frozen.prepare()
        with contextlib.ExitStack() as stack:
            with PROCESS.at_rest():
                stack.enter_context(frozen.frozen(to.save))
            frozen.choose_rows({})
            for part in frozen.parts():
                runs = runs_of(range(part.count), -(-FILE_BYTES // self.spec.row_bytes))
                for run in runs if runs or files else [range(0)]:  # an empty table has a file too
                    files.append(f"{folder.scratch}/{len(files)}")
                    place = {"task": part.holder.task, "position": part.position}
                    what = {"rows": (run.start, run.stop), "address": storage.address_of(files[-1])}
                    jobs.append(self._job(part.holder, is_direct, "write", to, **place, **what))
            run_by_device(jobs)
        return files

    def load(self, spans: Sequence[Span], count: int, padding: Sequence[int]) -> None:
        """Has the ps tasks check the ids of some files, and then share the reading of the rows."""
        is_direct = self._can_see(spans[0].name) and self._can_see(spans[-1].name)
        readers, save = [*dict.fromkeys(self._holders)], uuid.uuid4().hex
        with ServedTables({}, {}).frozen(save, readers):  # a ps that loads late finds it ended
            to, found = self._destination()._replace(save=save), dict[Holder, Any]()

            def job(holder: Holder, kind: str, **options: Any) -> Any:
                return self._job(holder, is_direct, kind, to, padding=padding, **options)

            def count_ids(reader: Holder) -> None:
                found[reader] = iter(job(reader, "count", task=reader.task, spans=spans)[1]())

            run_by_device((each.device, functools.partial(count_ids, each)) for each in readers)
            censuses = [Census(*next(found[h]).view(np.int64).tolist()) for h in self._holders]
            self._check_room(censuses)
            to = to._replace(expected=[each.in_use + each.new for each in censuses])
            if count * self.spec.row_bytes <= _CHECKED_FIRST_BYTES:
                run_by_device(job(readers[0], "load", span=s, only_checks=True) for s in spans)
            has_repeats = any(each.repeats for each in censuses)  # the last must then win
            lanes = [*enumerate(readers[:1] if has_repeats else readers * _LOADS_ON_A_PS)]
            try:
                run_by_device(
                    (str(lane), job(reader, "load", span=span, has_repeats=has_repeats)[1])
                    for (lane, reader), span in zip(itertools.cycle(lanes), spans)
                )
            except ValueError as error:
                raise ValueError(f"{error} Some other rows have been loaded.") from None

    def _destination(self) -> Destination:
        slots: Any = variable_registry().entry_of(self._variable).slots
        copies = [each.parts[0].number for each in slots if each.parts[0].is_copy]
        return Destination(self.spec, copies)

    def _ask(self, task: int, name: str, *arrays: np.ndarray, **options: Any) -> list[np.ndarray]:
        return Holder(self._stores, task).ask(name, *arrays, **options)

    def _job(self, on: Holder, is_direct: bool, kind: str, to: Destination, **options: Any) -> Any:
        """Returns an errand for `run_by_device`. Unless it `is_direct`, this process runs it."""

        def run() -> Any:
            try:
                if not (is_direct and isinstance(self._stores, ClusterStores)):
                    return row_files.run_errand(self._ask, kind=kind, to=to, **options)
                links = self._stores.errand_on(on.task)
                return on.ask("errand", kind=kind, to=to, **links, **options)
            except tf.errors.InvalidArgumentError as error:
                raise (
                    error if SAVE_HAS_ENDED in error.message else ValueError(error.message)
                ) from None

        return on.device, run

    def _can_see(self, file: str) -> bool:
        try:
            for holder in dict.fromkeys(self._holders):
                holder.check_access(file)
        except OSError:
            logging.warning("A ps cannot see %s, so the rows will pass through the client.", file)
            return False
        return True

    def _rooms(self) -> list[int]:
        return [plan.room_for(self.spec.rows, buckets) for buckets in self.spec.sizes]

    def _check_room(self, censuses: Sequence[Census]) -> None:
        if self.spec.is_dynamic:
            wanted = [each.in_use + each.new for each in censuses]
            if sum(wanted) > self.spec.rows or any(map(int.__gt__, wanted, self._rooms())):
                new, in_use = (sum(c.new for c in censuses), sum(c.in_use for c in censuses))
                raise ValueError(
                    f"{self._variable.table.name} has no room for {new:,} more ids, since it has "
                    f"{in_use:,} and its capacity is {self.spec.rows:,}. Nothing was loaded."
                )

    def _make_way(self, to: Destination, ids: np.ndarray) -> None:
        """Evicts as many other rows as some ids need, or raises if there are not so many."""
        table, rooms, capacity = self._variable.table, self._rooms(), self.spec.rows
        shares = [ids[:0]] * len(rooms)
        for position, _, own in to.shares(ids):
            shares[position] = own
        given = np.array([*map(len, shares)])
        if len(ids) > capacity or (given > rooms).any():
            raise ValueError(
                f"{table.name} has no room for {len(ids):,} ids, since its capacity is "
                f"{capacity:,}. Nothing was set."
            )
        censuses = [to.census(self._ask, n, own.copy()) for n, own in enumerate(shares)]
        wanted = np.array([each.in_use + each.new for each in censuses])
        quotas = np.minimum(wanted, rooms)
        # Each part gives way in proportion to the other rows that it has.
        others, excess = (quotas - given).cumsum(), max(0, quotas.sum() - capacity)
        quotas -= np.diff(others * excess // max(1, others[-1]), prepend=0)
        for position in np.flatnonzero(quotas < wanted).tolist():
            table.ask(position, "make_way", shares[position], quota=int(quotas[position]))
