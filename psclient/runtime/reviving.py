"""Giving existing Python variables and tables new resources on a ps that has restarted."""

from __future__ import annotations

import contextlib
import gc
import warnings
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import tensorflow as tf

from psclient.clusters.spec import Task
from psclient.runtime import _private, tensors

_SMALL_ELEMENTS = 1 << 14


class Keepsakes:
    """The client's copies of the small things on the ps tasks that a checkpoint leaves out.

    Libraries make such things unasked, as Keras does its step counters, and cannot do without them.
    """

    def __init__(self, root: tf.train.Checkpoint, strategy: tf.distribute.Strategy) -> None:
        self._strategy = strategy
        self._root = root
        self._variables: list[weakref.ref[tf.Variable]] | None = None
        self._values: dict[int, tuple[weakref.ref[tf.Variable], Any]] = {}

    def look_again(self) -> None:
        """New variables may have been made. Searching for them takes too long to do every time."""
        self._variables = None

    def take(self) -> None:
        if self._variables is None:
            self._variables = self._search()
        live = [(ref, variable) for ref in self._variables if (variable := ref()) is not None]
        self._values = {id(variable): (ref, variable.numpy()) for ref, variable in live}

    def value_of(self, variable: tf.Variable) -> Any:
        ref, value = self._values.get(id(variable), (None, None))
        return value if ref and ref() is variable else None

    def _search(self) -> list[weakref.ref[tf.Variable]]:
        everything = tf.train.TrackableView(self._root).descendants()
        parts = [part for thing in everything for part in _private.partitions(thing) or [thing]]
        seen = {id(part.handle) for part in parts if hasattr(type(part), "handle")}
        found = []
        for holder, handle in _private.resource_holders(self._strategy):
            if tensors.task_of(handle.device).job != "ps":
                continue
            with contextlib.suppress(tf.errors.OpError):  # it is left over from another cluster
                if not isinstance(holder, tf.Variable):
                    for constant in _constants(holder).values():
                        constant.numpy()  # TensorFlow keeps the copy
                elif id(handle) not in seen and _is_small(holder.shape):
                    holder.numpy()
                    found.append(weakref.ref(holder))
            seen.add(id(handle))
        return found


@contextlib.contextmanager
def revived(
    strategy: tf.distribute.Strategy, tasks: Collection[Task], keepsakes: Sequence[Keepsakes]
) -> Iterator[None]:
    """Restore a checkpoint within this. What is in neither it nor `keepsakes` becomes zeros."""
    variables = _renew_handles(strategy, tasks) if tasks else []
    yield
    zeroed = []
    for variable in variables:
        if tf.raw_ops.VarIsInitializedOp(resource=variable.handle):
            continue
        kept = [value for each in keepsakes if (value := each.value_of(variable)) is not None]
        dims = [size or 0 for size in variable.shape] if variable.shape.rank else []
        with tf.device(variable.device):
            value = tf.constant(kept[0], variable.dtype) if kept else tf.zeros(dims, variable.dtype)
            tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)
        if not kept:
            zeroed.append(variable.name)
    if zeroed:
        warnings.warn(
            "These variables were on a ps that restarted and are in no checkpoint, so they are now "
            f"zeros: {', '.join(sorted(zeroed))}. Pass them to client.checkpoint to keep them.",
            stacklevel=2,
        )


def _is_small(shape: tf.TensorShape) -> bool:
    return shape.is_fully_defined() and shape.num_elements() <= _SMALL_ELEMENTS


def _constants(holder: Any) -> dict[str, tf.Tensor]:
    """The plain tensors that a table keeps, such as its default value."""
    found = {k: v for k, v in vars(holder).items() if isinstance(v, _private.EagerTensor)}
    return {k: v for k, v in found.items() if v.dtype not in tensors.OPAQUE and _is_small(v.shape)}


def _renew_handles(strategy: tf.distribute.Strategy, tasks: Collection[Task]) -> list[tf.Variable]:
    """Returns the variables concerned, which have no value yet."""
    gc.collect()
    old_handles, renewals, variables, others = [], {}, [], []
    for holder, old in _private.resource_holders(strategy):
        if id(old) in renewals or tensors.task_of(old.device) not in tasks:
            continue
        with tf.device(old.device):
            if isinstance(holder, tf.Variable):
                new = tf.raw_ops.VarHandleOp(
                    dtype=holder.dtype, shape=holder.shape, shared_name=_private.ANONYMOUS
                )
                variables.append(holder)
            else:
                new = _private.create_resource(holder)
                others.append(holder)
                for name, constant in _constants(holder).items():
                    with contextlib.suppress(tf.errors.OpError):  # made after the last save
                        vars(holder)[name] = tf.constant(constant.numpy(), constant.dtype)
        _private.copy_handle_data(old, new)
        old_handles.append(old)
        renewals[id(old)] = new
    # Traces, their graphs and checkpoints all keep handles of their own, in lists and dicts.
    for referrer in gc.get_referrers(*old_handles) if old_handles else ():
        if referrer is not old_handles:
            _swap(referrer, renewals)
    for holder in others:
        _private.initialize_resource(holder)
    return variables


def _swap(referrer: Any, renewals: dict[int, tf.Tensor]) -> None:
    if not issubclass(type(referrer), list | dict):
        referrer = getattr(referrer, "__dict__", {})
    places = enumerate(referrer) if isinstance(referrer, list) else referrer.items()
    for key, held in list(places):
        if id(held) in renewals:
            referrer[key] = renewals[id(held)]
