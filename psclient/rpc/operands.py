"""Turns TensorFlow's eager tensors, wherever they live, into operands for our own calls."""

from __future__ import annotations

import secrets
import threading
import weakref
from collections.abc import Mapping

import tensorflow as tf
from tensorflow.core.protobuf.remote_tensor_handle_pb2 import RemoteTensorHandle

from psclient.clusters.spec import Task
from psclient.rpc import tensors
from psclient.rpc.channel import EagerChannel, Operand

_SMALL_ELEMENTS = 1 << 14


def _stays_put(tensor: tf.Tensor) -> bool:
    """A small tensor is fetched, once. Our copy then outlives the task that it came from."""
    small = tensor.shape.num_elements() <= _SMALL_ELEMENTS
    return not small and tensors.task_of(tensor.device) != tensors.CLIENT


class OperandCache:
    """Remembers the operand of each tensor that was costly to find, while that tensor lives."""

    def __init__(self, channels: Mapping[Task, EagerChannel]) -> None:
        self._channels = channels
        self._known: dict[int, Operand] = {}
        self._unwanted: list[tuple[EagerChannel, RemoteTensorHandle]] = []
        self._lock = threading.Lock()

    def of(self, tensor: tf.Tensor) -> Operand:
        """A resource goes by name, what is costly to move by reference, the rest by value."""
        operand = self._known.get(id(tensor))
        if operand is not None:
            return operand
        if tensor.dtype == tf.resource:
            with tf.device(tensor.device):
                operand = tf.io.serialize_tensor(tensor).numpy()
        elif tensor.dtype == tf.variant or _stays_put(tensor):
            operand = self._refer_to(tensor)
        elif tensors.task_of(tensor.device) != tensors.CLIENT:
            operand = tensors.encode(tensor)
        else:
            return tensors.encode(tensor)
        weakref.finalize(tensor, self._known.pop, id(tensor), None).atexit = False
        self._known[id(tensor)] = operand
        return operand

    def release_unwanted(self) -> None:
        """Frees what the servers hold for tensors that have died."""
        with self._lock:
            unwanted = [self._unwanted.pop() for _ in range(len(self._unwanted))]
        for channel, handle in unwanted:
            channel.release(handle)

    def _refer_to(self, tensor: tf.Tensor) -> RemoteTensorHandle:
        """TensorFlow hides its id for a tensor, so we pass it through a staging area to ours."""
        channel = self._channels[tensors.task_of(tensor.device)]
        area = {"dtypes": [tensor.dtype], "shared_name": f"psclient-{tensor.dtype.name}"}
        slot = [tf.constant(secrets.randbits(63), tf.int64), tf.constant([0])]
        with tf.device(channel.device):
            tf.raw_ops.MapStage(key=slot[0], indices=slot[1], values=[tensor], **area)
        handle = channel.run_and_keep(
            "MapUnstage", [*map(tensors.encode, slot)], tensor.dtype, None, **area
        )
        # A finalizer can run in any thread, under any lock, so it only leaves a note.
        weakref.finalize(tensor, self._unwanted.append, (channel, handle)).atexit = False
        return handle
