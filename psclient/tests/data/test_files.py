"""Which files are data, and how a large one is cut into ranges."""

import csv
import gzip
import json
import random
import tracemalloc
import zlib

import numpy as np
import pytest
import tensorflow as tf

from psclient import ShardedDataset
from psclient.data.readers import file_shards, lines

pytestmark = pytest.mark.shared_client
COUNT = 30_000
SUM = COUNT * (COUNT - 1) // 2


@pytest.fixture(autouse=True)
def small_ranges(monkeypatch):
    monkeypatch.setattr(file_shards, "_LEAST_RANGE_BYTES", 200_000)


def shard_count(data):
    return json.loads(data.serialize())["shards"]


def values(data):
    return [value for batch in data for value in batch.numpy().tolist()]


def totals(batch):
    numbers = batch["n"] if isinstance(batch, dict) else tf.strings.to_number(batch, tf.int64)
    return tf.size(numbers), tf.reduce_sum(numbers)


def write_numbers(path, header="", count=COUNT):
    path.write_text(header + "".join(f"{n:>40}\n" for n in range(count)))
    return path


def write_reviews(path, separator):
    """Most lines of this file lie within quotes, and many of those look like rows."""
    rng, pieces = random.Random(0), ["good\n", "5,fine\n", '"so" ', "x" * 30, "\n"]
    with open(path, "w", newline="") as file:
        rows = ((n, "".join(rng.choices(pieces, k=rng.randrange(9)))) for n in range(COUNT))
        csv.writer(file, delimiter=separator).writerows([("n", "review"), *rows])
    return path


def test_lists_folders_and_hidden_files(tmp_path):
    names = ["a", "day=2/b", "_SUCCESS", ".a.crc", "a.crc", "_temporary/0/c", "day=2/.hidden"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)

    def found(pattern):
        return [v.decode() for v in values(ShardedDataset.from_text(pattern, 1))]

    assert found(tmp_path) == ["a", "day=2/b"]
    assert found(tmp_path / "*") == ["a"]
    assert found(tmp_path / "*" / "*") == found(tmp_path / "day=*") == ["day=2/b"]
    assert found([tmp_path / "_S*", str(tmp_path / "a"), tmp_path / "a"]) == ["_SUCCESS", "a"]
    with pytest.raises(FileNotFoundError, match="No file matches .*absent"):
        found([tmp_path / "a", tmp_path / "absent"])
    with pytest.raises(ValueError, match="a path or a list of paths"):
        found([])


def test_compression_that_the_name_does_not_show(tmp_path):
    (tmp_path / "text").write_bytes(gzip.compress(b"one\n"))
    with tf.io.TFRecordWriter(str(tmp_path / "records"), "ZLIB") as writer:
        writer.write(b"one")
    for reader, name, kind in [
        (ShardedDataset.from_text, "text", "gzip"),
        (ShardedDataset.from_tfrecords, "records", "zlib"),
    ]:
        with pytest.raises(ValueError, match=f'{name} is compressed.*compression="{kind}"'):
            reader(tmp_path / name, 2)
        assert values(reader(tmp_path / name, 2, compression=kind)) == [b"one"]


def test_ranges_hold_each_line_once_even_after_the_file_is_rewritten(client, tmp_path):
    path, rng = tmp_path / "a.txt", random.Random(0)
    texts = [rng.randbytes(rng.choice([0, 3, 40])).hex().encode() + b"\0" for _ in range(COUNT)]
    texts[5000] = b"long" * 400_000
    path.write_bytes(b"\r\n".join(texts))
    data = ShardedDataset.from_text(path, 64)
    assert shard_count(data) > 8
    assert values(data) == texts
    for count in (COUNT, 10):
        write_numbers(path, count=count)
        assert client.run_epoch(totals, data).total == (count, sum(range(count)))


def test_ranges_of_tfrecords(client, tmp_path):
    records = [str(n).rjust(n % 90).encode() for n in range(COUNT)]
    for name, kind, part in [("a", "", records[5:]), ("b.gz", "GZIP", records[:5])]:
        with tf.io.TFRecordWriter(str(tmp_path / name), kind) as writer:
            for record in part:
                writer.write(record)
    data = ShardedDataset.from_tfrecords(tmp_path, 100)
    assert shard_count(data) > 8
    assert client.run_epoch(totals, data).total == (COUNT, SUM)


@pytest.mark.parametrize("separator", ",\t")
def test_no_range_begins_within_quotes(client, tmp_path, separator):
    data = ShardedDataset.from_csv(write_reviews(tmp_path / "a", separator), 100, {"n": tf.int64})
    reports = []
    assert client.run_epoch(totals, data, progress=reports.append).total == (COUNT, SUM)
    assert reports[-1].batches > COUNT / 100 + 1  # several ranges end with a short batch


def test_plain_servers_read_text_and_records_but_refuse_csv(connect, servers, tmp_path):
    client = connect(servers.cluster(workers=1, ps=1))
    path = write_numbers(tmp_path / "a.txt", count=6 * COUNT)
    path.write_bytes(path.read_bytes().replace(b"7\n", b"7\r\n")[:-1])
    (tmp_path / "b.gz").write_bytes(gzip.compress(b"1\n2"))
    with tf.io.TFRecordWriter(str(tmp_path / "c.gz"), "GZIP") as writer:
        writer.write(b"5")
    data = ShardedDataset.from_text([path, tmp_path / "b.gz"], 7000, shuffle=True)
    assert shard_count(data) == 4
    assert client.run_epoch(totals, data).total == (6 * COUNT + 2, sum(range(6 * COUNT)) + 3)
    records = ShardedDataset.from_tfrecords(tmp_path / "c.gz", 2)
    assert client.run_epoch(totals, records).total == (1, 5)
    lines = b"1" + b" " * 999 + b"\n"
    (tmp_path / "b.gz").write_bytes(gzip.compress(lines * 100_000, 1))  # many calls to check
    assert client.run_epoch(tf.size, ShardedDataset.from_text(tmp_path / "b.gz", 999)).total == 1e5
    for name, cut in ("b.gz", data), ("c.gz", records):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-9])
        for _ in range(2):
            with pytest.raises(tf.errors.DataLossError, match=f"{name} cannot be read to its end"):
                client.run_epoch(totals, cut)
    with pytest.raises(tf.errors.FailedPreconditionError, match="from_csv.* psclient.serve"):
        client.run_epoch(totals, ShardedDataset.from_csv(path, 9, {"n": tf.int64}, header=False))


def test_a_range_counts_lines_from_the_start_of_its_file(client, tmp_path):
    path = write_numbers(tmp_path / "a.csv", "Title\nn\n", 2 * COUNT)
    data = ShardedDataset.from_csv(path, 1000, {"n": tf.int64})
    assert shard_count(data) > 4
    assert client.run_epoch(totals, data).total == (2 * COUNT, sum(range(2 * COUNT)))
    path.write_text(path.read_text().replace(" 54321\n", " oops!\n"))
    with pytest.raises(tf.errors.InvalidArgumentError, match="a.csv, line 54324, column n.*oops!"):
        client.run_epoch(totals, data)


@pytest.mark.parametrize("kind", ["text", "csv"])
def test_a_position_of_format_1_resumes_in_whole_files(client, tmp_path, kind):
    def dataset():
        if kind == "text":
            return ShardedDataset.from_text(tmp_path / "*", 1000)
        return ShardedDataset.from_csv(tmp_path / "*", 1000, {"n": tf.int64})

    (tmp_path / "_SUCCESS").touch()
    write_numbers(tmp_path / "a", "n\n\n" * (kind == "csv"))
    first, second = dataset(), dataset()
    first.deserialize(
        '{"version": 1, "shards": 2, "seed": null, "epoch": 0, "batches": 7, "finished": [0], '
        '"positions": [[1, 7]], "sums": [7000, 24496500]}'
    )
    second.deserialize(first.serialize())
    result = client.run_epoch(totals, second)
    assert (result.batches, result.total) == (30, (COUNT, SUM))
    assert shard_count(second) == 3


def test_ranges_stay_as_they_were_until_the_epoch_ends(client, tmp_path, monkeypatch):
    monkeypatch.setattr(file_shards, "_MOST_RANGES", 4)

    def dataset():
        return ShardedDataset.from_text(tmp_path, 100).map(totals)

    def stop_halfway(count, total):
        tf.debugging.assert_less(total, count * tf.constant(COUNT // 2, tf.int64))
        return count, total

    write_numbers(tmp_path / "a")
    first = dataset().map(lambda count, total: (tf.cast(count, tf.int64), total))
    with pytest.raises(tf.errors.InvalidArgumentError):
        client.run_epoch(stop_halfway, first)
    write_numbers(tmp_path / "b")  # which doubles the size of a range
    second = dataset()
    second.deserialize(first.serialize())
    assert shard_count(second) == 8
    assert client.run_epoch(lambda count, total: (count, total), second).total == (
        2 * COUNT,
        2 * SUM,
    )
    assert shard_count(second) == 4


def test_map_uses_tables_and_has_a_position_of_its_own(client):
    words = ShardedDataset.from_arrays(np.array(["a", "b", "b", "z"]), 2, shuffle=True)
    with client.strategy.scope():
        pairs = tf.lookup.KeyValueTensorInitializer(["a", "b"], [1, 10])
        table = tf.lookup.StaticHashTable(pairs, 100)
    numbers = words.map(lambda batch: table.lookup(batch))
    assert client.run_epoch(lambda batch: tf.reduce_sum(batch), numbers).total == 121
    assert (words.epoch, numbers.epoch) == (0, 1)
    with pytest.raises(ValueError, match="'my own mistake'"):
        client.run_epoch(tf.size, words.map(lambda batch: int("my own mistake")))
    with pytest.raises(ValueError, match="fn must be a function"):
        words.map(None)


def test_the_bytes_of_a_range_are_freed(tmp_path):
    data = ShardedDataset.from_text(write_numbers(tmp_path / "a"), 500)
    values(data)
    tracemalloc.start()
    try:
        assert sum(len(batch) for batch in data) == COUNT
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < (tmp_path / "a").stat().st_size / 2


def test_two_stars_stand_for_any_depth(tmp_path):
    names = ["2024/05/c.txt", "2024/b.txt", "_day=3/d.txt", "a.txt"]
    for name in [*names, "_temporary/e.txt", "2024/f.log"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    data = ShardedDataset.from_text(tmp_path / "**/*.txt", 1)
    assert [value.decode() for value in values(data)] == names
    (tmp_path / "2024/link.txt").symlink_to(tmp_path / "gone")
    with pytest.raises(tf.errors.OpError, match="link.txt"):
        values(ShardedDataset.from_text(tmp_path / "**/*.txt", 1))


@pytest.mark.parametrize(("suffix", "bits"), [("gz", 31), ("zz", 15)])
@pytest.mark.parametrize("kind", ["csv", "text", "tfrecords"])
def test_a_compressed_file_that_ends_between_two_records_is_refused(tmp_path, kind, suffix, bits):
    write_numbers(path := tmp_path / f"a.{suffix}", "n\n")
    if kind == "tfrecords":
        with tf.io.TFRecordWriter(str(path)) as writer:
            writer.write(b"1")
    packer, columns = zlib.compressobj(wbits=bits), [{"n": tf.int64}] * (kind == "csv")
    path.write_bytes(cut := packer.compress(path.read_bytes()) + packer.flush(zlib.Z_SYNC_FLUSH))
    data = getattr(ShardedDataset, f"from_{kind}")(path, 1000, *columns)
    with pytest.raises(tf.errors.OpError, match=f"a.{suffix} cannot be read to its end: Trunc"):
        list(data)
    path.write_bytes(cut + packer.flush())
    assert len(list(data)) == {"csv": 30, "text": 31, "tfrecords": 1}[kind]


def test_a_large_file_that_grows_in_mid_epoch_fails_it_after_a_restart_too(solo, tmp_path):
    def stop_halfway(batch):
        tf.debugging.assert_less(totals(batch)[1], np.int64(50 * COUNT))
        return totals(batch)

    client, path = solo(), write_numbers(tmp_path / "a")
    data, again = (ShardedDataset.from_text(path, 100) for _ in range(2))
    with pytest.raises(tf.errors.InvalidArgumentError):
        client.run_epoch(stop_halfway, data)
    write_numbers(path, count=COUNT + 999)
    again.deserialize(data.serialize())
    for each in (data, again):
        with pytest.raises(ValueError, match="a had 1230000 bytes when this epoch began"):
            client.run_epoch(totals, each)
    write_numbers(path)
    assert client.run_epoch(totals, again).total == (COUNT, SUM)


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "LONGEST_LINE", 1000)
    monkeypatch.setattr(lines, "BLOCK_BYTES", 64)
    (path := tmp_path / "a").write_text("n\n" + "1" * 1000 + "\n2")
    datasets = ShardedDataset.from_text(path, 9), ShardedDataset.from_csv(path, 9, {"n": ""})
    assert values(datasets[0]) == [b"n", b"1" * 1000, b"2"]
    path.write_text("n\n" + "1" * 1001 + "\n2")
    for data in datasets:
        with pytest.raises(tf.errors.InvalidArgumentError, match="a has a line of more than"):
            list(data)
