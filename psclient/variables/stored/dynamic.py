"""`DynamicTable`, and the three variables as which Keras sees one.

- `rows` has the embeddings, and is what an optimizer trains. Its slots are like it.
- `entries` has the id and the mark of each row, as `store/specs.py` describes them.
- `state` has the counters, in its first row.

A step uses `rows` by id. Reading or assigning a whole variable is left to `WholeView`. A checkpoint
holds the rows in use, one part after another, and `served_table.py` says what a SavedModel holds.
"""

from __future__ import annotations

import collections
import functools
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from psclient.store import plan, specs
from psclient.store.specs import Access, Kind, VariableSpec
from psclient.store.store import command
from psclient.store.table import Admission, Counts
from psclient.tfcompat import resourceless
from psclient.variables.stored.served_table import ServedTable
from psclient.variables.stored.stores import Stores
from psclient.variables.stored.variable import StoredPart, StoredVariable
from psclient.variables.stored.whole_view import WholeView

ROWS, ENTRIES, STATE, SLOT = "rows", "entries", "state", "slot"
WRITING_ORDER = ENTRIES, STATE, ROWS, SLOT
"""The order in which a table is given back its values, since its entries make its rows."""
STATE_WIDTH = 4
"""The columns of `state` are an unused one, the step, the admissions and the evictions."""


class DynamicTable:
    """A table with a row for each id that training has met lately.

    The gradient of `rows` is a `tf.IndexedSlices` whose indices are ids. An update looks them up
    again, so it never writes to a row that has passed to another id.

    Args:
        samples: `specs.SAMPLE_ROWS` rows from the initializer.

    Attributes:
        stores: Where it lives. This and `spec` are set when `rows` is made.
        variables: Its variables and slots, for as long as the program keeps each.
    """

    stores: Stores
    spec: VariableSpec

    def __init__(self, name: str, admission: Admission, samples: np.ndarray) -> None:
        self.name, self.admission, self.samples = name, admission, samples
        self.variables: weakref.WeakValueDictionary[int, DynamicVariable]
        self.variables = weakref.WeakValueDictionary()
        self.whole_view = WholeView(weakref.proxy(self))
        self._step_graph: weakref.ref[tf.Graph] | None = None  # in which a step has been begun
        # Whether the gradient has been taken, since the last update, of a lookup that admits ids,
        # and of one that does not; and whether the second has ever been so.
        self._has_trained = self._lacks_rows = self._has_lacked_rows = False
        self._warned = False

    @property
    def capacity(self) -> int:
        return self.spec.rows

    @functools.cached_property
    def served(self) -> ServedTable:
        """Its form in a SavedModel."""
        return ServedTable(*(weakref.proxy(*self.of_role(role)) for role in (ROWS, ENTRIES)))

    def of_role(self, role: str) -> list[DynamicVariable]:
        return [each for each in self.variables.values() if each.role == role]

    def look_up(self, ids: tf.Tensor, *, training: bool) -> tf.Tensor:
        """Returns a row for each of a vector of int64 ids. Only `training` changes the table."""
        (rows,), (entries,) = self.of_role(ROWS), self.of_role(ENTRIES)
        resourceless.note_use(entries)  # so that an export keeps it
        if resourceless.is_exporting():
            return self.served.look_up(ids)
        flags = training and specs.ADMITS | specs.BEGINS_STEP * self._begins_a_step()
        table = weakref.proxy(self)

        def by_id(dy: Any, ids: tf.Tensor) -> tf.IndexedSlices:
            table._step_graph = None
            table._has_trained |= training
            table._lacks_rows |= not training
            return tf.IndexedSlices(tf.convert_to_tensor(dy), ids)

        result = tf.TensorSpec([ids.shape[0], self.spec.width], rows.dtype)
        return rows._access(Kind.LOOK_UP, [ids], result, by_id, int(flags))

    def flags_of_update(self) -> int:
        """Returns the flags of the next update, which admits its ids if no lookup has done so."""
        self._has_lacked_rows |= self._lacks_rows
        admits = self._lacks_rows or (self._has_lacked_rows and not self._has_trained)
        flags = admits * (specs.ADMITS | specs.BEGINS_STEP * (not self._has_trained))
        self._has_trained = self._lacks_rows = False
        return flags

    def counts_by_part(self) -> list[Counts]:
        """Returns each part's counts, once `trim` has been done."""
        return counts_by_part([self])[0]

    def trim(self, held: int) -> bool:
        """Removes the oldest rows if its parts hold more than its capacity. Returns if they did.

        A part learns of the others through the steps, so the last step may have left it too many.
        """
        # One lookup learns the quotas, and the next applies them.
        for flags in (0, specs.ADMITS) if held > self.capacity else ():
            program = specs.encode([Access(Kind.LOOK_UP, self.spec, flags)])
            self.stores.run(program, np.zeros(0, np.int64))
        return held > self.capacity

    def counts(self) -> Counts:
        return total_of(self.counts_by_part())

    def warn_if_too_small(self, counts: Counts) -> None:
        """Warns, once, if the table has stayed full for long enough to replace half of its rows."""
        if counts.evictions >= self.capacity / 2 and not self._warned:
            self._warned = True
            warnings.warn(
                f"{self.name} is full, and evicts rows about as fast as it admits them: "
                f"{counts.evictions:,} so far, with a capacity of {self.capacity:,}. An id that "
                "returns has lost what it learned. Raise capacity, or raise admit_after.",
                stacklevel=3,
            )

    def state(self) -> np.ndarray:
        """Returns the counters, as one row."""
        return np.array([[0, *self.counts()[3:]]], np.int64)

    def set_state(self, state: np.ndarray) -> None:
        """Sets the counters from rows, each of which may be those of one part."""
        step, totals = int(state[:, 1].max()), state[:, 2:].sum(0)
        for position in range(len(self.spec.tasks)):
            self.ask(position, "set_counters", counters=[step, *(totals * (not position)).tolist()])

    def clear(self) -> None:
        """Removes every id."""
        self.whole_view.forget()
        for position in range(len(self.spec.tasks)):
            self.ask(position, "clear")

    def ask(self, position: int, name: str, /, *arrays: Any, of: Any = None, **options: Any) -> Any:
        """Runs a command for one part of `rows`, or of the variable `of`."""
        text = command(name, number=(self if of is None else of).spec.number + position, **options)
        return self.stores.ask(self.spec.tasks[position], text, *arrays)

    def positions_of(self, ids: np.ndarray) -> np.ndarray:
        """Returns the position of the part that each id belongs in."""
        return plan.parts_of_ids(ids, self.spec.sizes)

    def _begins_a_step(self) -> bool:
        """Returns whether this lookup is the first of a step, which may use several features.

        A step ends when its gradient is taken, or with its graph. With neither, it is one lookup.
        """
        graph = tf.compat.v1.get_default_graph()
        begun = self._step_graph is not None and self._step_graph() is graph
        lasts = not tf.executing_eagerly() or resourceless.has_tape()
        self._step_graph = weakref.ref(graph) if lasts else None
        return not (begun and lasts)


class DynamicVariable(StoredVariable):
    """One of the variables of a dynamic table, or a slot. `role` says which."""

    def __init__(
        self,
        table: DynamicTable,
        role: str,
        spec: VariableSpec,
        options: Mapping[str, Any],
        fill: Any,
    ) -> None:
        exported = {ENTRIES: (None,), STATE: (1, STATE_WIDTH)}.get(role, (None, *spec.shape[1:]))
        slot_of = table.spec if role == SLOT else None
        super().__init__(table.stores, spec, options, fill, slot_of, exported)
        # TensorFlow must not take the table for a part of the variable.
        self.__dict__.update(table=table, role=role)
        table.variables[id(self)] = self

    def new_parts(self) -> list[StoredPart]:
        """Returns its parts, with the rows that they have when full."""
        counts = plan.part_rows(self.table.capacity, len(self.spec.tasks))
        kind = {ENTRIES: _EntriesPart, STATE: _StatePart}.get(self.role, DynamicPart)
        return [kind(self, position, rows) for position, rows in enumerate(counts)]

    def exported_resources(self) -> list[Any]:
        return [self.table.served] if self.role == ENTRIES and self.table.of_role(ROWS) else []

    def slices(self) -> dict[str, StoredPart]:
        return {}

    def read_whole(self) -> tf.Tensor:
        read = functools.partial(_weakly(self.table.whole_view.read), weakref.proxy(self))
        result = tf.TensorSpec(self.shape, self.dtype)
        return resourceless.python_op(
            read, self._with_rows(), [], result, writes=False, gradient=lambda dy: dy
        )

    def read_rows(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.gather(self.read_whole(), ids)

    def write_whole(self, value: tf.Tensor, *, add: bool) -> Any:
        write = functools.partial(_weakly(self.table.whole_view.write), weakref.proxy(self))
        value = self.read_whole() + value if add else value
        return resourceless.python_op(write, self._with_rows(), [value], writes=True)

    def write_rows(self, ids: tf.Tensor, values: tf.Tensor, *, add: bool) -> Any:
        raise ValueError(
            f"The indices of a gradient of {self.table.name} are ids, and not rows. Pass it to a "
            "Keras optimizer."
        )

    def write_changes(self, old: tf.Tensor, new: tf.Tensor) -> Any:
        return self.write_whole(new, add=False)

    def _with_rows(self) -> list[DynamicVariable]:
        """Returns itself and `rows`, through which its ops are ordered with the table's others."""
        return [self, *(rows for rows in self.table.of_role(ROWS) if rows is not self)]


class DynamicPart(StoredPart):
    """The rows in use of one part of a dynamic table, or of one of its slots."""

    def __init__(self, variable: DynamicVariable, position: int, rows: int) -> None:
        super().__init__(variable, position, rows)
        table, self._position = variable.table, position
        self._creation["rows"] = plan.room_for(table.capacity, table.spec.sizes[position])
        self._samples = [table.samples] * (variable.role == ROWS)
        if variable.role == ROWS:
            self._creation["admission"] = table.admission
        elif variable.role != SLOT:
            self.number = table.spec.number + position

    def create(self) -> None:
        self._stores.prepare([self._index])
        self.ask("create", self._fill, *self._samples, **self._creation)

    def counts(self) -> Counts:
        return _ask_for_counts(self._stores, self._index, [self.number])[self.number]

    def bytes_now(self) -> int:
        return self.counts().in_use * self.bytes // max(1, self.shape[0])

    def is_fresh(self) -> bool:
        """Returns whether it is a slot that is as it starts, in every row."""
        return "beside" in self._creation and bool(self.ask("is_fresh")[0][0])

    def read(self) -> tf.Tensor:
        return self._get("get", [], [None, *self.shape[1:]], self.bytes)


class _EntriesPart(DynamicPart):
    """The entries of a part. To write them makes each of their rows as it starts."""

    def create(self) -> None:
        """Does nothing, since the part of `rows` has them."""

    def _get(self, name: str, *args: Any, **options: Any) -> tf.Tensor:
        return super()._get("entries", *args, **options)

    def write(self, value: tf.Tensor) -> None:
        self.ask("clear")
        self._put("edit", [value])


class _StatePart(_EntriesPart):
    """The counters of a part."""

    def __init__(self, variable: DynamicVariable, position: int, rows: int) -> None:
        super().__init__(variable, position, 1)

    def bytes_now(self) -> int:
        return self.bytes

    def read(self) -> tf.Tensor:
        return tf.constant([[0, *self.counts()[3:]]], tf.int64)

    def write(self, value: tf.Tensor) -> None:
        self.ask("set_counters", counters=value.numpy()[0, 1:].tolist())


def counts_by_part(tables: Sequence[DynamicTable]) -> list[list[Counts]]:
    """Returns the counts of each part of each table, once that is trimmed. It asks each ps once."""

    def ask() -> list[list[Counts]]:
        wanted, found = collections.defaultdict(list), {}
        for table in tables:
            for number, task in enumerate(table.spec.tasks, table.spec.number):
                wanted[table.stores, task].append(number)
        for place, numbers in wanted.items():
            found.update(_ask_for_counts(*place, numbers))
        return [[found[t.spec.number + n] for n in range(len(t.spec.tasks))] for t in tables]

    counts = ask()
    trimmed = [t.trim(total_of(parts).held) for t, parts in zip(tables, counts, strict=True)]
    return ask() if any(trimmed) else counts


def total_of(parts: Sequence[Counts]) -> Counts:
    """Returns the counts of a table, from those of its parts."""
    return Counts(*np.sum(parts, 0).tolist())._replace(step=max(each.step for each in parts))


def _ask_for_counts(stores: Stores, task: int, numbers: list[int]) -> dict[int, Counts]:
    replies = stores.ask(task, command("counts", numbers=numbers))
    return {n: Counts(*r.view(np.int64).tolist()) for n, r in zip(numbers, replies, strict=True)}


def state_shape(capacity: int) -> tuple[int, int]:
    """Returns the shape of `state`. Keras's files have it, so it must stay as it is."""
    return min(max(capacity // 1024, 1), 64), STATE_WIDTH


def table_of(variable: Any) -> DynamicTable | None:
    """Returns the dynamic table that a TensorFlow variable belongs to, or is a slot of."""
    return variable.table if isinstance(variable, DynamicVariable) else None


def _weakly(method: Any) -> Any:
    """Returns a method that does not keep its object alive. A handle keeps the ops that use it."""
    held: Any = weakref.WeakMethod(method)
    return lambda *arguments: held()(*arguments)
