"""The tensors that are sent to a worker once, and that the worker keeps for later closures.

They are the tensors from `Client.put`, and large outputs of closures that become arguments. The
client has the original of each, so the loss of a worker loses none.
"""

from __future__ import annotations

import threading
import weakref
from typing import Any

import numpy as np
import tensorflow as tf

from psclient.core.cached_values import CachedValue
from psclient.core.closure import Closure, Phase
from psclient.core.queue import CoordinatedClosureQueue
from psclient.kinds import Structure
from psclient.rpc import large_tensors, tensors
from psclient.submit.arguments import DeferredTensor, tensor_from_array
from psclient.values import per_worker, remote_value
from psclient.values.outputs import TypedOutputDecoder
from psclient.values.remote_value import RemoteValue

# A smaller result travels with each call that needs it, which costs less than a round trip.
_LARGE_BYTES = 1 << 16


class CachedTensor(CachedValue):
    """One tensor of a `RemoteValue` that workers keep. It does not keep that value alive."""

    def __init__(self, deferred: DeferredTensor, size: int) -> None:
        super().__init__(size)
        self._weak_value = remote_value.weak_reference(deferred.source)
        self._position = deferred.position

    def tensor(self) -> tf.Tensor | None:
        """Returns the client's original, or `None` if the value has been dropped."""
        value = self._weak_value()
        return None if value is None else tensor_of(DeferredTensor(value, self._position))


class CachedTensors:
    """Decides which tensors the workers keep, and has one `CachedTensor` for each of them."""

    def __init__(self, queue: CoordinatedClosureQueue) -> None:
        self._queue = queue
        self._lock = threading.Lock()
        # By closure, and then by the tensor's index among all that the closure returns.
        self._by_closure = weakref.WeakKeyDictionary[Closure, dict[int, CachedTensor]]()

    def put(self, structure: Structure, worker: int | None) -> RemoteValue:
        """Does the work of `Client.put`: copies `structure` into a value that has settled."""
        structure = remote_value.resolve(structure)
        large_tensors.check_size("The value given to put", tensors.size_in(structure))
        structure = tf.nest.map_structure(_snapshot, structure)
        large_tensors.check_size("The value given to put", tensors.size_in(structure))  # strings
        closure = Closure(phase=Phase.SETTLED, worker=worker)  # it only carries the value
        closure.settle(structure)
        value = RemoteValue(closure, TypedOutputDecoder(structure))
        if worker is not None:
            specs = map(tf.TensorSpec.from_tensor, per_worker.flat_tensors(structure))
            cached_tensors = [
                self.find_or_add(DeferredTensor(value, n), spec) for n, spec in enumerate(specs)
            ]
            self._queue.workers.store([*filter(None, cached_tensors)], worker)
        return value

    def find_or_add(self, deferred: DeferredTensor, spec: tf.TensorSpec) -> CachedTensor | None:
        """Returns a `CachedTensor` if the tensor was put or is known to be large, else `None`."""
        source, size = remote_value.closure_of(deferred.source), tensors.size_of_spec(spec)
        was_put = source.number < 0  # only the queue gives a closure a number
        if size is None and source.settled and not source.failure:
            size = tensors.size_of(tensor_of(deferred)) if was_put else size_of_result(deferred)
        if size is None or (size < _LARGE_BYTES and not was_put):
            return None
        with self._lock:
            by_index = self._by_closure.setdefault(source, {})
            if (index := _output_index(deferred)) not in by_index:
                cached = by_index[index] = CachedTensor(deferred, size)
                # A finalizer can run under any lock, so it only lists the tensor for the queue,
                # which frees the workers' copies later.
                unused = self._queue.workers.unused_values
                weakref.finalize(source, unused.append, cached).atexit = False
            return by_index[index]


def size_of_result(deferred: DeferredTensor) -> int:
    """Returns the bytes of one serialized output. Its closure must have finished."""
    return len(remote_value.closure_of(deferred.source).result[_output_index(deferred)])


def _output_index(deferred: DeferredTensor) -> int:
    return remote_value.offset_of(deferred.source) + deferred.position


def tensor_of(deferred: DeferredTensor) -> tf.Tensor:
    """Returns one tensor of a `RemoteValue`, in the client."""
    return per_worker.flat_tensors(remote_value.tensors_of(deferred.source))[deferred.position]


def _snapshot(leaf: Any) -> Any:
    """Returns `leaf` as a tensor in the client. Later changes to `leaf` do not affect it."""
    if leaf is None or isinstance(leaf, tensors.COMPOSITES):
        return tensors.to_client(leaf)
    try:
        with tf.device(tensors.device_of(tensors.CLIENT)):
            tensor = tensor_from_array(leaf) if isinstance(leaf, np.ndarray) else tf.identity(leaf)
    except (TypeError, ValueError):
        tensor = None
    if not isinstance(tensor, tf.Tensor) or tensor.dtype in tensors.OPAQUE:
        raise ValueError(
            f"put takes tensors, arrays and numbers, in any structure, not {type(leaf).__name__}."
        )
    return tensor
