"""Our encoding of tensors agrees with TensorFlow's."""

import math

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from tensorflow.core.framework.tensor_pb2 import TensorProto

from psclient.cluster.spec import Task
from psclient.rpc import tensors
from psclient.tests.rpc.support import SEEDED
from psclient.tests.support import LIMIT

DTYPES = sorted(tensors.SERIALIZABLE | {tf.uint32, tf.uint64}, key=str)


@st.composite
def any_tensor(draw):
    dtype = draw(st.sampled_from([*DTYPES, *[tf.string] * 4]))
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    strings = st.binary(max_size=3) | st.just(b"\0" * 200)
    items = strings if dtype == tf.string else st.integers(-100, 100)
    flat = draw(st.lists(items, min_size=math.prod(shape), max_size=math.prod(shape)))
    array = np.array(flat, object) if dtype == tf.string else np.int64(flat)
    return tf.constant(array.astype(dtype.as_numpy_dtype).reshape(shape), dtype)


def assert_same(actual, tensor):
    assert type(actual) is type(tensor.numpy())
    if isinstance(actual, bytes):
        assert actual == tensor.numpy()
    else:
        assert (actual.dtype, actual.shape) == (tensor.numpy().dtype, tuple(tensor.shape))
        assert actual.tolist() == tensor.numpy().tolist()


@SEEDED
@given(any_tensor())
def test_tensorflow_reads_what_we_encode(tensor):
    assert_same(tf.io.parse_tensor(tensors.encode(tensor), tensor.dtype).numpy(), tensor)


def test_tensors_survive_a_round_trip_through_a_server(channel):
    @SEEDED
    @given(any_tensor())
    def survives(tensor):
        (data,) = channel.run("Identity", [tensors.encode(tensor)], LIMIT, T=tensor.dtype)
        assert_same(tensors.decode_array(data), tensor)
        assert_same(tensors.decode_tensor(data, tensor.dtype).numpy(), tensor)

    survives()


@pytest.mark.parametrize("number", [0, -1, (1 << 63) - 1, -(1 << 63)])
def test_a_number_is_a_scalar_int64(number):
    parsed = tf.io.parse_tensor(tensors.encode_int(number), tf.int64)
    assert_same(parsed.numpy(), tf.constant(number, tf.int64))


def test_a_decoded_array_can_be_changed():
    assert tensors.decode_array(tf.io.serialize_tensor([1, 2]).numpy()).flags.writeable


def packed_by_a_server(channel, strings):
    operand = tensors.encode_strings(strings, (len(strings),))
    (data,) = channel.run("Identity", [operand], LIMIT, T=tf.string)
    assert TensorProto.FromString(data).tensor_content
    return data


def test_strings_are_read_in_both_of_their_forms(channel):
    strings = [b"", b"a" * 300, b"\0"]
    assert tensors.decode_strings(tensors.encode_strings(strings, (3,))) == strings
    assert tensors.decode_strings(packed_by_a_server(channel, strings)) == strings


def test_truncated_strings_are_refused(channel):
    proto = TensorProto.FromString(packed_by_a_server(channel, [b"a" * 300, b"b"]))
    whole = proto.tensor_content
    for end in 1, len(whole) - 1:
        proto.tensor_content = whole[:end]
        with pytest.raises(ValueError, match="truncated"):
            tensors.decode_strings(proto.SerializeToString())


def test_sizes_count_the_bytes_of_the_elements():
    assert tensors.size_of(tf.zeros([2, 3])) == tensors.size_of_spec(tf.TensorSpec([2, 3])) == 24
    assert tensors.size_of(tf.constant(["ab", "c"])) == 3
    assert tensors.size_of_spec(tf.TensorSpec([None])) is None
    assert tensors.size_of_spec(tf.TensorSpec([2], tf.string)) is None


def test_a_device_names_its_task():
    assert tensors.task_of(tensors.device_of(Task("ps", 12))) == Task("ps", 12)
    assert tensors.task_of("/device:CPU:0") == tensors.CLIENT
