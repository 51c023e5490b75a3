"""Our own channel to a TensorFlow server's eager service.

Through TensorFlow's Python API, running a function and reading its result takes four or more round
trips, with no deadline. The service can do it in one: arguments travel in the request, and an
operation without an id has its outputs returned in the response. The operations run in the context
that TensorFlow opened, so they see its functions and variables.

The field numbers are those of `tensorflow/core/protobuf/eager_service.proto`.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import grpc
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.protobuf.remote_tensor_handle_pb2 import RemoteTensorHandle

from psclient.clusters.spec import Task
from psclient.runtime import protobuf
from psclient.runtime.protobuf import delimited, header, integer
from psclient.runtime.tensors import device_of

Operand = bytes | RemoteTensorHandle
"""A serialized `TensorProto`, or a reference to a tensor that some server holds."""

_NO_ID = -1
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


class Channel:
    """A connection to one task. Safe from any thread. Closing it ends the calls in progress."""

    def __init__(self, task: Task, address: str) -> None:
        self.task = task
        self.address = address
        self._channel = grpc.insecure_channel(address, list(_OPTIONS.items()))
        self._ping = self._channel.unary_unary("/psclient/Ping")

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

    def close(self) -> None:
        self._channel.close()

    def _call(self, method: Any, request: bytes, timeout: float | None) -> bytes:
        try:
            return method(request, timeout=timeout)
        except grpc.RpcError as error:
            kind = tf.compat.v1.errors.exception_type_from_error_code(error.code().value[0])
            failure = kind(None, None, error.details() or "")
        except ValueError:
            failure = tf.errors.UnavailableError(None, None, f"The link to {self} is closed.")
        raise failure


class Link(Channel):
    """Runs operations on one task, within TensorFlow's context `context_id`."""

    def __init__(self, task: Task, address: str, context_id: int) -> None:
        super().__init__(task, address)
        self.device = device_of(task)
        self._context = b"\x09" + struct.pack("<Q", context_id)
        self._enqueue = self._channel.unary_unary("/tensorflow.eager.EagerService/Enqueue")

    def call(self, function: Any, operands: Sequence[Operand]) -> list[bytes]:
        """Runs a concrete function, and returns its outputs as serialized `TensorProto`s."""
        return self._operate(_NO_ID, function.name, operands, integer(9, True))

    def run(self, op: str, operands: Sequence[Operand] = (), **attrs: Any) -> list[bytes]:
        """Like `call`, for one primitive operation."""
        return self._operate(_NO_ID, op.encode(), operands, _attributes(attrs))

    def hold(self, op_id: int, op: str, operands: Sequence[Operand], **attrs: Any) -> None:
        """Like `run`, but the server keeps the output under `op_id` until it is released."""
        self._operate(op_id, op.encode(), operands, _attributes(attrs))

    def release(self, handle: RemoteTensorHandle) -> None:
        self._send([delimited(1, handle.SerializeToString())])

    def _operate(
        self, op_id: int, name: bytes, operands: Sequence[Operand], rest: bytes
    ) -> list[bytes]:
        parts = [integer(1, op_id), delimited(2, name), delimited(6, self.device.encode()), rest]
        for operand in operands:
            if isinstance(operand, RemoteTensorHandle):
                parts.append(delimited(10, delimited(1, operand.SerializeToString())))
            else:
                inner = header(2, len(operand))
                parts += header(10, len(inner) + len(operand)), inner, operand
        (response,) = self._send([header(2, sum(map(len, parts))), *parts])
        return [bytes(tensor) for tensor in protobuf.submessages(response, 2)]

    def _send(self, item: list[bytes]) -> list[memoryview]:
        request = b"".join([self._context, header(3, sum(map(len, item))), *item])
        return list(protobuf.submessages(memoryview(self._call(self._enqueue, request, None)), 1))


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
