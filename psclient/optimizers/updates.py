"""Optimizer updates that stay on the ps tasks, and touch only the rows that a batch used.

Each part of each variable gets the first of these that fits: a rule for its used rows, a fused
kernel, or the optimizer's own `update_step` on a view of that part.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from psclient.kinds import Optimizer, Variable
from psclient.optimizers.dense_kernels import dense_kernel, fits_a_kernel
from psclient.optimizers.dynamic_rows import update_table
from psclient.optimizers.row_rules import ROW_RULES
from psclient.optimizers.used_rows import PartUpdate, UsedRows
from psclient.tfcompat.keras import optimizers as keras_optimizers
from psclient.tfcompat.keras.state import slots_of, storage_of
from psclient.variables.dynamic.table import table_of
from psclient.variables.partitioned import PartitionedVariable, SlicesOfParts
from psclient.variables.registry import variable_registry

_o = keras.optimizers
# Each element's update depends on that element alone, so a variable can be taken piece by piece.
_ELEMENTWISE = ROW_RULES.keys() | {
    kind.update_step for kind in (_o.Adadelta, _o.Adamax, _o.Lion, _o.Nadam, _o.RMSprop)
}


@contextlib.contextmanager
def by_rows_and_parts(optimizer: keras.Optimizer, *, lazy: bool) -> Iterator[None]:
    """Has an optimizer update by rows and parts in the block, if its arithmetic allows that.

    Args:
        lazy: Whether to skip the rows that a batch did not use even if Keras would change them, as
            momentum and weight decay do. Otherwise the result is always that of Keras.
    """
    if type(optimizer).update_step not in _ELEMENTWISE or not keras_optimizers.is_ordinary(
        optimizer
    ):
        yield
        return
    clip, update = functools.partial(_clip, optimizer), functools.partial(_update, optimizer, lazy)
    with keras_optimizers.replace_clip_and_update(optimizer, clip, update):
        yield


def _clip(optimizer: keras.Optimizer, clip: Callable[..., Any], gradients: list[Any]) -> list[Any]:
    """Clips gradients as Keras does, but keeps those of a table sparse."""
    if not (optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue):
        return clip(gradients)
    clipped = clip([g.values if isinstance(g, tf.IndexedSlices) else g for g in gradients])
    gradients = [
        tf.IndexedSlices(new, g.indices, g.dense_shape) if isinstance(g, tf.IndexedSlices) else new
        for g, new in zip(gradients, clipped, strict=True)
    ]
    return [*map(_summed, gradients)] if optimizer.global_clipnorm else gradients


def _summed(gradient: Any) -> Any:
    """Returns a sparse gradient with each row once, and a dense one as it is."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    ids, places = tf.unique(gradient.indices)
    rows = tf.math.unsorted_segment_sum(gradient.values, places, tf.size(ids))
    return tf.IndexedSlices(rows, ids, gradient.dense_shape)


def _update(
    optimizer: Optimizer,
    lazy: bool,
    gradients: Sequence[Any],
    variables: Sequence[Variable],
    rate: Any,
) -> None:
    """Applies weight decay and the optimizer's update to each part of each variable."""
    step, slots = type(optimizer).update_step, _slots_by_variable(optimizer)
    # The rate goes by way of the worker, in transfers that are made anyway, and not from ps to ps.
    rate = tf.identity(tf.convert_to_tensor(rate))
    rate_as = functools.cache(lambda dtype: tf.cast(rate, dtype))
    kernel_for = functools.cache(lambda dtype: dense_kernel(optimizer, rate_as(dtype)))
    by_rows: defaultdict[tuple[Any, ...], list[PartUpdate]] = defaultdict(list)
    turns: Counter[int] = Counter()
    for gradient, variable in zip(gradients, map(storage_of, variables), strict=True):
        decays = keras_optimizers.applies_weight_decay(optimizer, variable)
        if table := table_of(variable):
            own_rate = rate_as(variable.dtype)
            update_table(optimizer, table, slots[id(variable)], gradient, own_rate, decays)
            continue
        skips_rows = step in ROW_RULES and (lazy or (_leaves_unused_rows(optimizer) and not decays))
        for update in _split_into_parts(variable, slots[id(variable)], gradient):
            part, sparse = update.part, isinstance(update.gradient, tf.IndexedSlices)
            if sparse and skips_rows and part.shape[1:].is_fully_defined():
                turns[id(part)] += 1  # a variable that is listed twice is updated twice, in turn
                row = tuple(part.shape[1:])
                by_rows[part.device, decays, part.dtype, row, turns[id(part)]].append(update)
                continue
            own_rate = rate_as(part.dtype)
            kernel = kernel_for(part.dtype) if fits_a_kernel(update) else None
            with tf.device(part.device):
                if decays:
                    part.assign_sub(own_rate * optimizer.weight_decay * part, read_value=False)
                if kernel:
                    kernel(update)
                else:
                    with _PartScope(variable, slots[id(variable)], update) as scope:
                        step(optimizer, update.gradient, scope.variable, own_rate)
    for (device, decays, dtype, *_), updates in by_rows.items():
        rows, rule, own_rate = UsedRows(updates), ROW_RULES[step], rate_as(dtype)
        rate_of_step = rule.rate(optimizer, own_rate)
        with tf.device(device):
            if decays:
                rows.add(None, -own_rate * optimizer.weight_decay * rows.read(None))
            rule.apply(optimizer, rows, rate_of_step)


def _leaves_unused_rows(optimizer: Optimizer) -> bool:
    """Returns whether Keras's own update changes nothing in a row that has no gradient."""
    step = type(optimizer).update_step
    return step is _o.Adagrad.update_step or (step is _o.SGD.update_step and not optimizer.momentum)


def _slots_by_variable(optimizer: keras.Optimizer) -> Mapping[int, dict[str, Variable]]:
    """Returns the TensorFlow variables of the slots, by their variable's id and then by kind."""
    found: defaultdict[int, dict[str, Variable]] = defaultdict(dict)
    for variable, kind, slot in slots_of(optimizer):
        if slot.shape == variable.shape:
            found[id(storage_of(variable))][kind] = storage_of(slot)
            variable_registry().add_slot(variable, slot)  # it may predate the client
    return found


def _split_into_parts(
    variable: Variable, slots: Mapping[str, Any], gradient: Any
) -> list[PartUpdate]:
    """Returns the update of each part of `variable`."""
    if not isinstance(variable, PartitionedVariable):
        return [PartUpdate(variable, slots, gradient)]
    parts = variable.variables
    if isinstance(gradient, SlicesOfParts) and gradient.sizes == variable.sizes:
        shares = gradient.pieces
    elif isinstance(gradient, tf.IndexedSlices):
        pieces = variable_registry().entry_of(variable).route(gradient.indices, gradient.values)
        shares = [
            tf.IndexedSlices(rows, ids, tf.constant(part.shape.as_list(), ids.dtype))
            for part, (ids, rows) in zip(parts, pieces, strict=True)
        ]
    else:
        shares = tf.split(gradient, variable.sizes)
    return [
        PartUpdate(part, {kind: slot.variables[i] for kind, slot in slots.items()}, shares[i])
        for i, part in enumerate(parts)
    ]


class _PartScope(keras.StatelessScope):
    """A scope in which the slots of a variable stand for just the part that `update` changes.

    Attributes:
        variable: What stands for the variable itself.
    """

    def __init__(self, variable: Variable, slots: Mapping[str, Any], update: PartUpdate) -> None:
        super().__init__(initialize_variables=False)
        self.variable = keras_optimizers.PartStandIn(variable, update.part)
        self._parts = {id(slot): update.slots[kind] for kind, slot in slots.items()}

    def get_current_value(self, variable: keras.Variable) -> tf.Variable | None:
        return self._parts.get(id(storage_of(variable)))
