"""Giving existing Python variables and tables new resources on a ps that has restarted."""

from __future__ import annotations

import contextlib
import gc
import itertools
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import tensorflow as tf

from psclient.clusters.spec import Task
from psclient.rpc import tensors
from psclient.tfcompat.eager import EagerTensor
from psclient.tfcompat.variables import (
    ANONYMOUS_NAME,
    copy_handle_data,
    create_resource,
    initialize_resource,
    parts_of,
    resource_holders,
)

_SMALL_ELEMENTS = 1 << 14


class UnsavedValueBackup:
    """The client's copies of the small things on the ps tasks that a checkpoint leaves out.

    Libraries make such things unasked, as Keras does its step counters and a table its default
    value, and cannot do without them.
    """

    def __init__(self, root: tf.train.Checkpoint, strategy: tf.distribute.Strategy) -> None:
        self._root = root
        self._strategy = strategy
        self._things: list[weakref.ref[Any]] | None = None
        self._values: dict[int, tuple[weakref.ref[Any], Any]] = {}

    def look_again(self) -> None:
        """New variables may have been made. Searching for them takes too long to do every time."""
        self._things = None

    def take(self) -> None:
        things = self._things = self._search() if self._things is None else self._things
        live = [(ref, thing) for ref in things if (thing := ref()) is not None]
        self._values = {id(thing): (ref, thing.numpy()) for ref, thing in live}

    def value_of(self, thing: tf.Variable | tf.Tensor) -> Any:
        ref, value = self._values.get(id(thing), (None, None))
        return value if ref and ref() is thing else None

    def _search(self) -> list[weakref.ref[Any]]:
        everything = tf.train.TrackableView(self._root).descendants()
        parts = [part for thing in everything for part in parts_of(thing) or [thing]]
        seen = {id(part.handle) for part in parts if hasattr(type(part), "handle")}
        candidates = []
        for holder, handle in resource_holders(self._strategy):
            if id(handle) not in seen and tensors.task_of(handle.device).job == "ps":
                seen.add(id(handle))
                candidates += [holder] if isinstance(holder, tf.Variable) else _constants(holder)
        found = []
        for thing in candidates:
            with contextlib.suppress(tf.errors.OpError):  # it is left over from another cluster
                if _is_small(thing.shape):
                    thing.numpy()
                    found.append(weakref.ref(thing))
        return found


@contextlib.contextmanager
def recreate_handles(
    strategy: tf.distribute.Strategy,
    tasks: Collection[Task],
    keepsakes: Sequence[UnsavedValueBackup],
) -> Iterator[None]:
    """Restore a checkpoint within this. What is in neither it nor `keepsakes` becomes zeros."""

    def kept(thing: Any) -> tf.Tensor | None:
        values = [value for each in keepsakes if (value := each.value_of(thing)) is not None]
        return tf.constant(values[0], thing.dtype) if values else None

    variables = _renew_handles(strategy, tasks, kept) if tasks else []
    yield
    for each in keepsakes:
        each.look_again()
    zeroed = []
    for variable in variables:
        if tf.raw_ops.VarIsInitializedOp(resource=variable.handle):
            continue
        value = kept(variable)
        with tf.device(variable.device):
            if value is None:
                dims = [size or 0 for size in variable.shape] if variable.shape.rank else []
                value = tf.zeros(dims, variable.dtype)
                zeroed.append(variable.name)
            tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)
    if zeroed:
        warnings.warn(
            "These variables were on a ps that restarted and are in no checkpoint, so they are now "
            f"zeros: {', '.join(sorted(zeroed))}. Pass them to client.checkpoint to keep them.",
            stacklevel=2,
        )


def _is_small(shape: tf.TensorShape) -> bool:
    return shape.is_fully_defined() and shape.num_elements() <= _SMALL_ELEMENTS


def _constants(holder: Any) -> list[tf.Tensor]:
    found = [part for part in vars(holder).values() if isinstance(part, EagerTensor)]
    return [tensor for tensor in found if tensor.dtype not in tensors.OPAQUE]


def _renew_handles(
    strategy: tf.distribute.Strategy,
    tasks: Collection[Task],
    kept: Callable[[Any], tf.Tensor | None],
) -> list[tf.Variable]:
    """Returns the variables concerned, which have no value yet."""
    gc.collect()
    old_handles, renewals, variables, others = [], {}, [], []
    for holder, old in resource_holders(strategy):
        if id(old) in renewals or tensors.task_of(old.device) not in tasks:
            continue
        with tf.device(old.device):
            if isinstance(holder, tf.Variable):
                new = tf.raw_ops.VarHandleOp(
                    dtype=holder.dtype, shape=holder.shape, shared_name=ANONYMOUS_NAME
                )
                variables.append(holder)
            else:
                new = create_resource(holder)
                others.append(holder)
        copy_handle_data(old, new)
        old_handles.append(old)
        renewals[id(old)] = new
    for constant in itertools.chain(*map(_constants, others)):
        if (copy := kept(constant)) is not None:
            old_handles.append(constant)
            renewals[id(constant)] = copy
    # Traces, their graphs and checkpoints all keep handles of their own, in lists and dicts.
    for referrer in gc.get_referrers(*old_handles) if old_handles else ():
        if referrer is not old_handles:
            _swap(referrer, renewals)
    for holder in others:
        initialize_resource(holder)
    return variables


def _swap(referrer: Any, renewals: dict[int, tf.Tensor]) -> None:
    if not issubclass(type(referrer), list | dict):
        referrer = getattr(referrer, "__dict__", {})
    places = enumerate(referrer) if isinstance(referrer, list) else referrer.items()
    for key, held in list(places):
        if id(held) in renewals:
            referrer[key] = renewals[id(held)]
