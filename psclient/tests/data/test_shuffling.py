"""`shuffle=True` mixes rows, random ops differ by shard and epoch, and both resume exactly."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import psclient
from psclient import ShardedDataset
from psclient.data.positions import ShardPositions
from psclient.data.readers import blocks
from psclient.data.sharded import dataset_internals
from psclient.tfcompat.data.datasets import iterator_of

SAMPLES = Path(__file__).with_name("samples")
ROWS, SHARDS, BATCH = 2400, 8, 50


def numbers(batch):
    found = batch["n"] if isinstance(batch, dict) else batch
    return tf.strings.to_number(found, tf.int64) if found.dtype == tf.string else found


def sums(batch):
    found = numbers(batch)
    return tf.size(found), tf.reduce_sum(found), tf.reduce_sum(found * found)


def sums_below(count):
    return count, sum(range(count)), sum(n * n for n in range(count))


def sorted_data(kind, folder, columns=("n",), **order):
    if kind == "arrays":
        return ShardedDataset.from_arrays(np.arange(ROWS), BATCH, shard_size=300, **order)
    for index, part in enumerate(np.arange(ROWS).reshape(SHARDS, -1)):
        path, lines = folder / str(index), [*map(str, part)]
        if kind == "parquet":
            pq.write_table(pa.table({"n": part, "text": lines}), path)
        elif kind == "tfrecords":
            with tf.io.TFRecordWriter(str(path)) as writer:
                [*map(writer.write, lines)]
        else:
            path.write_text("\n".join(["n"] * (kind == "csv") + lines))
    extra = {"csv": [{"n": tf.int64}], "parquet": [columns]}.get(kind, [])
    return getattr(ShardedDataset, f"from_{kind}")(folder, BATCH, *extra, **order)


class Log:
    """Keeps the numbers of each batch, and fails once it has `limit` of them."""

    def __init__(self, client):
        with client.strategy.scope():
            self._seen = tf.Variable(tf.zeros([0], tf.int64), shape=[None])
            self.limit = tf.Variable(1 << 30)

    def step(self, batch):
        with tf.control_dependencies([tf.debugging.assert_less(tf.size(self._seen), self.limit)]):
            self._seen.assign(tf.concat([self._seen, numbers(batch)], 0))
        return sums(batch)

    def take(self):
        seen = self._seen.numpy()
        self._seen.assign([])
        return seen


@pytest.mark.parametrize("kind", ["arrays", "csv", "parquet", "text", "tfrecords"])
def test_rows_are_mixed_anew_each_epoch_and_resume_exactly(solo, tmp_path, kind):
    client, data = solo(), sorted_data(kind, tmp_path, shuffle=True, seed=1)
    log, start = Log(client), data.serialize()
    assert [client.run_epoch(log.step, data).total for _ in range(2)] == [sums_below(ROWS)] * 2
    first, second = log.take().reshape(2, -1, BATCH)
    assert min(len({*batch // 300}) for batch in first) >= 3  # shards
    assert not {*map(frozenset, first)} & {*map(frozenset, second)}
    assert np.concatenate([*map(numbers, data)]).tolist() == [*range(ROWS)]

    data.deserialize(start)
    log.limit.assign(7 * BATCH)
    with pytest.raises(tf.errors.InvalidArgumentError):
        client.run_epoch(log.step, data)
    assert {*map(tuple, log.take().reshape(-1, BATCH))} < {*map(tuple, first)}
    log.limit.assign(1 << 30)
    again = sorted_data(kind, tmp_path, shuffle=kind == "csv", seed=2)
    again.deserialize(data.serialize())
    assert client.run_epoch(log.step, again).total == sums_below(ROWS)
    assert len(log.take()) == ROWS - 7 * BATCH


def test_a_mixed_epoch_refuses_other_columns_and_a_longer_file(solo, tmp_path):
    client, data = solo(), sorted_data("parquet", tmp_path, shuffle=True)
    (log := Log(client)).limit.assign(BATCH)
    with pytest.raises(tf.errors.InvalidArgumentError):
        client.run_epoch(log.step, data)
    with pytest.raises(ValueError, match="reader was from_parquet, mixing the columns"):
        sorted_data("parquet", tmp_path, ["n", "text"]).deserialize(data.serialize())
    data = sorted_data("csv", tmp_path, shuffle=True)
    log.take()
    with pytest.raises(tf.errors.InvalidArgumentError):
        client.run_epoch(log.step, data)
    [index, _], *_ = json.loads(data.serialize())["positions"]
    with (tmp_path / str(index)).open("a") as file:
        file.write("\n7")
    log.limit.assign(1 << 30)
    with pytest.raises(ValueError, match=f"{index} had .* bytes when this epoch began to read it"):
        client.run_epoch(log.step, data)


def test_the_buffer_is_bounded_and_does_not_depend_on_how_a_file_is_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "_BUFFER_BYTES", 100_000)
    count, orders = 6000, []
    words = ["x" * (n % 7 * 20) for n in range(count)]
    table = pa.table(
        {"n": range(count), "word": words, "list": [[n] * (n % 3) for n in range(count)]}
    )
    for options in ({}, {"use_dictionary": False, "row_group_size": 37}):
        pq.write_table(table, tmp_path / "a", **options)
        data = dataset_internals(ShardedDataset.from_parquet(tmp_path / "a", count))
        small = dataset_internals(ShardedDataset.from_parquet(tmp_path / "a", 64))
        (positions := ShardPositions(1, seed=5)).prepare(5, 1, True, False)
        opener = small.reader.opener(0, data.usual_layout, positions)  # all groups as one shard
        handle = opener.function(tf.constant(0, tf.int64), tf.constant(False), *opener.arguments)
        batches = [*iterator_of(handle, opener.element_spec)]
        for batch in batches:
            found = batch["n"].numpy().tolist()
            assert batch["word"].numpy().tolist() == [words[n].encode() for n in found]
            assert batch["list"].to_list() == [[n] * (n % 3) for n in found]
        orders.append(np.concatenate([batch["n"] for batch in batches]))
    assert orders[0].tolist() == orders[1].tolist() and sorted(orders[0]) == [*range(count)]
    assert 500 < np.abs(orders[0] - np.arange(count)).max() < 1300


@pytest.mark.parametrize(("count", "workers"), [(1, 3), (5, 2), (9, 1), (64, 20), (1000, 7)])
def test_groups_hold_each_shard_once_and_keep_every_worker_busy(count, workers):
    (positions := ShardPositions(count, seed=1)).prepare(0, workers, True, False)
    groups = [*map(positions.group, positions.remaining())]
    assert sorted(shard for group in groups for shard in group) == [*range(count)]
    assert len(groups) >= min(count, workers) and max(map(len, groups)) <= 4
    positions.count += 2
    assert [*map(positions.group, sorted(positions.remaining())[-2:])] == [[count], [count + 1]]


@pytest.mark.parametrize("kind", ["csv", "parquet"])
@pytest.mark.shared_client
def test_a_shuffled_position_of_format_2_resumes_exactly(client, tmp_path, kind):
    """d8a6526 saved the samples. It shuffled only shards, and so does the rest of that epoch."""
    rows = (
        f'{n},"{"two" * 9}\nlines, {"and" * 9}"\n' + "\n,\n" * (n % 7 == 0) for n in range(40_000)
    )
    (tmp_path / "numbers.csv").write_text("Title\nn,note\n" + "".join(rows))
    path = (tmp_path if kind == "csv" else SAMPLES) / f"numbers.{kind}"
    read = getattr(ShardedDataset, f"from_{kind}")
    first, data = (read(path, 64, {"n": tf.int64}, shuffle=True) for _ in range(2))
    saved = (SAMPLES / f"format-2-{kind}.json").read_text()
    assert json.loads(saved)["finished"] and json.loads(saved)["positions"]
    first.deserialize(saved)
    data.deserialize(first.serialize())
    assert [client.run_epoch(sums, data).total for _ in range(2)] == [sums_below(40_000)] * 2


def test_seeded_random_ops_differ_by_shard_and_epoch_and_repeat_by_run(solo):
    def run():
        tf.random.set_seed(3)
        data = ShardedDataset.from_arrays(np.arange(200), 10, shuffle=True)
        data = data.map(lambda batch: tf.random.uniform(tf.shape(batch), 0, 1 << 30, tf.int64))
        return [client.run_epoch(log.step, data) for _ in range(2)] and sorted(log.take())

    log = Log(client := solo())
    first, second = run(), run()
    assert first == second and len({*first}) == 400


def test_an_unseeded_shuffle_goes_on_in_its_order(solo):
    def dataset():
        return ShardedDataset([0], lambda n: tf.data.Dataset.range(n, 600).shuffle(600).batch(5))

    log, data, again = Log(client := solo()), dataset(), dataset()
    log.limit.assign(300)
    with pytest.raises(tf.errors.InvalidArgumentError):
        client.run_epoch(log.step, data)
    log.limit.assign(1 << 30)
    again.deserialize(data.serialize())
    for _ in range(2):
        client.run_epoch(log.step, again)
    first, second = log.take().reshape(2, -1).tolist()
    assert sorted(first) == sorted(second) == [*range(600)] and first != second


@pytest.mark.slow
def test_a_lost_worker_skips_no_mixed_row(connect, tmp_path):
    def step(batch):
        start = tf.timestamp()
        while tf.timestamp() < start + 0.05:
            pass
        return sums(batch)

    def kill_once(progress):
        if progress.batches >= 10 and not killed:
            killed.append(os.kill(cluster.pid("worker", 0), signal.SIGKILL))

    data, killed = sorted_data("csv", tmp_path, shuffle=True), []
    with psclient.LocalCluster(workers=2, restart=False) as cluster, connect(cluster) as client:
        assert client.run_epoch(step, data, progress=kill_once).total == sums_below(ROWS) and killed


def test_a_file_that_comes_back_joins_no_group_that_is_begun(tmp_path):
    def restored(position):
        data = ShardedDataset.from_text(tmp_path, 1, shuffle=True)
        data.deserialize(position or data.serialize())
        return data, dataset_internals(data).epoch_state.positions

    for name in "abcde":
        (tmp_path / name).write_text(name)
    data, positions = restored(None)
    positions.prepare(0, 2, True, False)
    shard = next(each for each in (0, 1) if 4 not in positions.group(each))
    positions.acknowledge(shard, 1, finished=False)
    (tmp_path / "e").unlink()
    data, positions = restored(data.serialize())
    positions.acknowledge(1 - shard, 1, finished=False)
    (tmp_path / "e").write_text("e")
    _, positions = restored(data.serialize())
    assert sorted(positions.remaining()) == [0, 1, 4] and 4 not in positions.group(1 - shard)
