"""Adds and removes traced functions without holding Python's interpreter lock.

TensorFlow registers each new function on every task, and removes it from every task when it is
dropped. Its Python binding holds the interpreter lock while it waits for their answers. One frozen
task then stops every thread of the client, and a task that needs the client's Python in order to
answer never does. So the two functions of its C API are called through `ctypes`, which releases
that lock. See `test_other_threads_run_while_a_function_is_sent_to_a_frozen_task`.
"""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import warnings
from typing import Any

import tensorflow as tf
from tensorflow.python import _pywrap_tfe
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.eager import context

_POINTER, _TEXT = ctypes.c_void_p, ctypes.c_char_p
_POINTER_OFFSET = object.__basicsize__
# Symbols are also looked up in the libraries that this one is linked to.
_LIBRARY = ctypes.CDLL(_pywrap_tfe.__file__)


def _c_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, _LIBRARY))


_add = _c_function("TFE_ContextAddFunction", None, _POINTER, _POINTER, _POINTER)
_remove = _c_function("TFE_ContextRemoveFunction", None, _POINTER, _TEXT, _POINTER)
_get = _c_function("TFE_ContextGetFunction", _POINTER, _POINTER, _TEXT, _POINTER)
_delete = _c_function("TF_DeleteFunction", None, _POINTER)
_new_status = _c_function("TF_NewStatus", _POINTER)
_code_of = _c_function("TF_GetCode", ctypes.c_int, _POINTER)
_message_of = _c_function("TF_Message", _TEXT, _POINTER)
_delete_status = _c_function("TF_DeleteStatus", None, _POINTER)
_capsule_name = ctypes.PYFUNCTYPE(_TEXT, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(_POINTER, ctypes.py_object, _TEXT)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def add_c_function(c_func: Any) -> None:
    """Registers a `TF_Function` in this process and on every task."""
    if can_read_pointers() and type(c_func).__bases__ == pywrap_tf_session.TF_Buffer.__bases__:
        _call_on_context(_add, wrapped_pointer(c_func))
    else:
        context.Context.add_c_function(context.context(), c_func)


def remove_function(name: str | bytes) -> None:
    """Removes a function from this process and from every task.

    Freeing its Python stack traces takes the interpreter lock. TensorFlow would do that under its
    library's mutex, for which another thread may be waiting with that lock. So this keeps the
    function alive until afterwards. See `test_a_removal_and_a_lookup_of_functions_do_not_deadlock`.
    """
    kept = _call_on_context(_get, tf.compat.as_bytes(name))
    try:
        _call_on_context(_remove, tf.compat.as_bytes(name))
    finally:
        _delete(kept)


def wrapped_pointer(instance: Any) -> int | None:
    """Returns the address of the C++ object that a pybind11 instance wraps.

    It is the first field after Python's own header. See `test_a_functions_address_can_be_read`.
    """
    return _POINTER.from_address(id(instance) + _POINTER_OFFSET).value


@functools.cache
def can_read_pointers() -> bool:
    """Returns whether `wrapped_pointer` is right for this build of TensorFlow, and warns if not.

    It tries a `TF_Buffer`, which the C API defines as a pointer to some bytes and then their count.
    See `test_a_wrong_guess_at_a_pointer_is_noticed_and_not_used`.
    """
    marker, fields = b"psclient", struct.Struct("PN")
    buffer = pywrap_tf_session.TF_NewBufferFromString(marker)
    try:
        data, size = fields.unpack(_read_memory(wrapped_pointer(buffer) or 0, fields.size))
        is_right = size == len(marker) and _read_memory(data, size) == marker
    except OSError:
        is_right = False
    finally:
        pywrap_tf_session.TF_DeleteBuffer(buffer)
    if not is_right:
        warnings.warn(
            f"TensorFlow {tf.__version__} keeps its objects in a way that psclient does not know. "
            "A frozen task can now stall this process while it traces. Upgrade psclient.",
            RuntimeWarning,
            stacklevel=2,
        )
    return is_right


def _read_memory(address: int, size: int) -> bytes:
    """Reads through the kernel, so that a bad address is an `OSError` and not a crash."""
    reader, writer = os.pipe()
    with open(reader, "rb", 0) as source, open(writer, "wb", 0) as sink:
        sink.write((ctypes.c_char * size).from_address(address))
        return source.read(size).ljust(size)


def _call_on_context(function: Any, argument: Any) -> Any:
    """Calls a function of the C API on the eager context, and raises its error as an `OpError`."""
    context.ensure_initialized()
    capsule, status = context.context()._handle, _new_status()
    try:
        result = function(_capsule_pointer(capsule, _capsule_name(capsule)), argument, status)
        if code := _code_of(status):
            message = _message_of(status).decode(errors="replace")
            raise tf.compat.v1.errors.exception_type_from_error_code(code)(None, None, message)
        return result
    finally:
        _delete_status(status)
