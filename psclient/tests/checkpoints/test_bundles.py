"""TensorFlow reads the bundles that psclient writes, and the other way round."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from psclient.checkpoints import bundle_index, bundle_writer, tables
from psclient.checkpoints.bundle import Bundle
from psclient.checkpoints.bundle_index import StoredTensor
from psclient.checkpoints.bundle_writer import BundleWriter
from psclient.store.specs import DTYPES

# Each number of bytes in the key of a slice, up to that of a table with a trillion rows.
STARTS = [0, *(2**bits + by for bits in (6, 13, 20, 27, 34, 41) for by in (-1, 0))]


def test_an_index_is_what_tensorflow_writes_for_the_same_slices(tmp_path):
    whole = StoredTensor("a/é", tf.float32, (2**42, 2))
    slices = [whole.with_rows(range(start, start + 1)) for start in STARTS]
    values = [np.full((1, 2), number, "float32") for number in range(len(slices))]
    specs, keys = [each.slice_spec for each in slices], [whole.key] * len(slices)
    theirs, ours = str(tmp_path / "theirs"), str(tmp_path / "ours")
    tf.raw_ops.SaveV2(
        prefix=theirs,
        tensor_names=[*keys, "text"],
        shape_and_slices=[*specs, ""],
        tensors=[*values, b"some\0text" * 99],
    )
    with BundleWriter(ours, ()) as files:
        for each, value in zip(slices, values, strict=True):
            files.add(each, value)
        files.add_text("text", b"some\0text" * 99)
        files.finish()
    assert Bundle(ours).tensors == Bundle(theirs).tensors
    assert Bundle(theirs).read_text("text") == b"some\0text" * 99
    np.testing.assert_equal([*map(np.asarray, Bundle(ours).restore(slices))], values)


def test_tensorflow_finds_each_of_many_tensors(tmp_path):
    with BundleWriter(path := str(tmp_path / "many"), ()) as files:
        for number in range(3000):
            files.add_array(f"key {number}", np.array(number))
        files.finish()
    reader = tf.train.load_checkpoint(path)
    assert [reader.get_tensor(f"key {number}") for number in range(3000)] == [*range(3000)]


def test_no_change_of_an_index_goes_unnoticed():
    tensors = [StoredTensor("a", tf.int64, (3,), None, 0, 0, 24, 7)]
    whole = bundle_index.encode(tensors, 1)
    for at in range(len(whole)):
        for data in whole[:at], whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :]:
            try:
                assert bundle_index.decode(data) == ({"a": tensors}, 1)  # it was only padding
            except ValueError:
                pass


@pytest.mark.shared_client
def test_plain_tensorflow_reads_every_type_of_stored_variable(client, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "PIECE_BYTES", 5000)
    monkeypatch.setattr(bundle_writer, "FILE_BYTES", 100_000)
    monkeypatch.setattr("psclient.checkpoints.transfers._BATCH_BYTES", 20_000)
    values = {name: (np.arange(20_000) % 97).reshape(-1, 2, 2).astype(name) for name in DTYPES}
    values |= {"scalar": np.float32(3), "empty": np.zeros((0, 4), "float32")}
    with client.strategy.scope():
        variables = {
            name: keras.Variable(each, dtype=each.dtype.name) for name, each in values.items()
        }
    checkpointer = client.checkpoint(tmp_path, **variables)
    reader = tf.train.load_checkpoint(checkpointer.save())
    assert len(list(tmp_path.glob("*.data-*"))) > 5
    for variable in variables.values():
        variable.assign(np.zeros(variable.shape, variable.dtype))
    checkpointer.restore()
    for name, value in values.items():
        np.testing.assert_array_equal(
            reader.get_tensor(f"{name}/.ATTRIBUTES/VARIABLE_VALUE"), value
        )
        np.testing.assert_array_equal(variables[name].numpy(), value)
