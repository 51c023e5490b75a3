"""The registry: the one record of which variables and tables live on which ps task."""

from __future__ import annotations

import traceback
import warnings
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import tensorflow as tf

from psclient.cluster.spec import Spec, Task
from psclient.kinds import ConcreteFunction, Trackable, Variable
from psclient.process_state import PROCESS
from psclient.rpc.tensors import CLIENT
from psclient.tfcompat.context import connected_spec
from psclient.tfcompat.keras.state import pending_keras_variable, storage_of
from psclient.tfcompat.partitioning import (
    VariableMaker,
    intercept_creation,
    intercept_mutable_tables,
    partitioner_of,
)
from psclient.tfcompat.tracing.functions import written_inputs
from psclient.tfcompat.variables import (
    find_handle_owners,
    handle_of,
    is_plain_variable,
    parts_of,
    unwrap_variable,
)
from psclient.variables.capacity import PsCapacity
from psclient.variables.creation import create_variable
from psclient.variables.entries import Entry, Part, TablePart, VariablePart
from psclient.variables.partitioned import PartitionedVariable
from psclient.variables.placement import Load

_HUGE_BYTES = 1 << 30  # a ps may run out of memory before the model is complete


class VariableRegistry:
    """The entries and parts of this process's variables and tables.

    It learns of a variable when the strategy makes it, and forgets it when the program does.
    Status, checkpoints, recovery and the optimizer updates all ask it. It takes no lock, because a
    finalizer may change it under any other, and each change is one operation on a dict.

    Attributes:
        on_creation: Called with the entry of each variable that the strategy has just made.
        tables: Each `DynamicTable`, by the id of each of its variables.
    """

    def __init__(self) -> None:
        self.on_creation: Callable[[Entry], object] | None = None
        self.tables: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._parts: dict[int, Part] = {}  # by the id of the part's owner
        self._entries: dict[int, Entry] = {}  # by the id of the unwrapped variable
        self._strategy: tf.distribute.Strategy | None = None
        self._addresses: Spec = {}  # of the servers that hold the parts
        self._capacity = PsCapacity(self._loads, None, partitioned=True)

    def attach(self, strategy: tf.distribute.Strategy, ps_memory: int | None = None) -> None:
        """Records each variable that `strategy` makes from now on.

        What earlier clients made is forgotten, unless it is on a server of this cluster.
        A variable is refused if it would take a ps task past `ps_memory` bytes.
        """
        before, now = self._addresses, connected_spec()
        same_connection = before.get(CLIENT.job) == now[CLIENT.job]
        kept = {Task("ps", i) for i, at in now["ps"].items() if before.get("ps", {}).get(i) == at}
        for key, part in self._parts.copy().items():
            if not same_connection or part.task not in kept:
                self._parts.pop(key, None)
        self._strategy = strategy
        partitioned = partitioner_of(strategy) is not None
        self._capacity = PsCapacity(self._loads, ps_memory, partitioned=partitioned)
        self.note_addresses()
        intercept_creation(strategy, self._create)
        intercept_mutable_tables(strategy, _warn_if_in_client)

    def note_addresses(self) -> None:
        """Records that the parts are on the servers that TensorFlow is connected to now."""
        self._addresses = connected_spec()

    def discover(self) -> None:
        """Adds the tables and variables that the strategy did not make. It searches the heap."""
        for owner in find_handle_owners(self._strategy):
            self.part_of(owner)

    def entry_of(self, variable: Variable) -> Entry:
        """Returns the entry of a variable, whole or partitioned or Keras's, wherever it lives."""
        variable = unwrap_variable(storage_of(variable))
        if entry := self._entries.get(id(variable)):
            return entry
        parts = [self.part_of(unwrap_variable(part)) for part in parts_of(variable) or [variable]]
        return _remember(self._entries, variable, Entry(variable, parts))

    def entries_of(self, things: Iterable[Trackable]) -> list[Entry]:
        """Returns the entries of those of `things` that are plain variables."""
        return [self.entry_of(each) for each in things if is_plain_variable(storage_of(each))]

    def part_of(self, owner: Any) -> Any:
        """Returns the part of a table, or of a variable that is neither wrapped nor partitioned."""
        kind = VariablePart if isinstance(owner, tf.Variable) else TablePart
        return self._parts.get(id(owner)) or _remember(self._parts, owner, kind(owner))

    def add_slot(self, variable: Variable, slot: Variable) -> None:
        """Records `slot` as optimizer state for `variable`, if it has a value for each element."""
        if slot.shape == variable.shape:
            self.entry_of(variable).slots.add(self.entry_of(slot))

    def entries(self) -> list[Entry]:
        """Returns the entry of every variable that the registry knows."""
        return list(self._entries.copy().values())

    def parts_on(self, tasks: Collection[Task] | None = None) -> list[Part]:
        """Returns the parts on these tasks, or on any ps."""
        parts = self._parts.copy().values()
        return [p for p in parts if (p.task.job == "ps" if tasks is None else p.task in tasks)]

    def sizes_on(self, task: Task) -> list[int]:
        """Returns the bytes of each variable or part that today's strategy put on `task`."""
        return [part.bytes for part in self.parts_on([task]) if part.strategy is self._strategy]

    def warn_if_uneven(self) -> None:
        """Warns, once for each client, if one ps holds most of a large model that is not split."""
        self._capacity.warn_if_uneven()

    def _loads(self) -> list[Load]:
        sizes: dict[int, list[int]] = {index: [] for index in range(len(self._addresses["ps"]))}
        for part in self.parts_on():
            sizes.get(part.task.index, []).append(part.bytes)
        return [Load(sum(each), len(each)) for each in sizes.values()]

    def _create(self, make: VariableMaker, **options: Any) -> Variable:
        neighbour = options.get("colocate_with")
        variable = create_variable(make, self._capacity, options)
        entry = self.entry_of(variable)
        if pending := pending_keras_variable(options.get("initial_value")):
            entry.name = pending.path
            if isinstance(variable, PartitionedVariable):
                variable.table_name = entry.name
            # A user's own initializer may lead back to the variable, which would never be freed.
            if type(pending.initializer).__module__.startswith("keras."):
                entry.initializer = pending.initializer
        if entry.bytes >= _HUGE_BYTES:
            self._capacity.warn_if_uneven()
        if isinstance(neighbour, tf.Variable | PartitionedVariable):
            self.add_slot(neighbour, variable)
        if notify := self.on_creation:
            notify(entry)
        return variable


def _warn_if_in_client(table: Any) -> None:
    """Warns of a mutable hash table in the client, unless Keras made it to `adapt` a layer."""
    by_keras = any("layers/preprocessing" in frame.filename for frame in traceback.extract_stack())
    if TablePart(table).task == CLIENT and not by_keras:
        warnings.warn(
            f"A {type(table).__name__} that is made in strategy.scope() lives in the client, so "
            "every lookup goes there. For embeddings, use psclient.keras.DynamicEmbedding, which "
            'lives on the ps tasks. Otherwise make it within tf.device("/job:ps/task:0").',
            stacklevel=2,
        )


def _remember(records: dict[int, Any], thing: Trackable, record: Any) -> Any:
    """Keeps `record` under the id of `thing` for as long as that lives, and returns it."""
    weakref.finalize(thing, records.pop, id(thing), None).atexit = False
    return records.setdefault(id(thing), record)


def variable_registry() -> VariableRegistry:
    """Returns the process's registry. Its variables outlive a client, as its connection does."""
    return PROCESS.part(VariableRegistry)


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
