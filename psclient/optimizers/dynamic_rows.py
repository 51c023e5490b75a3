"""The update of a dynamic table, whose gradient is by id. Each part updates under its own lock."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from psclient.kinds import Optimizer, Variable
from psclient.optimizers.row_rules import ROW_RULES
from psclient.optimizers.used_rows import SummedGradients
from psclient.tfcompat.tracing.graphs import one_task_function
from psclient.tfcompat.variables import parts_of
from psclient.variables.dynamic import layout, part_ops
from psclient.variables.dynamic.part_ops import HANDLE, HANDLES, IDS
from psclient.variables.dynamic.table import DynamicTable, split_by_part

_functions: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def check_optimizer(optimizer: keras.Optimizer, table: DynamicTable, is_ordinary: bool) -> None:
    """Raises unless an optimizer can update only the rows that a batch used."""
    problem = None
    if type(optimizer).update_step not in ROW_RULES or not is_ordinary:
        problem = type(optimizer).__name__
    elif optimizer.use_ema or optimizer.gradient_accumulation_steps:
        problem = "An optimizer with use_ema or gradient_accumulation_steps"
    if problem:
        raise ValueError(
            f"{problem} cannot train the DynamicEmbedding {table.name}. Use SGD, Adagrad, Adam, "
            "AdamW or Ftrl for it. With keras.optimizers.MultiOptimizer, the other layers can have "
            "another optimizer."
        )


def update_table(
    optimizer: Optimizer,
    table: DynamicTable,
    slots: Mapping[str, Variable],
    gradient: Any,
    rate: tf.Tensor,
    decays: bool,
) -> None:
    """Applies a gradient to the rows of its ids. An id that has no row by now is passed over."""
    if not isinstance(gradient, tf.IndexedSlices) or gradient.dense_shape is not None:
        raise ValueError(
            f"The gradient of the DynamicEmbedding {table.name} must come from its lookups alone, "
            "and stay a tf.IndexedSlices. To penalise the rows in use, give the layer an "
            "activity_regularizer."
        )
    parts, key = table.parts, (table.rows.dtype, tuple(slots), decays)
    traced = _functions.setdefault(optimizer, {})
    if key not in traced:
        traced[key] = _trace(optimizer, *key)
    rates = [rate, ROW_RULES[type(optimizer).update_step].rate(optimizer, rate)]
    values = tf.cast(gradient.values, table.rows.dtype)
    shares = split_by_part(len(parts), gradient.indices, values)
    for number, (part, share) in enumerate(zip(parts, shares, strict=True)):
        summed = SummedGradients.of(*share)
        if type(optimizer).update_step is keras.optimizers.SGD.update_step:  # it needs no squares
            summed = summed.without_squares()
        variables = [part.rows, *((parts_of(slot) or [slot])[number] for slot in slots.values())]
        with tf.device(part.device):
            traced[key]([each.handle for each in variables], part.handles, summed, rates)


def _trace(optimizer: Optimizer, dtype: tf.DType, kinds: Sequence[str], decays: bool) -> Any:
    """Returns the function that updates one part. All the optimizer's tables share it."""
    weak = weakref.proxy(optimizer)  # the function must not keep it alive
    rule = ROW_RULES[type(optimizer).update_step]

    def function(
        handles: list[tf.Tensor], part: part_ops.Handles, summed: SummedGradients, rates: list[Any]
    ) -> None:
        with part_ops.locked(part):
            places, marks = part_ops.find(part, summed.ids)
            rows = _RowsOfIds(
                weak, dict(zip([None, *kinds], handles, strict=True)), summed, places, marks
            )
            if decays:
                rows.add(None, -rates[0] * weak.weight_decay * rows.read(None))
            rule.apply(weak, rows, rates[1])
            rows.write_back(part)

    matrix, scalar = tf.TensorSpec([None, None], dtype), tf.TensorSpec([], dtype)
    summed = SummedGradients(IDS, matrix, tf.TensorSpec([None, 1], tf.int32), matrix)
    return one_task_function(function, [HANDLE] * (1 + len(kinds)), HANDLES, summed, [scalar] * 2)


@dataclass(eq=False)
class _RowsOfIds:
    """The `Rows` of some ids in one part. It reads each variable once, and writes it at the end."""

    optimizer: Optimizer
    handles: Mapping[str | None, tf.Tensor]
    summed: SummedGradients
    places: tf.Tensor
    marks: tf.Tensor

    def __post_init__(self) -> None:
        self._values: dict[str | None, tf.Tensor] = {}
        self.sums = self.summed.sums
        self.dtype = self.sums.dtype

    @functools.cached_property
    def squares(self) -> tf.Tensor:
        return self.summed.all_squares()

    def read(self, state: str | None) -> tf.Tensor:
        if state not in self._values:
            rows = part_ops.gather(self.handles[state], self.places, self.dtype)
            if state:  # a fresh row still has the state of the id that owned it before
                start = self.optimizer.initial_accumulator_value if state == "_accumulators" else 0
                is_fresh = tf.expand_dims(layout.has(self.marks, layout.FRESH), 1)
                rows = tf.where(is_fresh, tf.constant(start, self.dtype), rows)
            self._values[state] = rows
        return self._values[state]

    def add(self, state: str | None, change: tf.Tensor) -> None:
        self._values[state] = self.read(state) + change

    def overwrite(self, state: str | None, value: tf.Tensor) -> None:
        self._values[state] = value

    def write_back(self, part: part_ops.Handles) -> None:
        """Stores the rows of the ids that are admitted, which are then no longer fresh."""
        kept = tf.reshape(tf.where(layout.has(self.marks, layout.ADMITTED)), [-1])
        places = tf.gather(self.places, kept)
        for state, rows in self._values.items():
            part_ops.scatter(self.handles[state], places, tf.gather(rows, kept))
        fresh = tf.reshape(tf.where(layout.has(self.marks, layout.FRESH)), [-1])
        entries = self.places, self.summed.ids, self.marks - layout.FRESH
        part_ops.write_entries(part, *(tf.gather(each, fresh) for each in entries))
