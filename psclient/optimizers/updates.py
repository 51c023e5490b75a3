"""Sends the gradients of stored variables to the store, which applies the optimizer's rule.

Any other variable gets Keras's own update. So does every variable of an optimizer that has no rule,
which reads and writes whole values.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from psclient.kinds import Optimizer, Variable
from psclient.optimizers.rules import Rule, rule_of
from psclient.store import specs
from psclient.store.specs import Access, Kind
from psclient.tfcompat.keras import optimizers as keras_optimizers
from psclient.tfcompat.keras.exporting import keep_composite_inputs
from psclient.tfcompat.keras.layers import variables_made_at_once
from psclient.tfcompat.keras.lookups import take_rows_of
from psclient.tfcompat.keras.state import intercept_variables, slots_of, starts_as_copy, storage_of
from psclient.tfcompat.resourceless import python_op
from psclient.tfcompat.tracing.graphs import enclosing_function
from psclient.variables.registry import variable_registry
from psclient.variables.stored.creation import Role, making
from psclient.variables.stored.dynamic import DynamicTable, table_of
from psclient.variables.stored.variable import StoredVariable, StoreOp

_lazy: list[bool] = []  # has the live client's `lazy_updates`
_steps: list[_TracedStep] = []


class _TracedStep(NamedTuple):
    """A step of a `Trainer` that is being traced. `in_step` describes it."""

    graph: tf.Graph
    turns: Iterator[int]
    batch_size: Any
    on_dense_update: Callable[[StoredVariable], object] | None


@functools.cache
def adapt_keras() -> None:
    """Has Keras make, look up, update and export stored variables, from now on in this process."""
    intercept_variables(variable_registry().create_for_keras)
    take_rows_of(StoredVariable)
    keep_composite_inputs()
    keras_optimizers.apply_within(_updating_in_the_store)
    keras_optimizers.make_slots_outside_traces()
    keras_optimizers.make_slots_within(_making_a_slot)
    keras_optimizers.check_only_given_rows()


@contextlib.contextmanager
def lazy_updates(lazy: bool) -> Iterator[None]:
    """Has the updates that are traced in the block leave the rows that have no gradient, or not."""
    _lazy.append(lazy)
    try:
        yield
    finally:
        _lazy.pop()


@contextlib.contextmanager
def in_step(
    batch_size: Any, on_dense_update: Callable[[StoredVariable], object] | None
) -> Iterator[None]:
    """Has the updates that are traced in the block tell the store what its rounds need to know.

    A `tf.function` within the step keeps its trace for other callers. So its updates cannot have
    this step's `batch_size`, and `on_dense_update` is not called with their variables.
    """
    _steps.append(_TracedStep(enclosing_function(), itertools.count(), batch_size, on_dense_update))
    try:
        yield
    finally:
        _steps.pop()


@contextlib.contextmanager
def _making_a_slot(optimizer: Optimizer, variable: Variable, kind: str | None) -> Iterator[None]:
    """Has the slot of a stored variable made beside it. That of a rule is at least float32."""
    if not isinstance(stored := storage_of(variable), StoredVariable):
        with making(Role(owner=stored)):
            yield
        return
    is_of_rule = rule_of(optimizer) and kind not in ("average", "gradient_accumulator")
    widens = is_of_rule and stored.spec.dtype in specs.FLOAT_TYPES
    dtype = specs.working_dtype(stored.spec.dtype) if widens else None
    is_copy = starts_as_copy(optimizer, kind or "")
    with making(Role(owner=stored, dtype=dtype, is_copy=is_copy)), variables_made_at_once():
        yield


def _updating_in_the_store(
    optimizer: Optimizer, variables: Sequence[Variable]
) -> contextlib.AbstractContextManager[Any]:
    stored = [each for each in map(storage_of, variables) if isinstance(each, StoredVariable)]
    rule = rule_of(optimizer) if stored else None
    slots = _slots_by_variable(optimizer, rule, stored) if rule else {}
    for variable in stored:
        if table := table_of(variable):
            _check_optimizer(optimizer, table, id(variable) in slots)
    if not rule or not slots:
        return contextlib.nullcontext()
    return keras_optimizers.taking_over(
        optimizer,
        lambda variable: id(storage_of(variable)) in slots,
        functools.partial(_clip, optimizer),
        functools.partial(_update, optimizer, rule, slots),
    )


def _slots_by_variable(
    optimizer: Optimizer, rule: Rule, variables: Sequence[StoredVariable]
) -> dict[int, list[StoredVariable]]:
    """Returns the rule's slots of each variable that the store can update, by the variable's id."""
    known = {(id(storage_of(of)), kind): storage_of(slot) for of, kind, slot in slots_of(optimizer)}
    found: dict[int, Any] = {}
    for variable in variables:
        slots = [known.get((id(variable), kind)) for kind in rule.slots]
        if variable.spec.dtype in specs.FLOAT_TYPES and all(
            getattr(slot, "slot_of", None) == variable.spec for slot in slots
        ):
            found[id(variable)] = slots
    return found


def _check_optimizer(optimizer: Optimizer, table: DynamicTable, has_rule: bool) -> None:
    """Raises unless an optimizer can update only the rows that a batch used."""
    problem = None if has_rule else type(optimizer).__name__
    if has_rule and (optimizer.use_ema or optimizer.gradient_accumulation_steps):
        problem = "An optimizer with use_ema or gradient_accumulation_steps"
    if problem:
        raise ValueError(
            f"{problem} cannot train the DynamicEmbedding {table.name}. Use one of "
            f"{specs.NAMES_WITH_RULES} for it. With keras.optimizers.MultiOptimizer, the other "
            "layers can have another optimizer."
        )


def _clip(optimizer: keras.Optimizer, clip: Callable[..., Any], gradients: list[Any]) -> list[Any]:
    """Clips gradients as Keras does, but keeps those of a table sparse."""
    if not (optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue):
        return clip(gradients)
    clipped = clip([g.values if isinstance(g, tf.IndexedSlices) else g for g in gradients])
    gradients = [
        tf.IndexedSlices(new, g.indices, g.dense_shape) if isinstance(g, tf.IndexedSlices) else new
        for g, new in zip(gradients, clipped, strict=True)
    ]
    return [*map(keras_optimizers.summed, gradients)] if optimizer.global_clipnorm else gradients


def _update(
    optimizer: Optimizer,
    rule: Rule,
    slots: dict[int, list[StoredVariable]],
    gradients: Sequence[Any],
    variables: Sequence[Variable],
    rate: Any,
) -> None:
    """Applies weight decay and the rule, with one op for all the variables of the same stores."""
    needs_count = _steps or rule.number in (specs.ADAM, specs.AMSGRAD)  # a round finds its first
    count = optimizer.iterations + 1 if needs_count else 0
    decay = 0 if optimizer.weight_decay is None else optimizer.weight_decay
    numbers = [*map(storage_of, [rate, decay, count, *rule.settings])]
    numbers += [0] * (specs.NUMBER_COUNT - len(numbers))
    numbers[specs.TURN] = next(_steps[-1].turns) if _steps else 0
    if step := next((each for each in _steps if each.graph is enclosing_function()), None):
        numbers[specs.BATCH_SIZE] = step.batch_size
    vector = tf.stack(
        [
            tf.cast(n, tf.float64) if tf.is_tensor(n) else tf.constant(float(n), tf.float64)
            for n in numbers
        ]
    )
    by_stores = defaultdict(list)
    for gradient, variable in zip(gradients, map(storage_of, variables), strict=True):
        by_stores[variable.stores].append((gradient, variable))
    for stores, pairs in by_stores.items():
        accesses, operands, used = [Access(Kind.NUMBERS, pairs[0][1].spec)], [vector], {}
        for gradient, variable in pairs:
            own = slots[id(variable)]
            kind, flags, given = _operands_for(variable, gradient)
            if step and step.on_dense_update and kind is Kind.UPDATE:
                step.on_dense_update(variable)
            flags |= specs.DECAYS * keras_optimizers.applies_weight_decay(optimizer, variable)
            flags |= specs.LAZY * any(_lazy)
            accesses.append(
                Access(kind, variable.spec, flags, rule.number, [s.spec.number for s in own])
            )
            operands += given
            used.update({id(each): each for each in (variable, *own)})
        python_op(StoreOp(stores, accesses), [*used.values()], operands, writes=True)


def _operands_for(variable: StoredVariable, gradient: Any) -> tuple[Kind, int, list[tf.Tensor]]:
    """Returns the kind of an update, its flags for a dynamic table, and its operands."""
    is_sparse, table = isinstance(gradient, tf.IndexedSlices), table_of(variable)
    if table and (not is_sparse or gradient.dense_shape is not None):
        raise ValueError(
            f"The gradient of the DynamicEmbedding {table.name} must come from its lookups alone, "
            "and stay a tf.IndexedSlices. To penalise the rows in use, give the layer an "
            "activity_regularizer."
        )
    values = tf.cast(
        gradient.values if is_sparse else gradient, specs.working_dtype(variable.spec.dtype)
    )
    if is_sparse:
        return Kind.UPDATE_ROWS, table.flags_of_update() if table else 0, [gradient.indices, values]
    if not values.shape.is_fully_defined() or values.shape != variable.shape:
        values = tf.broadcast_to(values, variable.shape)
    return Kind.UPDATE, 0, [values]
