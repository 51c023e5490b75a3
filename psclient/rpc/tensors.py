"""Converts tensors to and from serialized `TensorProto`s, and says which task a device is on."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.core.framework.tensor_shape_pb2 import TensorShapeProto

from psclient.cluster.spec import Task
from psclient.kinds import Structure
from psclient.rpc import protobuf
from psclient.tfcompat.eager import array_view, tensor_type

# The task that the client's own process is in TensorFlow's cluster.
CLIENT = Task("chief", 0)
# The CPU of whichever task runs a graph.
LOCAL_CPU = "/device:CPU:0"
# Tensors of these types stand for objects in one process, so a copy of their bytes is not enough.
OPAQUE = (tf.resource, tf.variant)
COMPOSITES = (tf.RaggedTensor, tf.SparseTensor, tf.IndexedSlices)
# The types for which a graph can turn a tensor into a string and back.
SERIALIZABLE = frozenset(
    {tf.bool, tf.string, tf.complex64, tf.complex128}
    | {tf.bfloat16, tf.float16, tf.float32, tf.float64}
    | {tf.int8, tf.int16, tf.int32, tf.int64, tf.uint8, tf.uint16}
)

_STRING = tf.string.as_datatype_enum


def device_of(task: Task) -> str:
    """Returns the full name of the task's CPU."""
    return f"/job:{task.job}/replica:0/task:{task.index}/device:CPU:0"


@functools.lru_cache(maxsize=4096)
def task_of(device: str) -> Task:
    """Returns the task that has `device`. A name without a job means the client.

    So does "localhost", which is the client's job until TensorFlow has connected.
    """
    spec = tf.DeviceSpec.from_string(device)
    return Task(CLIENT.job if spec.job in (None, "localhost") else spec.job, spec.task or 0)


def predates_connection(tensor: tf.Tensor) -> bool:
    """Returns whether `tensor` was made before TensorFlow connected. Its device is then gone."""
    return tensor.device.startswith("/job:localhost/")


def encode(tensor: tf.Tensor) -> bytes:
    """Serializes an eager tensor as a `TensorProto`."""
    return b"".join(_pieces(array_view(tensor), *tensor_type(tensor)))


def encode_array(array: np.ndarray, dtype: tf.DType) -> bytes:
    """Serializes a contiguous array, whose type matches `dtype`, as a `TensorProto`."""
    return b"".join(_pieces(array, dtype.as_datatype_enum, array.shape))


def encode_each(flat: Iterable[tf.Tensor], shape: tuple[int, ...]) -> bytes:
    """Serializes a tensor of `shape` whose strings are serialized tensors. It copies each once."""
    pieces: list[Any] = [encode_strings([], shape)]
    for tensor in flat:
        own = _pieces(array_view(tensor), *tensor_type(tensor))
        pieces += protobuf.header(TensorProto.STRING_VAL_FIELD_NUMBER, sum(map(len, own))), *own
    return b"".join(pieces)


def _pieces(array: np.ndarray, dtype: int, shape: tuple[int, ...]) -> tuple[Any, ...]:
    if dtype == _STRING:
        return (encode_strings(array.ravel().tolist(), shape),)
    return _content_prefix(dtype, shape, array.nbytes), array.reshape(-1).view(np.uint8).data


def encode_int(number: int) -> bytes:
    """Serializes a number as a scalar of type `int64`."""
    return _content_prefix(tf.int64.as_datatype_enum, (), 8) + np.int64(number).tobytes()


def encode_strings(strings: Sequence[bytes], shape: tuple[int, ...]) -> bytes:
    """Serializes a flat list of strings as a tensor with this shape."""
    dims = tf.TensorShape(shape).as_proto()
    return TensorProto(dtype=_STRING, tensor_shape=dims, string_val=strings).SerializeToString()


@functools.lru_cache(maxsize=4096)
def _content_prefix(dtype: int, shape: tuple[int, ...], size: int) -> bytes:
    """Returns all of a serialized `TensorProto` that comes before its `size` bytes of content."""
    proto = TensorProto(dtype=dtype, tensor_shape=tf.TensorShape(shape).as_proto())
    return proto.SerializeToString() + protobuf.header(
        TensorProto.TENSOR_CONTENT_FIELD_NUMBER, size
    )


def decode_array(data: bytes | bytearray) -> Any:
    """Decodes a tensor from a server to what `numpy()` would give: a new array, or a scalar."""
    if isinstance(data, bytearray):
        return _view_of_large(data).copy()[()]
    proto = TensorProto.FromString(data)
    if proto.dtype == _STRING:
        array = np.array(_strings_in(proto), dtype=object)
    else:
        array = np.frombuffer(proto.tensor_content, _numpy_type(proto.dtype)).copy()
    shape = [dim.size for dim in proto.tensor_shape.dim]
    return array.reshape(shape) if shape else array[0]


def _view_of_large(data: bytearray) -> np.ndarray:
    """Returns an array over a tensor that was fetched in chunks. Protobuf would copy it twice."""
    fields = functools.partial(protobuf.submessages, memoryview(data))
    dtype, _ = protobuf.read_varint(memoryview(data), 1)  # it is the first field
    dims = TensorShapeProto.FromString(b"".join(fields(TensorProto.TENSOR_SHAPE_FIELD_NUMBER))).dim
    if dtype == _STRING:
        array = np.array([*map(bytes, fields(TensorProto.STRING_VAL_FIELD_NUMBER))], dtype=object)
    else:
        (content,) = fields(TensorProto.TENSOR_CONTENT_FIELD_NUMBER)
        array = np.frombuffer(content, _numpy_type(dtype))
    return array.reshape([dim.size for dim in dims])


def decode_tensor(data: bytes | bytearray, dtype: tf.DType) -> tf.Tensor:
    """Decodes a tensor from a server to an eager tensor on the client."""
    eagerly = contextlib.nullcontext() if tf.executing_eagerly() else tf.init_scope()
    with eagerly, tf.device(device_of(CLIENT)):
        if dtype in OPAQUE:
            return tf.io.parse_tensor(bytes(data), dtype)
        array = _view_of_large(data) if isinstance(data, bytearray) else decode_array(data)
        return tf.constant(array, dtype)


def decode_strings(data: bytes) -> list[bytes]:
    """Decodes a string tensor from a server to a flat list."""
    return _strings_in(TensorProto.FromString(data))


def _strings_in(proto: TensorProto) -> list[bytes]:
    content = proto.tensor_content
    if not content:
        return list(proto.string_val)
    # A server sends every length as a varint, and then every string.
    # See `test_tensors_survive_a_round_trip_through_a_server`.
    lengths, offset = [], 0
    for _ in range(np.prod([dim.size for dim in proto.tensor_shape.dim], dtype=int)):
        length, offset = protobuf.read_varint(content, offset)
        lengths.append(length)
    if offset + sum(lengths) > len(content):
        raise ValueError(
            f"A string tensor is truncated: it has {len(content) - offset} of {sum(lengths)} bytes."
        )
    strings = []
    for length in lengths:
        strings.append(content[offset : offset + length])
        offset += length
    return strings


@functools.cache
def _numpy_type(dtype: int) -> np.dtype:
    return np.dtype(tf.as_dtype(dtype).as_numpy_dtype)


def size_of(tensor: tf.Tensor) -> int:
    """Returns about how many bytes it takes to send `tensor`."""
    dtype, shape = tensor_type(tensor)
    if dtype == _STRING:
        return sum(map(len, array_view(tensor).flat))
    return _dense_size(dtype, shape)


def size_in(structure: Structure) -> int:
    """Returns the bytes of the arrays, tensors and variables in `structure`, without a copy.

    A string counts only if it is in the client.
    """
    size = 0
    for leaf in tf.nest.flatten(structure):
        if isinstance(leaf, np.ndarray):
            size += leaf.nbytes
        elif isinstance(leaf, COMPOSITES):
            size += size_in(tf.nest.flatten(leaf, expand_composites=True))
        elif isinstance(leaf, tf.Tensor | tf.Variable):
            local = isinstance(leaf, tf.Tensor) and task_of(leaf.device) == CLIENT
            if local and leaf.dtype == tf.string:
                size += size_of(leaf)
            else:
                size += size_of_spec(tf.TensorSpec(leaf.shape, leaf.dtype)) or 0
    return size


def size_of_spec(spec: tf.TensorSpec) -> int | None:
    """Returns how many bytes a tensor of `spec` has, or `None` if the spec does not fix that."""
    count = None if spec.dtype in (tf.string, *OPAQUE) else spec.shape.num_elements()
    return None if count is None else count * spec.dtype.size


@functools.lru_cache(maxsize=4096)
def _dense_size(dtype: int, shape: tuple[int, ...]) -> int:
    return int(np.prod(shape)) * tf.as_dtype(dtype).size


def to_client(structure: Structure) -> Any:
    """Copies the tensors and variables in `structure` to this process. The rest stays as it is."""

    def copy(leaf: Any) -> Any:
        if isinstance(leaf, tf.Variable | tf.Tensor):
            return leaf if leaf.dtype in OPAQUE else tf.identity(leaf)
        if isinstance(leaf, COMPOSITES):
            return tf.nest.map_structure(tf.identity, leaf, expand_composites=True)
        return leaf

    with tf.device(device_of(CLIENT)):
        return tf.nest.map_structure(copy, structure)


def to_numpy(structure: Structure) -> Any:
    """Replaces each tensor or variable in `structure` with its NumPy value."""
    return tf.nest.map_structure(lambda x: x.numpy() if hasattr(x, "numpy") else x, structure)
