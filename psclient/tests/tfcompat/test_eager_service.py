"""A server's gRPC interface is still as `eager_service` describes it."""

import re
from pathlib import Path

import pytest
import tensorflow as tf

from psclient.rpc import tensors
from psclient.tests.support import LIMIT
from psclient.tfcompat import eager_service

MESSAGES = [name for name, value in vars(eager_service).items() if isinstance(value, type)]


def field_numbers():
    """The numbers of each message's fields, from the C++ headers that TensorFlow ships."""
    folder = Path(tf.__file__).parent / "include/tensorflow/core/protobuf"
    text = (folder / "eager_service.pb.h").read_text() + (folder / "worker.pb.h").read_text()
    return {
        name.replace("_", ""): {
            re.sub(r"(?<=.)([A-Z])", r"_\1", field).upper(): int(number)
            for field, number in re.findall(r"\bk(\w+)FieldNumber = (\d+)", body)
        }
        for name, body in re.findall(r"(?ms)^class (?:\w+ )?(\w+) final\b(.*?)^};", text)
    }


def test_field_numbers_match_tensorflows_headers():
    theirs = field_numbers()
    assert MESSAGES
    for message in MESSAGES:
        ours = {k: v for k, v in vars(getattr(eager_service, message)).items() if k.isupper()}
        assert ours == {field: theirs[message].get(field) for field in ours}, message


def test_the_server_knows_our_methods(channel):
    assert channel.identity(LIMIT) == channel.task
    assert channel.run("NoOp", timeout=LIMIT) == []


def test_an_unknown_method_is_refused_as_unimplemented(channel):
    with pytest.raises(tf.errors.UnimplementedError):
        channel._send(channel._ping, b"", LIMIT)


def test_an_operation_without_an_id_returns_its_outputs(channel):
    (output,) = channel.run("Neg", [tensors.encode_int(5)], LIMIT, T=tf.int64)
    assert tensors.decode_array(output) == -5


def test_a_server_cuts_an_op_id_to_32_bits(channel, monkeypatch):
    op_id = eager_service.next_op_id()
    assert 1 << 30 < op_id < 1 << 31
    monkeypatch.setattr(eager_service, "next_op_id", lambda: op_id + (1 << 32))
    kept = channel.run_and_keep("Neg", [tensors.encode_int(5)], tf.int64, LIMIT, T=tf.int64)
    kept.op_id = op_id
    (output,) = channel.run("Identity", [kept], LIMIT, T=tf.int64)
    assert tensors.decode_array(output) == -5
