"""Cheap access to eager tensors, and the ways to watch and cancel one thread's eager calls.

The public ways to read a tensor cost several times as much, and every `schedule` would pay that.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import cancellation, context, record
from tensorflow.python.framework import ops

from psclient.tfcompat.attributes import attributes_set
from psclient.tfcompat.tracing.functions import ConcreteFunction

EagerTensor = ops.EagerTensor
CancellationManager = cancellation.CancellationManager
# Within `cancellable_by(manager)`, `manager.start_cancel()` stops the functions that are called.
cancellable_by = cancellation.CancellationManagerContext


def tensor_type(tensor: tf.Tensor) -> tuple[int, tuple[int, ...]]:
    """Returns the number of the tensor's dtype, and its shape."""
    return tensor._datatype_enum(), tensor._shape_tuple()


def array_view(tensor: tf.Tensor) -> np.ndarray:
    """Returns the tensor's contents as an array, without the copy that `numpy()` makes."""
    array = tensor._numpy()
    return np.array(array, object) if isinstance(array, bytes) else np.asarray(array)


@contextlib.contextmanager
def after_each_op(check: Callable[[], object] | None) -> Iterator[None]:
    """Calls `check` after each eager op of this thread, in place of any other op callback.

    What `check` raises comes out of the op. Ops that free a resource are left out, because they
    run in finalizers. See `test_a_check_runs_after_each_eager_op_of_its_thread`.
    """

    def callback(kind: str, *_: Any, graph: Any = None, **__: Any) -> None:
        if check and graph is None and not kind.startswith(("Destroy", "Delete")):
            check()

    callbacks = context.context().op_callbacks
    outer, callbacks[:] = [*callbacks], [callback] if check else []
    try:
        yield
    finally:
        callbacks[:] = outer


class _FunctionCalls(threading.local):
    """This thread's handler of eager calls to a `tf.function`, and the device that it is for."""

    handler: Callable[[Any, list[tf.Tensor]], Any] | None = None
    device = ""


_function_calls = _FunctionCalls()


def function_calls_sent_to(
    handler: Callable[[Any, list[tf.Tensor]], Any] | None,
) -> contextlib.AbstractContextManager[None]:
    """Has `handler(concrete, inputs)` run each `tf.function` that this thread calls eagerly.

    `inputs` include the captured ones. It returns the outputs, or `NotImplemented` to leave the
    call to TensorFlow. A call under a gradient tape, or in the scope of another device, is always
    left to TensorFlow. See `test_a_handler_gets_the_function_calls_of_its_thread`.
    """
    if handler:
        _install_call_handling()
    return attributes_set(_function_calls, handler=handler, device=context.context().device_name)


@functools.cache
def _install_call_handling() -> None:
    call_flat = ConcreteFunction._call_flat

    def call(concrete: Any, tensor_inputs: Any, captured_inputs: Any) -> Any:
        inputs = [*tensor_inputs, *captured_inputs]
        if (
            (handler := _function_calls.handler)
            and tf.executing_eagerly()
            and context.context().device_name == _function_calls.device
            and not record.could_possibly_record()
            and all(type(tensor) is EagerTensor for tensor in inputs)
            and (outputs := handler(concrete, inputs)) is not NotImplemented
        ):
            return outputs
        return call_flat(concrete, tensor_inputs, captured_inputs)

    ConcreteFunction._call_flat = call
