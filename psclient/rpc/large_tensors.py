"""The limit on the size of a message, and the sending and fetching of large tensors in chunks.

gRPC and protobuf each copy a message, so a tensor that travels whole is in the client's memory
four times over. In chunks it is there once.
"""

from __future__ import annotations

import contextlib

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.remote_tensor_handle_pb2 import RemoteTensorHandle

from psclient.rpc import tensors
from psclient.rpc.channel import EagerChannel, Operand
from psclient.tfcompat.eager import array_view

CHUNK_BYTES = 8 << 20
"""A tensor of more bytes than this is *large*, and travels in chunks of this size."""

LIMIT_BYTES = (2 << 30) - (1 << 20)
"""The most that a closure's arguments, or its results, may have. Protobuf cannot pass 2 GiB."""

LIMIT_TEXT = f"the limit is {LIMIT_BYTES:,} bytes, as a message cannot pass 2 GiB"


def check_size(what: str, size: int) -> None:
    """Raises `ValueError` if `size` bytes are past the limit. The message starts with `what`."""
    if size > LIMIT_BYTES:
        raise ValueError(
            f"{what} is too large: that makes {size:,} bytes, and {LIMIT_TEXT}. Split it up, or "
            "keep it in a variable or a file."
        )


def is_large_and_local(tensor: tf.Tensor) -> bool:
    """Returns whether `tensor` is in the client, and should be sent in chunks."""
    return (
        tensor.dtype not in tensors.OPAQUE
        and tensors.task_of(tensor.device) == tensors.CLIENT
        and tensors.size_of(tensor) > CHUNK_BYTES
    )


def send(channel: EagerChannel, tensor: tf.Tensor) -> RemoteTensorHandle:
    """Copies a tensor of any size to a task, which keeps it until the reference is released."""
    dtype, count = tensor.dtype, -(-tensors.size_of(tensor) // CHUNK_BYTES)
    if count < 2:
        return channel.run_and_keep("Identity", [tensors.encode(tensor)], dtype, T=dtype)
    array = array_view(tensor)
    with contextlib.ExitStack() as temporary:

        def keep_briefly(op: str, operands: list[Operand], **attrs: object) -> RemoteTensorHandle:
            reference = channel.run_and_keep(op, operands, dtype, None, T=dtype, **attrs)
            temporary.callback(channel.release, reference)
            return reference

        chunks: list[Operand] = [
            keep_briefly("Identity", [tensors.encode_array(chunk, dtype)])
            for chunk in np.array_split(array.reshape(-1), count)
        ]
        flat = keep_briefly("ConcatV2", [*chunks, tensors.encode_int(0)], N=count, Tidx=tf.int64)
        shape = tensors.encode_array(np.array(array.shape, np.int64), tf.int64)
        return channel.run_and_keep("Reshape", [flat, shape], dtype, T=dtype, Tshape=tf.int64)


def fetch_string(channel: EagerChannel, string: RemoteTensorHandle) -> bytearray:
    """Returns the contents of a scalar string that a task has kept."""
    (length,) = channel.run("StringLength", [string])
    fetched = bytearray(int(tensors.decode_array(length)))
    for start in range(0, len(fetched), CHUNK_BYTES):
        bounds = map(tensors.encode_int, (start, CHUNK_BYTES))
        (chunk,) = channel.run("Substr", [string, *bounds], T=tf.int64)
        fetched[start : start + CHUNK_BYTES] = tensors.decode_strings(chunk)[0]
    return fetched
