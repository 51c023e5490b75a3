"""The resources that a part of a dynamic table works with, and that no checkpoint holds.

All of them can be worked out from the table's variables. So a restore, or a ps that has restarted,
needs only empty ones, which the next lookup fills.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import uuid
import weakref
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from psclient.tfcompat.variables import ANONYMOUS_NAME

# TensorFlow keeps each lock for good, with a thread. So the parts on a task share a few.
_LOCK_NUMBERS = itertools.cycle(range(32))
_dropped_indexes: list[tuple[str, str]] = []  # the device and the name of each


class WorkingResource(tf.saved_model.experimental.TrackableResource):
    """A hash table, lock or variable that recovery and SavedModels make again, and do not load."""

    def __init__(
        self,
        device: str,
        create: Callable[[], tf.Tensor],
        initialize: Callable[[tf.Tensor], object] = lambda handle: None,
    ) -> None:
        super().__init__(device)
        self._functions = functools.partial(create), functools.partial(initialize)
        with tf.device(device):
            self._initialize()

    def _create_resource(self) -> tf.Tensor:
        return self._functions[0]()

    def _initialize(self) -> object:
        return self._functions[1](self.resource_handle)


class Index(tf.Module):
    """One part's hash table from id to row, with its lock and its stamp.

    Attributes:
        table: The row of each id.
        notes: The stamp that the part had when `table` was last right, and then how far the list of
            spare rows has been used.
        lock: Held to change the part.
    """

    def __init__(self, device: str) -> None:
        super().__init__("index")
        _free_dropped_indexes(device)
        name, lock_name = f"psclient-{uuid.uuid4().hex}", f"psclient-table-{next(_LOCK_NUMBERS)}"
        self.table = WorkingResource(device, functools.partial(_hash_table, name))
        self.notes = variable(device, np.zeros(2, np.int64))
        self.lock = WorkingResource(device, lambda: tf.raw_ops.MutexV2(shared_name=lock_name))
        weakref.finalize(self, _dropped_indexes.append, (device, name)).atexit = False


def variable(device: str, value: np.ndarray) -> WorkingResource:
    """Returns a variable that starts with `value`, and whose shape may change."""

    def create() -> tf.Tensor:
        # A server that runs a SavedModel makes the handle again for each request.
        name = ANONYMOUS_NAME if tf.executing_eagerly() else f"psclient-{uuid.uuid4().hex}"
        return tf.raw_ops.VarHandleOp(dtype=value.dtype, shape=None, shared_name=name)

    def initialize(handle: tf.Tensor) -> object:
        return tf.raw_ops.AssignVariableOp(resource=handle, value=value)

    return WorkingResource(device, create, initialize)


def _hash_table(name: str) -> tf.Tensor:
    # The dense kind is smaller, but it reserves two keys, and slows down as keys are removed.
    return tf.raw_ops.MutableHashTableV2(key_dtype=tf.int64, value_dtype=tf.int64, shared_name=name)


def _free_dropped_indexes(device: str) -> None:
    """Frees the hash tables on a device whose dynamic tables the program has dropped."""
    for dropped in [each for each in _dropped_indexes if each[0] == device]:
        with contextlib.suppress(ValueError, tf.errors.OpError), tf.device(device):
            _dropped_indexes.remove(dropped)
            tf.raw_ops.DestroyResourceOp(resource=_hash_table(dropped[1]))
