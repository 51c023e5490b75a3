"""Large values: `Client.put`, and the copies of them that workers hold."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Collection
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.remote_tensor_handle_pb2 import RemoteTensorHandle

from psclient.core.cached_values import CachedValue
from psclient.core.closure import Closure, Phase
from psclient.core.queue import CoordinatedClosureQueue
from psclient.rpc import tensors
from psclient.rpc.channel import EagerChannel
from psclient.submit.arguments import DeferredTensor
from psclient.values import per_worker, remote_value
from psclient.values.outputs import GivenOutputs
from psclient.values.remote_value import RemoteValue

# A smaller result travels with each call that needs it, which costs less than a round trip.
_LARGE_BYTES = 1 << 16
_COMPOSITES = tf.RaggedTensor, tf.SparseTensor, tf.IndexedSlices


class CachedTensor(CachedValue):
    """One tensor of a `RemoteValue`. It does not keep that value alive."""

    def __init__(self, part: DeferredTensor, size: int) -> None:
        super().__init__(size)
        self._value = remote_value.weakly(part.source)
        self._position = part.position

    def tensor(self) -> tf.Tensor | None:
        value = self._value()
        return None if value is None else _tensor_of(DeferredTensor(value, self._position))


class CachedTensors:
    """The blob of each tensor that is worth keeping on workers, for as long as its value lives."""

    def __init__(self, queue: CoordinatedClosureQueue) -> None:
        self._queue = queue
        self._lock = threading.Lock()
        self._known: weakref.WeakKeyDictionary[Closure, dict[int, CachedTensor]]
        self._known = weakref.WeakKeyDictionary()

    def put(self, structure: Any, worker: int | None) -> RemoteValue:
        structure = tf.nest.map_structure(_snapshot, remote_value.resolve(structure))
        closure = Closure()
        closure.phase, closure.worker = Phase.SETTLED, worker
        closure.settle(structure)
        value = RemoteValue(closure, GivenOutputs(structure))
        if worker is not None:
            specs = map(tf.TensorSpec.from_tensor, per_worker.flat_tensors(structure))
            cached_values = [
                self.of(DeferredTensor(value, n), spec) for n, spec in enumerate(specs)
            ]
            self._queue.store([*filter(None, cached_values)], worker)
        return value

    def of(self, part: DeferredTensor, spec: tf.TensorSpec) -> CachedTensor | None:
        """`None` unless the tensor was put, or is known to be large."""
        source, size = remote_value.closure_of(part.source), tensors.size_by(spec)
        was_put = source.number < 0
        if size is None and source.settled and not source.failure:
            size = tensors.size_of(_tensor_of(part)) if was_put else size_of_result(part)
        if size is None or (size < _LARGE_BYTES and not was_put):
            return None
        with self._lock:
            known = self._known.setdefault(source, {})
            if (key := remote_value.offset_of(part.source) + part.position) not in known:
                known[key] = CachedTensor(part, size)
                # A finalizer can run under any lock, so it only leaves a note.
                weakref.finalize(source, self._queue.dropped.append, known[key]).atexit = False
            return known[key]


def size_of_result(part: DeferredTensor) -> int:
    """Its closure must have finished."""
    return len(
        remote_value.closure_of(part.source).result[
            remote_value.offset_of(part.source) + part.position
        ]
    )


def _tensor_of(part: DeferredTensor) -> tf.Tensor:
    return per_worker.flat_tensors(remote_value.tensors_of(part.source))[part.position]


class WorkerCache:
    """The copies on one worker. Only that worker's thread uses it."""

    def __init__(self, channel: EagerChannel) -> None:
        self._channel = channel
        self.handles: dict[CachedValue, RemoteTensorHandle] = {}

    def keep_only(self, wanted: Collection[CachedValue]) -> None:
        for cached in self.handles.keys() - wanted:
            self._channel.release(self.handles.pop(cached))

    def stock(self, cached_values: Collection[Any]) -> None:
        for cached in cached_values:
            if cached not in self.handles and (tensor := cached.tensor()) is not None:
                operands, dtype = [tensors.encode(tensor)], tensor.dtype
                self.handles[cached] = self._channel.run_and_keep(
                    "Identity", operands, dtype, T=dtype
                )


def _snapshot(leaf: Any) -> Any:
    """A tensor in the client, which later changes to `leaf` do not reach."""
    if leaf is None or isinstance(leaf, _COMPOSITES):
        return tensors.to_client(leaf)
    try:
        with tf.device(tensors.device_of(tensors.CLIENT)):
            tensor = tf.identity(leaf.copy() if isinstance(leaf, np.ndarray) else leaf)
    except (TypeError, ValueError):
        tensor = None
    if not isinstance(tensor, tf.Tensor) or tensor.dtype in tensors.OPAQUE:
        raise ValueError(
            f"put takes tensors, arrays and numbers, in any structure, not {type(leaf).__name__}."
        )
    return tensor
