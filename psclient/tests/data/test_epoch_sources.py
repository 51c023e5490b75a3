"""Shards from files and arrays."""

import collections
import gzip

import numpy as np
import pytest
import tensorflow as tf

from psclient import ShardedDataset

pytestmark = pytest.mark.shared_client
COLUMNS = {"user_id": tf.int64, "rating": tf.float32}


def write_records(path, numbers):
    with tf.io.TFRecordWriter(str(path), "GZIP" if path.suffix == ".gz" else "") as writer:
        for number in numbers:
            example = tf.train.Example()
            example.features.feature["n"].int64_list.value.append(number)
            writer.write(example.SerializeToString())


def records(pattern):
    return ShardedDataset.from_tfrecords(pattern, 2, {"n": tf.io.FixedLenFeature([], tf.int64)})


def column_sums(batch):
    return {name: tf.reduce_sum(column) for name, column in batch.items()}


def test_tfrecords_by_a_relative_pattern(client, tmp_path, monkeypatch):
    for name, numbers in {"a.rec": [1, 2, 3], "b.rec": [], "c.rec.gz": [10]}.items():
        write_records(tmp_path / name, numbers)
    monkeypatch.chdir(tmp_path)
    assert client.run_epoch(column_sums, records("*.rec*")).total == {"n": 16}


def test_arrays_of_one_kind_keep_their_own_values():
    rows = np.arange(11)
    arrays = {name: np.stack([rows, -rows], 1) * n for n, name in enumerate("abc")}
    arrays |= {name: np.char.add(name, rows.astype(str)) for name in "def"}
    batches = [*ShardedDataset.from_arrays(arrays, 3, shard_size=7)]
    assert [len(batch["a"]) for batch in batches] == [3, 3, 1, 3, 1]
    for name, array in arrays.items():
        found = np.concatenate([batch[name] for batch in batches])
        np.testing.assert_array_equal(found.astype(array.dtype), array)
    with pytest.raises(ValueError, match="cannot hold an array of type datetime64"):
        ShardedDataset.from_arrays(rows.astype("datetime64[D]"), 3)


def test_text(client, tmp_path):
    (tmp_path / "a [1].txt").write_bytes(b"one\r\ntwo\n\nthree")
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress(b"four\n"))

    def step(lines):
        return tf.size(lines), tf.reduce_sum(tf.strings.length(lines))

    assert client.run_epoch(step, ShardedDataset.from_text(tmp_path / "*", 3)).total == (5, 15)
    assert client.run_epoch(step, ShardedDataset.from_text(tmp_path / "a [1].txt", 3)).total == (
        4,
        11,
    )


def test_arrays(client):
    arrays = {"x": np.ones([1001, 3], np.float32), "y": (np.arange(1001), np.array(["ab"] * 1001))}

    def step(batch):
        y, words = batch["y"]
        return (
            tf.reduce_sum(batch["x"], 0),
            tf.reduce_sum(y),
            tf.reduce_sum(tf.strings.length(words)),
        )

    result = client.run_epoch(step, ShardedDataset.from_arrays(arrays, 10, shuffle=True))
    np.testing.assert_equal((result.batches, result.total), (101, ([1001] * 3, 500_500, 2002)))
    with pytest.raises(ValueError, match="one length"):
        ShardedDataset.from_arrays((np.ones(2), np.ones(3)), 1)
    with pytest.raises(ValueError, match="batch_size"):
        ShardedDataset.from_arrays(np.ones(2), 0)


def test_csv_as_people_save_it(client, tmp_path):
    for name, text in {
        "clean": "user_id,movie,rating\n1,a,2.5\n20,b,4\n",
        "excel": '\ufeffUser ID;Movie;RATING;;\r\n1;"a;b";2.5;;\r\n;;;;\r\n20;b;4;;\r\n',
        "titled": "My ratings\n\nrating\tuserId\n2.5\t1\n\n4\t20",
    }.items():
        (tmp_path / name).write_bytes(text.encode())
        result = client.run_epoch(column_sums, ShardedDataset.from_csv(tmp_path / name, 8, COLUMNS))
        assert result.total == {"user_id": 21, "rating": 6.5}, name


def test_csv_names_that_differ_only_in_punctuation(client, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("growth %,growth\n1,20\n")
    data = ShardedDataset.from_csv(path, 8, {"growth": tf.int64, "growth %": tf.int64})
    assert client.run_epoch(column_sums, data).total == {"growth": 20, "growth %": 1}
    with pytest.raises(ValueError, match=r"no header with \['growth!'\]"):
        ShardedDataset.from_csv(path, 8, {"growth": tf.int64, "growth!": tf.int64})


def test_named_tuples_of_arrays_and_lists_of_paths(client, tmp_path):
    pair = collections.namedtuple("Pair", "x y")(np.ones(4), np.zeros(4))
    assert (
        client.run_epoch(lambda b: tf.reduce_sum(b.x), ShardedDataset.from_arrays(pair, 3)).total
        == 4
    )
    (tmp_path / "a").write_text("line\n")
    groups = ShardedDataset([[tmp_path / "a"] * n for n in (1, 2)], tf.data.TextLineDataset)
    assert client.run_epoch(tf.size, groups).total == 3


def test_csv_defaults_and_empty_files(client, tmp_path):
    (tmp_path / "a.csv").write_text("user_id,rating\n1,\n2,4\n")
    (tmp_path / "b.csv").write_text("")
    data = ShardedDataset.from_csv(tmp_path / "*.csv", 8, {**COLUMNS, "rating": 0.5})
    assert client.run_epoch(column_sums, data).total == {"user_id": 3, "rating": 4.5}


def test_a_pattern_that_matches_nothing_is_refused_at_once(tmp_path):
    for pattern in (tmp_path / "*.rec", tmp_path / "absent" / "*", tmp_path):
        with pytest.raises(FileNotFoundError, match=f"No file matches {tmp_path}"):
            records(pattern)


def test_missing_and_corrupt_files_fail_the_epoch_by_name(client, tmp_path):
    for name in ("a.rec", "b.rec"):
        write_records(tmp_path / name, [1, 2, 3])
    data, victim = records(tmp_path / "*.rec"), tmp_path / "b.rec"
    whole = victim.read_bytes()
    victim.unlink()
    with pytest.raises(tf.errors.NotFoundError, match=rf"shard 1 \({victim}\)"):
        client.run_epoch(column_sums, data)
    victim.write_bytes(whole[:-9])
    with pytest.raises(tf.errors.DataLossError, match=rf"shard 1 \({victim}\)"):
        client.run_epoch(column_sums, data)
    victim.write_bytes(whole)
    assert client.run_epoch(column_sums, data).total == {"n": 12}

    (tmp_path / "c.csv").write_text("user_id;rating\n1;2,5\n")
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"c.csv\).*not a valid float: 2,5"):
        client.run_epoch(column_sums, ShardedDataset.from_csv(tmp_path / "c.csv", 8, COLUMNS))
