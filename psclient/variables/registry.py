"""The registry: the one record of which variables and tables live on which ps task."""

from __future__ import annotations

import contextlib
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
from psclient.store import plan
from psclient.store.plan import Load
from psclient.store.specs import DTYPES
from psclient.tfcompat.context import connected_spec
from psclient.tfcompat.keras.state import (
    change_dtype,
    declared_form,
    pending_keras_variable,
    storage_of,
)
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
from psclient.variables.creation import (
    AUTO,
    NEEDS_STORE,
    NewVariable,
    choose_tasks,
    create_variable,
    unsplit,
)
from psclient.variables.entries import Entry, Part, TablePart, VariablePart
from psclient.variables.partitioned import PartitionedVariable
from psclient.variables.stored import creation
from psclient.variables.stored.dynamic import DynamicTable, table_of
from psclient.variables.stored.stores import LocalStore, Stores, cluster_stores
from psclient.variables.stored.variable import StoredPart, StoredVariable

_HUGE_BYTES = 1 << 30  # a ps may run out of memory before the model is complete


class VariableRegistry:
    """The entries and parts of this process's variables and tables.

    It learns of a variable when the strategy makes it, and forgets it when the program does.
    Status, checkpoints, recovery and the placing of parts all ask it. It takes no lock, because a
    finalizer may change it under any other, and each change is one operation on a dict.

    Attributes:
        on_creation: Called with the entry of each variable that the strategy has just made.
        creations: How many variables have been made in its scope or in a store.
        has_store: Whether the cluster's servers have the parameter store.
    """

    def __init__(self) -> None:
        self.on_creation: Callable[[Entry], object] | None = None
        self.has_store, self.creations = False, 0
        self._parts: dict[int, Part] = {}  # by the id of its owner, or by its own if it is stored
        self._entries: dict[int, Entry] = {}  # by the id of the unwrapped variable
        self._strategy: tf.distribute.Strategy | None = None
        self._addresses: Spec = {}  # of the servers that hold the parts
        self._capacity = PsCapacity(self._loads, None, partitioned=True)

    def attach(
        self,
        strategy: tf.distribute.Strategy,
        ps_memory: int | None = None,
        *,
        has_store: bool = False,
    ) -> None:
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
        self._strategy, self.has_store = strategy, has_store and strategy.num_replicas_in_sync == 1
        partitioned = partitioner_of(strategy) is not None
        self._capacity = PsCapacity(self._loads, ps_memory, partitioned=partitioned)
        self.note_addresses()
        intercept_creation(strategy, self._create)
        intercept_mutable_tables(strategy, _warn_if_in_client)

    def note_addresses(self) -> None:
        """Records that the parts are on the servers that TensorFlow is connected to now."""
        self._addresses = connected_spec()
        cluster_stores().move_to(self._addresses["ps"])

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

    def entries(self) -> list[Entry]:
        """Returns the entry of every variable that the registry knows."""
        return list(self._entries.copy().values())

    def dynamic_tables(self, strategy: Any = None) -> list[DynamicTable]:
        """Returns the dynamic tables on the ps tasks, or those of one strategy, oldest first."""
        tables = (table_of(p.owner) for p in self.parts_on() if strategy in (None, p.strategy))
        return [*dict.fromkeys(filter(None, tables))]

    def has_part(self, part: Part) -> bool:
        """Returns whether a stored part is on a server of this cluster, or in this process."""
        return id(part) in self._parts or part.task == CLIENT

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

    def create_for_keras(
        self, variable: Variable, value: Any, initialize: Callable[[Any], None]
    ) -> None:
        """Gives a new Keras 3 variable its inside, which is a stored one if it can be."""
        role, in_scope = creation.next_role(), tf.distribute.get_strategy() is self._strategy
        if role.dtype:
            change_dtype(variable, role.dtype)
        shape, dtype = declared_form(variable)
        if tf.is_symbolic_tensor(value) and (constant := tf.get_static_value(value)) is not None:
            value = constant
        stores = self._stores_for(role, in_scope)
        if not stores or dtype not in DTYPES or tf.is_symbolic_tensor(value):
            with unsplit() if in_scope else contextlib.nullcontext():
                return initialize(value)
        strategy = self._strategy if stores is cluster_stores() else None
        options = {"name": variable.name, "trainable": variable.trainable}
        options.update(initial_value=value, distribute_strategy=strategy)
        with tf.init_scope(), creation.making(None):
            new = NewVariable(
                options, value, tuple(value.shape if shape is None else shape), tf.as_dtype(dtype)
            )
            new.name = variable.path
            stored = creation.describe(stores, new, role, lambda: self._place(new, role, stores))
            parts = stored.new_parts()
            if strategy:
                self._capacity.check_room(
                    new.name, [(part.task.index, part.bytes) for part in parts]
                )
            creation.create(stored, parts, new)
            initialize(stored)
            entry = _remember(self._entries, stored, Entry(stored, parts))
            entry.name = variable.path
            for part in parts:
                _remember(self._parts, stored, part, id(part))
            self._note_creation(entry, value, role.owner)

    def _stores_for(self, role: creation.Role, in_scope: bool) -> Stores | None:
        """Returns where a new Keras 3 variable is stored, or `None` if it is an ordinary one."""
        if role.owner is not None:
            return role.owner.stores if isinstance(role.owner, StoredVariable) else None
        if role.table and in_scope and not self.has_store:
            raise ValueError(
                f"The DynamicEmbedding {role.table.name} cannot be made. {NEEDS_STORE}"
            )
        if in_scope and self.has_store:
            return cluster_stores()
        return PROCESS.part(LocalStore) if role.table else None

    def _place(self, new: NewVariable, role: creation.Role, stores: Stores) -> creation.Placement:
        loads = self._loads() if stores is cluster_stores() else [Load()]
        if role.table:
            return plan.plan_buckets(new.rows, loads)
        partitioner = (new.shape and partitioner_of(self._strategy)) or AUTO
        tasks, _ = choose_tasks(partitioner, lambda n: plan.in_turn(n, loads), self._capacity, new)
        return tasks, plan.part_rows(new.rows, len(tasks))

    def _create(self, make: VariableMaker, **options: Any) -> Variable:
        neighbour = options.get("colocate_with")
        variable = create_variable(make, self._capacity, options)
        entry = self.entry_of(variable)
        if pending := pending_keras_variable(options.get("initial_value")):
            entry.name = pending.path
        if entry.bytes >= _HUGE_BYTES:
            self._capacity.warn_if_uneven()
        self._note_creation(entry, options.get("initial_value"), neighbour)
        return variable

    def _note_creation(self, entry: Entry, initial_value: Any, neighbour: Variable) -> None:
        self.creations += 1
        pending = pending_keras_variable(initial_value)
        # A user's own initializer may lead back to the variable, which would never be freed.
        if pending and type(pending.initializer).__module__.startswith("keras."):
            entry.initializer = pending.initializer
        if (
            isinstance(neighbour, tf.Variable | PartitionedVariable)
            and neighbour.shape == entry.shape
        ):
            self.entry_of(neighbour).slots.add(entry)
        if notify := self.on_creation:
            notify(entry)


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


def _remember(
    records: dict[int, Any], thing: Trackable, record: Any, key: int | None = None
) -> Any:
    """Keeps `record` under `key` or the id of `thing` for as long as that lives, and returns it."""
    key = key or id(thing)
    weakref.finalize(thing, records.pop, key, None).atexit = False
    return records.setdefault(key, record)


def variable_registry() -> VariableRegistry:
    """Returns the process's registry. Its variables outlive a client, as its connection does."""
    return PROCESS.part(VariableRegistry)


class EntryPart(NamedTuple):
    """One part of a variable, with the entry of that whole variable."""

    entry: Entry
    part: VariablePart

    @property
    def is_stored(self) -> bool:
        return isinstance(self.part, StoredPart)

    @property
    def parts(self) -> list[VariablePart]:
        """All that its handle stands for. The parts of a stored variable have one between them."""
        return self.entry.parts if self.is_stored else [self.part]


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
    uses = [use for index, use in captured_parts(concrete).items() if index in written]
    parts: set[Part] = {part for use in uses for part in use.parts}
    return parts if written else None
