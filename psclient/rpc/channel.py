"""Our own channel to a TensorFlow server's eager service.

Through TensorFlow's Python API, running a function and reading its result takes four or more round
trips, with no deadline. The service can do it in one: arguments travel in the request, and an
operation without an id has its outputs returned in the response. The operations run in the context
that TensorFlow opened, so they see its functions and variables.

The field numbers are those of `tensorflow/core/protobuf/eager_service.proto`.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

import grpc
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.device_attributes_pb2 import DeviceAttributes
from tensorflow.core.protobuf.remote_tensor_handle_pb2 import RemoteTensorHandle

from psclient.clusters.spec import Task
from psclient.rpc import protobuf
from psclient.rpc.protobuf import delimited, header, integer
from psclient.rpc.tensors import device_of, task_of

Operand: TypeAlias = bytes | RemoteTensorHandle
"""A serialized `TensorProto`, or a reference to a tensor that some server holds."""

_Self = TypeVar("_Self", bound="Channel")
_NO_ID = -1
# A server reads an id as 32 bits. TensorFlow counts its own up from 1, so we count down.
_op_ids = itertools.count((1 << 31) - 1, -1)
_RELEASE_SECONDS = 2.0
_CLOSED = "the link is closed"
_BROKEN = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
_OPTIONS = {
    "grpc.enable_http_proxy": 0,
    "grpc.enable_retries": 0,
    "grpc.max_receive_message_length": -1,
    "grpc.max_send_message_length": -1,
    "grpc.max_metadata_size": 1 << 20,  # error messages travel as metadata
    # A connection of its own, so that a new link does not inherit an old one's backoff.
    "grpc.use_local_subchannel_pool": 1,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 500,
}


class ChannelError(tf.errors.UnavailableError):
    """The connection itself failed, and not the operation that was sent over it."""

    @property
    def delivered(self) -> bool:
        """Whether the request may have reached the server."""
        return "failed to connect" not in self.message and _CLOSED not in self.message


class Channel:
    """A connection to one task. Safe from any thread. Closing it ends the calls in progress."""

    def __init__(self, task: Task, address: str) -> None:
        self.task = task
        self.address = address
        self._channel = grpc.insecure_channel(address, list(_OPTIONS.items()))
        self._ping: Any = self._channel.unary_unary("/psclient/Ping")
        self._status: Any = self._channel.unary_unary("/tensorflow.WorkerService/GetStatus")

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __str__(self) -> str:
        return f"{self.task} at {self.address}"

    def answers(self, timeout: float) -> bool:
        """Whether a server is there and awake, however busy it is.

        gRPC refuses an unknown method without the help of TensorFlow's threads.
        """
        try:
            self._call(self._ping, b"", timeout)
        except tf.errors.OpError as error:
            return isinstance(error, tf.errors.UnimplementedError)
        return False

    def identity(self, timeout: float) -> Task | None:
        """The task that the server was started as. `None` if it does not say in time."""
        try:
            return task_of(self.devices(timeout)[0].name)
        except tf.errors.OpError:
            return None

    def devices(self, timeout: float) -> list[DeviceAttributes]:
        reply = memoryview(self._call(self._status, b"", timeout))
        return [DeviceAttributes.FromString(bytes(m)) for m in protobuf.submessages(reply, 1)]

    def close(self) -> None:
        self._channel.close()

    def _call(self, method: Any, request: bytes, timeout: float | None) -> bytes:
        try:
            return method(request, timeout=timeout)
        except grpc.RpcError as error:
            code, message = error.code(), error.details() or ""
        except ValueError:
            code, message = grpc.StatusCode.UNAVAILABLE, _CLOSED
        if code in _BROKEN and "{{" not in message:  # TensorFlow tags its errors with their node
            raise ChannelError(None, None, message)
        raise tf.compat.v1.errors.exception_type_from_error_code(code.value[0])(None, None, message)


class EagerChannel(Channel):
    """Runs operations on one task, within TensorFlow's context `context_id`."""

    def __init__(self, task: Task, address: str, context_id: int) -> None:
        super().__init__(task, address)
        self.device = device_of(task)
        self._on_cpu = delimited(6, self.device.encode())
        self._on_task = delimited(6, self.device.rpartition("/")[0].encode())
        self._held: set[int] = set()
        self._context = b"\x09" + struct.pack("<Q", context_id)
        self._enqueue: Any = self._channel.unary_unary("/tensorflow.eager.EagerService/Enqueue")

    def call(
        self, function: Any, operands: Sequence[Operand], timeout: float | None = None
    ) -> list[bytes]:
        """Runs a concrete function, and returns its outputs as serialized `TensorProto`s."""
        return self._operate(_NO_ID, function, operands, {}, timeout)

    def run(
        self, op: str, operands: Sequence[Operand] = (), timeout: float | None = None, **attrs: Any
    ) -> list[bytes]:
        """Like `call`, for one primitive operation."""
        return self._operate(_NO_ID, op, operands, attrs, timeout)

    def run_and_keep(
        self,
        op: Any,
        operands: Sequence[Operand],
        dtype: tf.DType,
        timeout: float | None = None,
        **attrs: Any,
    ) -> RemoteTensorHandle:
        """Like `call` or `run`, but the server keeps the one output, of `dtype`, until released."""
        op_id = next(_op_ids)
        self._operate(op_id, op, operands, attrs, timeout)
        self._held.add(op_id)
        return RemoteTensorHandle(
            op_id=op_id, device=self.device, op_device=self.device, dtype=dtype.as_datatype_enum
        )

    def release(self, handle: RemoteTensorHandle) -> bool:
        """Returns whether the server has let go. If it cannot be asked, it has or soon will."""
        try:
            self._held.remove(handle.op_id)
            self._send([delimited(1, handle.SerializeToString())], _RELEASE_SECONDS)
        except (KeyError, tf.errors.OpError):
            return False
        return True

    def release_all(self) -> None:
        all(self.release(RemoteTensorHandle(op_id=op_id)) for op_id in self._held.copy())

    def _operate(
        self,
        op_id: int,
        op: Any,
        operands: Sequence[Operand],
        attrs: dict[str, Any],
        timeout: float | None,
    ) -> list[bytes]:
        if isinstance(op, str):
            parts = [delimited(2, op.encode()), self._on_cpu, _attributes(attrs)]
        else:
            # With no device named, its ops default to the task's best one, as is usual.
            parts = [delimited(2, op.name), self._on_task, integer(9, True)]
        parts.append(integer(1, op_id))
        for operand in operands:
            if isinstance(operand, RemoteTensorHandle):
                parts.append(delimited(10, delimited(1, operand.SerializeToString())))
            else:
                inner = header(2, len(operand))
                parts += header(10, len(inner) + len(operand)), inner, operand
        response = self._send([header(2, sum(map(len, parts))), *parts], timeout)
        return [bytes(tensor) for tensor in protobuf.submessages(response, 2)]

    def _send(self, item: list[bytes], timeout: float | None) -> memoryview:
        request = b"".join([self._context, header(3, sum(map(len, item))), *item])
        return next(
            protobuf.submessages(memoryview(self._call(self._enqueue, request, timeout)), 1)
        )


def _attributes(attrs: dict[str, Any]) -> bytes:
    return b"".join(
        delimited(5, delimited(1, name.encode()) + delimited(2, _attribute(value)))
        for name, value in attrs.items()
    )


def _attribute(value: str | tf.DType | tf.TensorShape | list[tf.DType]) -> bytes:
    if isinstance(value, str):
        proto = AttrValue(s=value.encode())
    elif isinstance(value, tf.DType):
        proto = AttrValue(type=value.as_datatype_enum)
    elif isinstance(value, tf.TensorShape):
        proto = AttrValue(shape=value.as_proto())
    else:
        proto = AttrValue(list=AttrValue.ListValue(type=[t.as_datatype_enum for t in value]))
    return proto.SerializeToString()
