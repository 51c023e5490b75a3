"""Giving existing Python variables and tables new resources on a ps that has restarted."""

from __future__ import annotations

import contextlib
import gc
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import tensorflow as tf

from psclient.clusters.spec import Task
from psclient.runtime import _private, tensors


@contextlib.contextmanager
def revived(tasks: Collection[Task]) -> Iterator[None]:
    """Restore a checkpoint within this. The variables that it leaves out become zeros."""
    variables = _renew_handles(tasks) if tasks else []
    yield
    unrestored = [v for v in variables if not tf.raw_ops.VarIsInitializedOp(resource=v.handle)]
    for variable in unrestored:
        dims = [size or 0 for size in variable.shape] if variable.shape.rank else []
        with tf.device(variable.device):
            tf.raw_ops.AssignVariableOp(
                resource=variable.handle, value=tf.zeros(dims, variable.dtype)
            )
    if unrestored:
        warnings.warn(
            "These variables were on a ps that restarted and are in no checkpoint, so they are now "
            f"zeros: {', '.join(sorted(variable.name for variable in unrestored))}. Pass them to "
            "client.checkpoint to keep them.",
            stacklevel=2,
        )


def _renew_handles(tasks: Collection[Task]) -> list[tf.Variable]:
    """Returns the variables concerned, which have no value yet."""
    gc.collect()
    old_handles, renewals, variables, others = [], {}, [], []
    for holder, old in _private.resource_holders():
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
