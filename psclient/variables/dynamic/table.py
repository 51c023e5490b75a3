"""`DynamicTable`, which sends each id to its part, and the record of all such tables."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from psclient.kinds import Variable
from psclient.tfcompat.tracing import gradients
from psclient.tfcompat.variables import parts_of, unwrap_variable
from psclient.variables.dynamic import admission, layout, part_ops, working
from psclient.variables.partitioned import PartitionedVariable
from psclient.variables.registry import variable_registry

_HERE = "CPU:0"  # it names no job, so it suits any process that loads an export


class Counts(NamedTuple):
    """How many rows of a table are in use, and how many it has admitted and evicted in all."""

    rows: int
    admissions: int
    evictions: int


class DynamicPart(NamedTuple):
    """One part of a `DynamicTable`: its piece of each variable, and its index."""

    rows: tf.Variable
    entries: tf.Variable
    state: tf.Variable
    index: working.Index
    device: str
    settings: part_ops.Settings

    @property
    def handles(self) -> part_ops.Handles:
        """Recovery replaces handles, so they must not be kept."""
        index = self.index
        others = (each.resource_handle for each in (index.table, index.notes, index.lock))
        return part_ops.Handles(self.entries.handle, self.state.handle, *others)

    def numbers(self, *, new_steps: int = 0) -> tf.Tensor:
        """Returns its settings as the functions of `part_ops` take them."""
        return tf.constant(self.settings._replace(new_steps=new_steps), tf.int64)


class DynamicTable:
    """A table with a row for each id that training has met lately. `layout` has its variables.

    The gradient of `rows` is a `tf.IndexedSlices` whose indices are ids, and not the places of
    rows. An update looks them up again, so it never writes to a row that has passed to another id.

    Args:
        variables: `rows`, `entries` and `state`, whole or partitioned.
        samples: `admission.SAMPLE_ROWS` rows from the initializer.

    Attributes:
        whole_index: That of the table as one part, which is how a SavedModel holds it.
    """

    def __init__(
        self,
        name: str,
        variables: Sequence[Variable],
        samples: np.ndarray,
        admit_after: int,
        expire_after: int | None,
    ) -> None:
        self.name = name
        self.rows, self.entries, self.state = variables
        self.capacity: int = self.rows.shape[0]
        self.expire_after = expire_after or layout.NEVER
        self._admit_after = admit_after
        self._devices = [part.device for part in parts_of(self.rows)] or [_HERE]
        self._indexes = [*map(working.Index, self._devices)]
        self.whole_index = self._indexes[0]
        if isinstance(self.rows, PartitionedVariable):
            self.rows.is_by_id = True
            self.whole_index = working.Index(_HERE)
        no_rows = np.zeros([0, 2], np.int64)
        self._spare_lists = [working.variable(device, no_rows) for device in self._devices]
        self._samples = [working.variable(device, samples.ravel()) for device in self._devices]
        self._count_part = part_ops.counts(self.expire_after)
        self._step_graph: weakref.ref[tf.Graph] | None = None  # in which a step has been begun
        self._warned = False
        for variable in variables:
            variable_registry().tables[id(unwrap_variable(variable))] = self

    @property
    def parts(self) -> list[DynamicPart]:
        """Its parts. While a SavedModel is traced there is one, which has no device."""
        pieces = [parts_of(each) or [each] for each in (self.rows, self.entries, self.state)]
        indexes, devices = self._indexes, self._devices
        if gradients.is_exporting():
            indexes, devices = [self.whole_index], [""]
        parts = []
        for number, (rows, *others) in enumerate(zip(*pieces, indexes, devices, strict=True)):
            settings = rows.shape[0], number, len(indexes), self._admit_after, self.expire_after
            parts.append(DynamicPart(rows, *others, part_ops.Settings(*settings)))  # type: ignore[call-arg]
        return parts

    def look_up(self, ids: tf.Tensor, *, training: bool) -> tf.Tensor:
        """Returns a row for each of a vector of int64 ids. Only `training` changes the table."""
        parts = self.parts
        new_steps = int(training and self._begins_a_step())
        for part in parts:
            gradients.note_use(*map(unwrap_variable, part[:3]))
        with gradients.hidden_from_tapes():
            distinct, places, sightings = tf.unique_with_counts(ids)
            columns = [distinct, tf.range(tf.size(distinct))]
            shares = split_by_part(len(parts), *columns, *[sightings] * (self._admit_after > 1))
            found = [
                self._look_up_in(part, share, training, new_steps)
                for part, share in zip(parts, shares, strict=True)
            ]
            rows = tf.dynamic_stitch([s[1] for s in shares], found) if parts[1:] else found[0]
            rows = tf.ensure_shape(tf.gather(rows, places), [ids.shape[0], self.rows.shape[1]])

        def by_id(gradient: tf.Tensor) -> tf.IndexedSlices:
            self._step_graph = None
            return tf.IndexedSlices(tf.convert_to_tensor(gradient), ids)

        gradients.record(rows, parts[0].rows.handle, by_id)
        return rows

    def counts(self) -> Counts:
        """Returns the table's counts. Each part scans its own entries."""
        found = []
        for part in self.parts:
            with tf.device(part.device):
                found.append(self._count_part(part.entries.handle, part.state.handle))
        return Counts(*np.sum(found, axis=0).tolist())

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

    def _look_up_in(
        self, part: DynamicPart, share: Sequence[tf.Tensor], training: bool, new_steps: int
    ) -> tf.Tensor:
        ids, _, *sightings = share
        with tf.device(part.device):
            arguments = part.rows.handle, ids, part.handles, part.numbers(new_steps=new_steps)
            if training:
                extras = sightings[0] if sightings else tf.constant(1), self._supplies(part)
                rows = admission.look_up_and_admit(self.rows.dtype)(*arguments, *extras)
            else:
                rows = part_ops.look_up(self.rows.dtype)(*arguments)
        # A tape outside the `tf.function` that is being traced takes its gradient from the graph.
        gradients.set_for_first_input(rows, lambda op, dy: _by_id(dy, op.inputs[1]))
        rows.set_shape([None, self.rows.shape[1]])
        return rows

    def _supplies(self, part: DynamicPart) -> admission.Supplies:
        size, number, count = part.settings[:3]
        share = f", of which this ps has {size:,}" if count > 1 else ""
        message = (
            f"One step has more different ids than {self.name} can hold. Its capacity is "
            f"{self.capacity:,}{share}. Raise capacity, or use smaller batches."
        )
        handles = (each[number].resource_handle for each in (self._spare_lists, self._samples))
        return admission.Supplies(*handles, tf.constant(message))  # type: ignore[call-arg]

    def _begins_a_step(self) -> bool:
        """Returns whether this lookup is the first of a step, which may use several features.

        A step ends when its gradient is taken, or with its graph. With neither, it is one lookup.
        """
        graph = tf.compat.v1.get_default_graph()
        begun = self._step_graph is not None and self._step_graph() is graph
        lasts = not tf.executing_eagerly() or gradients.has_tape()
        self._step_graph = weakref.ref(graph) if lasts else None
        return not (begun and lasts)


def split_by_part(count: int, ids: tf.Tensor, *others: tf.Tensor) -> list[tuple[tf.Tensor, ...]]:
    """Returns, for each of `count` parts, its `ids` and their rows of each of the `others`."""
    if count == 1:
        return [(ids, *others)]
    numbers = layout.part_numbers(ids, count)
    pieces = (tf.dynamic_partition(each, numbers, count) for each in (ids, *others))
    return list(zip(*pieces, strict=True))


def table_of(variable: Variable) -> DynamicTable | None:
    """Returns the dynamic table that a TensorFlow variable is one of the three variables of."""
    return variable_registry().tables.get(id(unwrap_variable(variable)))


def all_tables() -> list[DynamicTable]:
    """Returns every dynamic table that the program still has, the oldest first."""
    return list(dict.fromkeys(variable_registry().tables.copy().values()))


def _by_id(gradient: Any, ids: tf.Tensor) -> tf.IndexedSlices:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(gradient.values, tf.gather(ids, gradient.indices))
    return tf.IndexedSlices(gradient, ids)
