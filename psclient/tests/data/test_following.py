"""`follow=True` waits for new files, and reads each once."""

import json
import os

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import psclient
from psclient import ShardedDataset
from psclient.data.readers import following
from psclient.tests.support import LIMIT, in_background, until

pytestmark = pytest.mark.shared_client


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(following, "_STILL_SECONDS", 0.05)


def write(path, numbers):
    hidden = path.with_name(".unfinished")
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"n": numbers}), hidden)
    elif path.suffix == ".csv":
        hidden.write_text("\n".join(map(str, ["n", *numbers])))
    else:
        with tf.io.TFRecordWriter(str(hidden)) as writer:
            for number in numbers:
                writer.write(str(number))
    hidden.rename(path)


def followed(kind, folder, **options):
    columns = [] if kind == "tfrecords" else [{"n": tf.int64}]
    return getattr(ShardedDataset, f"from_{kind}")(folder, 2, *columns, follow=True, **options)


def total(batch):
    return tf.reduce_sum(batch["n"] if isinstance(batch, dict) else tf.strings.to_number(batch))


def waiting_epoch(client, data):
    reports = []
    epoch = in_background(lambda: client.run_epoch(total, data, progress=reports.append))
    until(lambda: len(reports) > 2 or epoch.done())
    assert not epoch.done()
    return epoch


@pytest.mark.parametrize("kind", ["csv", "parquet", "tfrecords"])
def test_each_file_is_read_once_across_restarts(client, tmp_path, kind):
    data = followed(kind, tmp_path, shuffle=True)
    epoch = waiting_epoch(client, data)
    write(tmp_path / f"m.{kind}", [1, 2, 3])
    assert epoch.result(LIMIT).total == 6
    write(tmp_path / f"a.{kind}", [10])
    (again := followed(kind, tmp_path)).deserialize(data.serialize())
    assert client.run_epoch(total, again).total == 10
    assert sum(map(total, again)) == 16
    (tmp_path / f"m.{kind}").unlink()
    write(tmp_path / f"z.{kind}", [100])
    assert client.run_epoch(total, again).total == 100


def test_a_restart_in_mid_epoch_after_files_have_come_and_gone(solo, tmp_path):
    def step(batch):
        tf.debugging.assert_none_equal(batch["n"], np.int64(7))
        return total(batch)

    write(tmp_path / "b.csv", [1, 2])
    write(tmp_path / "c.csv", [5, 6, 7, 8])
    client, data = solo(), followed("csv", tmp_path)
    with pytest.raises(tf.errors.InvalidArgumentError):
        client.run_epoch(step, data)
    assert json.loads(position := data.serialize())["finished"] == [0]
    (tmp_path / "b.csv").unlink()
    write(tmp_path / "a.csv", [100])
    (again := followed("csv", tmp_path)).deserialize(position)
    assert [client.run_epoch(total, again).total for _ in range(2)] == [29, 100]
    write(tmp_path / "c.csv", [5, 6, 7, 8, 9])
    with pytest.raises(ValueError, match="c.csv had 9 bytes when follow=True took it, and has 11"):
        client.run_epoch(total, again)


@pytest.mark.parametrize("kind", ["csv", "parquet", "tfrecords"])
def test_a_name_that_is_used_again_is_refused_but_a_copy_is_not(client, tmp_path, kind):
    write(first := tmp_path / f"a.{kind}", [1, 2])
    data, size = followed(kind, tmp_path), first.stat().st_size
    assert client.run_epoch(total, data).total == 3
    os.utime(first, (1, 1))
    write(tmp_path / f"b.{kind}", [10])
    assert client.run_epoch(total, data).total == 10
    write(first, [3, 4])
    os.utime(first, (2, 2))  # since times count in seconds, and this test waits less
    assert first.stat().st_size == size
    (again := followed(kind, tmp_path)).deserialize(data.serialize())
    for each in data, again:
        with pytest.raises(ValueError, match=f"a.{kind} has been read .* other content"):
            client.run_epoch(total, each)
    first.rename(tmp_path / f"c.{kind}")
    assert client.run_epoch(total, again).total == 7


def test_a_parquet_file_is_taken_once_it_is_whole_and_must_keep_the_types(client, tmp_path):
    write(tmp_path / "a.parquet", [1])
    data = ShardedDataset.from_parquet(tmp_path, 2, follow=True)
    with pq.ParquetWriter(tmp_path / "b.parquet", pa.schema({"n": pa.int32()})) as writer:
        writer.write_table(pa.table({"n": np.int32([20])}))
        assert client.run_epoch(total, data).total == 1
        epoch = waiting_epoch(client, data)
    assert epoch.result(LIMIT).total == 20
    write(tmp_path / "c.parquet", [2.5])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(following, "_UNREADABLE_SECONDS", 0)
        with pytest.raises(ValueError, match="'n' has another type in .*c.parquet"):
            client.run_epoch(total, data)


@pytest.mark.parametrize("ending", ["cancel_all", "close"])
def test_the_wait_can_be_ended(client, tmp_path, ending):
    epoch = waiting_epoch(client, followed("csv", tmp_path))
    getattr(client, ending)()
    assert ("cancelled" if ending == "cancel_all" else "closed") in str(epoch.exception(LIMIT))


def test_one_fit_trains_online(client, tmp_path):
    with client.strategy.scope():
        model = keras.Sequential(
            [keras.Input((), dtype="int64"), keras.layers.Embedding(12, 1, "zeros")]
        )
        model.compile(keras.optimizers.SGD(2.0), lambda _, y: -y)
    data = followed("csv", tmp_path).map(lambda batch: (batch["n"], tf.ones_like(batch["n"])))
    fit = in_background(
        lambda: psclient.keras.Trainer(model, client).fit(
            data, steps_per_epoch=3, epochs=2, verbose=0
        )
    )
    for number, rows in enumerate(np.arange(12).reshape(3, 4)):
        write(tmp_path / f"{number}.csv", rows)
        until(lambda number=number: data.epoch > number or fit.done())
    assert fit.result(LIMIT).epoch == [0, 1]
    assert model.get_weights()[0].ravel().tolist() == [1] * 12  # one step for each row


@pytest.mark.parametrize("kind", ["csv", "tfrecords"])
def test_an_unread_file_that_is_gone_fails_the_epoch_and_the_folder_can_move(solo, tmp_path, kind):
    def step(batch):
        tf.debugging.assert_less(tf.cast(total(batch), tf.int32), 1000)
        return total(batch)

    (folder := tmp_path / "here").mkdir()
    for name, numbers in {"a": [1, 2], "b": [1000], "c": [10]}.items():
        write(folder / f"{name}.{kind}", numbers)
    client, data = solo(), followed(kind, folder)
    with pytest.raises(tf.errors.InvalidArgumentError):
        client.run_epoch(step, data)
    (folder / f"b.{kind}").unlink()
    position = data.serialize()
    with pytest.raises(tf.errors.OpError, match=f"b.{kind}"):
        client.run_epoch(step, data)
    (again := followed(kind, folder := folder.rename(tmp_path / "there"))).deserialize(position)
    with pytest.raises(FileNotFoundError, match=f"b.{kind} is gone"):
        client.run_epoch(step, again)
    write(folder / f"b.{kind}", ["0020"])  # mended, at the same size
    write(folder / f"d.{kind}", [100])
    again.deserialize(position)
    assert [client.run_epoch(step, again).total for _ in range(2)] == [33, 100]


def test_another_batch_size_that_moves_the_shards_is_refused(solo, tmp_path):
    pq.write_table(pa.table({"n": range(16)}), tmp_path / "a", row_group_size=1)
    data = ShardedDataset.from_parquet(tmp_path, 4, follow=True)
    with pytest.raises(tf.errors.InvalidArgumentError):
        solo().run_epoch(
            lambda rows: [tf.debugging.assert_less(total(rows), np.int64(7))][1:], data
        )
    with pytest.raises(ValueError, match="another batch size"):
        followed("parquet", tmp_path).deserialize(data.serialize())
