"""Optimizer updates that stay on the ps, and touch only the rows that a batch used.

The optimizer's own `update_step` is run on a view of the variable and of each slot: one part of a
partitioned variable at a time, or just some rows of that.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from psclient.tfcompat import keras_optimizers
from psclient.tfcompat.keras_state import slots_of, storage_of
from psclient.variables.partitioned import PartitionedVariable
from psclient.variables.registry import REGISTRY

_o = keras.optimizers
# With a sparse gradient, these update only the rows that it has, and leave the others alone.
_LAZY = {kind.update_step for kind in (_o.SGD, _o.Adagrad, _o.Ftrl, _o.Adam)}
# Each element's update depends on that element alone, so a variable can be taken piece by piece.
_ELEMENTWISE = _LAZY | {
    kind.update_step for kind in (_o.Adadelta, _o.Adamax, _o.Lion, _o.Nadam, _o.RMSprop)
}


@contextlib.contextmanager
def by_rows_and_parts(optimizer: keras.Optimizer, *, lazy: bool) -> Iterator[None]:
    """Has an optimizer update by rows and parts in the block, if its arithmetic allows that.

    Args:
        lazy: Whether to skip the rows that a batch did not use even if Keras would change them, as
            momentum and weight decay do. Otherwise the result is always that of Keras.
    """
    known = type(optimizer).update_step in _ELEMENTWISE and "update_step" not in vars(optimizer)
    if not (known and keras_optimizers.has_ordinary_decay(optimizer)):
        yield
        return
    for variable, _, slot in slots_of(optimizer):  # they may be older than the client
        REGISTRY.add_slot(storage_of(variable), storage_of(slot))
    clip, update = functools.partial(_clip, optimizer), functools.partial(_update, optimizer, lazy)
    with keras_optimizers.replace_clip_and_update(optimizer, clip, update):
        yield


def _clip(optimizer: keras.Optimizer, clip: Callable[..., Any], gradients: list[Any]) -> list[Any]:
    """Clips gradients as Keras does, but keeps those of a table sparse."""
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
    optimizer: keras.Optimizer, lazy: bool, gradient: Any, variable: Any, learning_rate: Any
) -> None:
    """Applies weight decay and the optimizer's own update to each part of one variable."""
    step = type(optimizer).update_step
    plain_adam = step is _o.Adam.update_step and not optimizer.amsgrad
    by_rows = step in _LAZY and (lazy or _leaves_unused_rows(optimizer, variable))
    for number, (part, share) in enumerate(_shares(gradient, variable)):
        with tf.device(part.device):
            ids = None
            if isinstance(share, tf.IndexedSlices) and by_rows:
                ids, places = tf.unique(share.indices)
                shape = tf.stack([tf.size(ids), *part.shape[1:]])
                share = tf.IndexedSlices(share.values, places, shape)
            with _RowScope(variable, number, ids) as scope:
                view = scope.view(variable)
                if keras_optimizers.applies_weight_decay(optimizer, variable):
                    rate = tf.cast(optimizer.learning_rate, part.dtype) * optimizer.weight_decay
                    view.assign_sub(rate * tf.convert_to_tensor(view))
                if plain_adam and not isinstance(share, tf.IndexedSlices):
                    slots = [
                        scope.view(s).part for s in keras_optimizers.adam_slots(optimizer, variable)
                    ]
                    _adam_in_one_op(optimizer, [part, *slots], share, learning_rate)
                else:
                    step(optimizer, share, view, learning_rate)


def _leaves_unused_rows(optimizer: Any, variable: Any) -> bool:
    """Returns whether Keras's own update changes nothing in a row that has no gradient."""
    step = type(optimizer).update_step
    still = step is _o.Adagrad.update_step or (
        step is _o.SGD.update_step and not optimizer.momentum
    )
    return still and not keras_optimizers.applies_weight_decay(optimizer, variable)


def _adam_in_one_op(optimizer: Any, state: list[tf.Variable], gradient: Any, rate: Any) -> None:
    """Applies Adam with one fused op. Keras's 23 ops would be most of the work of a ps."""
    variable, momentum, velocity = state
    number = functools.partial(tf.cast, dtype=variable.dtype)
    beta_1, beta_2 = (tf.constant(b, variable.dtype) for b in (optimizer.beta_1, optimizer.beta_2))
    count = number(optimizer.iterations + 1)
    tf.raw_ops.ResourceApplyAdam(
        var=variable.handle,
        m=momentum.handle,
        v=velocity.handle,
        beta1_power=beta_1**count,
        beta2_power=beta_2**count,
        lr=number(rate),
        beta1=beta_1,
        beta2=beta_2,
        epsilon=number(optimizer.epsilon),
        grad=number(gradient),
        use_locking=True,
    )


def _shares(gradient: Any, variable: Any) -> list[tuple[tf.Variable, Any]]:
    """Returns each part of `variable`, with its share of `gradient`."""
    if not isinstance(variable, PartitionedVariable):
        return [(variable, gradient)]
    parts = variable.variables
    if not isinstance(gradient, tf.IndexedSlices):
        return list(zip(parts, tf.split(gradient, variable.sizes), strict=True))
    pieces = REGISTRY.entry_of(variable).route(gradient.indices, gradient.values)
    return [
        (part, tf.IndexedSlices(rows, ids, tf.constant(part.shape.as_list(), ids.dtype)))
        for part, (ids, rows) in zip(parts, pieces, strict=True)
    ]


class _RowScope(keras.StatelessScope):
    """A scope in which a variable and its slots stand for just the rows `ids` of one part."""

    def __init__(self, variable: Any, number: int, ids: tf.Tensor | None) -> None:
        super().__init__(initialize_variables=False)
        self._entry = REGISTRY.entry_of(variable)
        self._number = number
        self._ids = ids
        self._views: dict[int, _RowView] = {}

    def view(self, variable: Any) -> _RowView:
        part = (
            variable.variables[self._number]
            if isinstance(variable, PartitionedVariable)
            else variable
        )
        return self._views.setdefault(id(part), _RowView(variable, part, self._ids))

    def get_current_value(self, variable: keras.Variable) -> _RowView | None:
        stored = storage_of(variable)
        entry = REGISTRY.entry_of(stored)
        in_scope = variable.ndim and (entry is self._entry or entry in self._entry.slots)
        return self.view(stored) if in_scope else None


class _RowView(keras_optimizers.VariableStandIn):
    """A stand-in for a variable that reads and writes only the rows `ids` of one part.

    If `ids` is `None`, it reads and writes the whole of that part.
    """

    def __init__(self, variable: Any, part: tf.Variable, ids: tf.Tensor | None) -> None:
        super().__init__(variable)
        self.dtype = part.dtype
        self.shape = part.shape if ids is None else ids.shape.concatenate(part.shape[1:])
        self.part = part
        self._reads: list[tf.Tensor] = []  # since the last write
        self._ids = ids

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        whole = self._ids is None
        value = self.part if whole else tf.gather(self.part, self._ids)
        self._reads.append(tf.convert_to_tensor(value, dtype))
        return self._reads[-1]

    def _write(self, whole: str, rows: str, value: Any) -> None:
        if self._ids is None and not isinstance(value, tf.IndexedSlices):
            getattr(self.part, whole)(value, read_value=False)
            return
        reads, self._reads = self._reads, []
        if whole == "assign" and tf.is_symbolic_tensor(value) and value.op.type == "AddV2":
            old, change = value.op.inputs
            if any(old is read for read in reads):  # so that no other worker's sum is undone
                rows, value = "scatter_add", change
        if not isinstance(value, tf.IndexedSlices):
            value = tf.IndexedSlices(value, self._ids)
        elif self._ids is not None:
            value = tf.IndexedSlices(value.values, tf.gather(self._ids, value.indices))
        getattr(self.part, rows)(value)

    assign = scatter_update = functools.partialmethod(_write, "assign", "scatter_update")
    assign_add = scatter_add = functools.partialmethod(_write, "assign_add", "scatter_add")
    assign_sub = scatter_sub = functools.partialmethod(_write, "assign_sub", "scatter_sub")
