"""The loop of a fused call, as a server runs it."""

import tensorflow as tf

from psclient.graphs.loop import Loop
from psclient.rpc import tensors
from psclient.tests.tfcompat.conftest import channel  # noqa: F401
from psclient.tfcompat.tracing.graphs import make_function


def test_a_loop_ends_although_an_unused_input_arrives_late(channel):  # noqa: F811
    def build(count):
        loop = Loop(tf.constant(0, tf.int64))
        loop.enter(tf.linalg.svd(tf.random.normal([300, 300]))[0])
        loop.proceed_if(loop.counter < loop.enter(count))
        ran = loop.repeat_after(loop.index.op)
        return [ran], ran.op

    function = make_function("counting", [tf.TensorSpec([], tf.int64)], build)
    for _ in range(3):
        (ran,) = channel.call(function, [tensors.encode_int(5)], timeout=30)
        assert tensors.decode_array(ran).tolist() == 5
