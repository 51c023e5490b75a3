"""Real servers still word their errors as `error_texts` expects."""

import socket

import pytest
import tensorflow as tf

from psclient.cluster.spec import Task
from psclient.rpc import tensors
from psclient.rpc.channel import Channel, ChannelError, EagerChannel
from psclient.tests.support import LIMIT, counter, in_background, until
from psclient.tfcompat import error_texts
from psclient.tfcompat.context import context_id
from psclient.tfcompat.patches import own_executor


def message_of(fn, *args, kind=tf.errors.OpError):
    with pytest.raises(kind) as caught:
        fn(*args)
    return caught.value.message


def test_an_unknown_context_is_missing_state(channel):
    with EagerChannel(channel.task, channel.address, context_id() ^ 1) as stranger:
        assert error_texts.says_state_is_missing(message_of(stranger.run, "NoOp", (), LIMIT))


def test_an_unknown_function_is_missing_state(channel):
    class Unregistered:
        name = b"never_traced"

    assert error_texts.says_state_is_missing(message_of(channel.call, Unregistered, (), LIMIT))


def test_a_refused_connection_is_said_never_to_have_been_made():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with Channel(Task("ps", 0), f"127.0.0.1:{deaf.getsockname()[1]}") as channel:
            message = message_of(channel.devices, LIMIT, kind=ChannelError)
    assert error_texts.says_never_connected(message)
    assert not error_texts.comes_from_an_op(message)


def test_an_ops_error_is_tagged_with_its_node_and_function(channel):
    look_up = tf.function(lambda row: tf.gather([1, 2], row, name="lookup"))
    concrete = look_up.get_concrete_function(tf.TensorSpec([], tf.int64))
    message = message_of(channel.call, concrete, [tensors.encode_int(7)], LIMIT)
    assert error_texts.comes_from_an_op(message)
    assert error_texts.failing_node(message) == "lookup"
    plain = error_texts.with_plain_node_names(error_texts.without_function_tags(message))
    assert plain.startswith("indices = 7 is not in [0, 2)")
    assert "lookup" in plain and "{{" not in plain
    assert not error_texts.says_request_failed(message)
    assert not error_texts.says_state_is_missing(message)


@pytest.mark.parametrize("name", ["lookup", "long" * 1000], ids=["whole", "cut_short"])
def test_errors_on_several_tasks_come_as_a_list(channel, name):
    @tf.function
    def look_up(row):
        with tf.device("/job:ps/task:0"):
            first = tf.gather([1, 2], row, name=name)
        with tf.device("/job:ps/task:1"):
            return first, tf.gather([3, 4], row, name=name)

    concrete = look_up.get_concrete_function(tf.TensorSpec([], tf.int64))

    def listing():  # the first error may cancel the other task before that fails
        message = message_of(channel.call, concrete, [tensors.encode_int(7)], LIMIT)
        message = error_texts.without_function_tags(message)
        return not message.startswith("indices") and message

    message = until(listing)
    assert error_texts.root_cause(message).startswith("indices = 7 is not in [0, 2)"), message


def test_a_request_to_a_dead_task_is_said_to_have_failed(connect, servers):
    variable = counter(connect(servers.cluster(workers=1)))
    servers.kill("ps", 0)

    def read():
        with own_executor():
            return message_of(variable.numpy, kind=tf.errors.UnavailableError)

    assert error_texts.says_request_failed(in_background(read).result(LIMIT))
