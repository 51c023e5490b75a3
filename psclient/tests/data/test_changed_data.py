"""A position is restored on data that may have changed: it resumes exactly, or is refused."""

import gzip
import json
import shutil
import tempfile
import warnings

import numpy as np
import pytest
import tensorflow as tf

from psclient import ShardedDataset
from psclient.data.sharded import dataset_internals

pytestmark = pytest.mark.shared_client
# What the first release wrote after 28 records, for both `from_text` and `from_csv`.
FORMAT_1 = (
    '{"version": 1, "shards": 3, "seed": null, "epoch": 0, "batches": 7, "finished": [0], '
    '"positions": [[1, 2]], "sums": [378]}'
)


def write(path, numbers):
    """Writes a line for each number. All numbers have one width, so the files have one size."""
    path.parent.mkdir(exist_ok=True)
    lines = [f"{number:03}" for number in numbers]
    if path.suffix == ".rec":
        with tf.io.TFRecordWriter(str(path)) as writer:
            for line in lines:
                writer.write(line)
    else:
        path.write_text("\n".join(["n"] * (path.suffix == ".csv") + lines) + "\n")


@pytest.fixture
def folder(tmp_path):
    """The numbers below 60, in the files b, c and d of each kind."""
    for index, name in enumerate("bcd"):
        for kind in ("txt", "csv", "rec"):
            write(tmp_path / "monday" / f"{name}.{kind}", range(20 * index, 20 * index + 20))
    return tmp_path / "monday"


def lines_of(size):
    return lambda path: tf.data.TextLineDataset(path).batch(size)


FILE_READERS = {
    "text": lambda f, size, **order: ShardedDataset.from_text(f / "*.txt", size, **order),
    "csv": lambda f, size: ShardedDataset.from_csv(f / "*.csv", size, {"n": tf.int64}),
    "rec": lambda f, size: ShardedDataset.from_tfrecords(f / "*.rec", size),
    "files": lambda f, size: ShardedDataset.from_files(f / "*.txt", lines_of(size)),
    "paths": lambda f, size: ShardedDataset(sorted(f.glob("*.txt")), lines_of(size)),
}
READERS = {
    **FILE_READERS,
    "arrays": lambda _, size: ShardedDataset.from_arrays(np.arange(60), size, shard_size=20),
}
text = READERS["text"]


def total(batch):
    numbers = batch["n"] if isinstance(batch, dict) else batch
    is_text = numbers.dtype == tf.string
    return tf.reduce_sum(tf.strings.to_number(numbers, tf.int64) if is_text else numbers)


def position_in(data, finished=(0,), partly=(1,)):
    """Returns the position of `data` after some whole shards, and two batches of some others."""
    positions = dataset_internals(data).epoch_state.positions
    for shard in finished:
        positions.acknowledge(shard, 5, finished=True)
    for shard in partly:
        positions.acknowledge(shard, 2, finished=False)
    return data.serialize()


def assert_resumes(data, position):
    data.deserialize(position.encode())
    now, saved = json.loads(data.serialize()), json.loads(position)
    assert all(now[key] == saved[key] for key in ("epoch", "batches", "finished", "positions"))


def assert_refused(data, position, message):
    before = data.serialize()
    with pytest.raises(ValueError, match=message):
        data.deserialize(position)
    assert data.serialize() == before


@pytest.mark.parametrize("kind", READERS)
def test_each_reader_refuses_another_batch_size_and_resumes_in_another_folder(client, folder, kind):
    position = position_in(READERS[kind](folder, 4))
    assert_refused(READERS[kind](folder, 5), position, "batch size was 4, and is now 5")
    data = READERS[kind](folder.rename(folder.with_name("moved")), 4)
    assert_resumes(data, position)
    assert client.run_epoch(total, data).total == sum(range(28, 60))


@pytest.mark.parametrize("kind", ["text", "csv"])
def test_a_position_of_format_1_resumes(client, folder, kind):
    data = READERS[kind](folder, 4)
    data.deserialize(FORMAT_1)
    result = client.run_epoch(total, data)
    assert (result.batches, result.total) == (15, sum(range(60)))
    write(folder / "e.txt", [1])
    assert_refused(text(folder, 4), FORMAT_1, "in 3 shards, but the ShardedDataset has 4")


@pytest.mark.parametrize("kind", FILE_READERS)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda at: write(at("a"), [7]), r"has 4\. Shard 0 was b\.\w+ .*now a\..*added"),
        (lambda at: at("b").unlink(), r"has 2\. Shard 0 was b\.\w+ .*now c\..*removed"),
        (lambda at: [at(n).unlink() for n in "cd"], r"Shard 1 was c\..*has been removed"),
        (lambda at: at("b").rename(at("e")), r"Shard 0 was b\..*now c\..*another order"),
        (lambda at: write(at("c"), range(9)), r"c\.\w+ \(\d+ bytes.*now c\..*changed in size"),
        (lambda at: write(at("b"), range(19, -1, -1)), r"Shard 0 was b\..*changed in content"),
    ],
)
def test_changes_to_begun_files_are_named(folder, kind, change, message):
    position = position_in(READERS[kind](folder, 4))
    change(lambda name: folder / f"{name}.{kind if kind in ('csv', 'rec') else 'txt'}")
    assert_refused(READERS[kind](folder, 4), position, message)


def test_another_reader_is_named(folder):
    position = position_in(READERS["csv"](folder, 4))
    data = ShardedDataset.from_text(folder / "*.csv", 4)
    assert_refused(data, position, "reader was from_csv, and is now from_text")


def test_a_refused_dataset_resumes_once_the_file_is_put_back(folder):
    position, data = position_in(text(folder, 4)), text(folder, 4)
    write(folder / "b.txt", [1])
    assert_refused(data, position, "80 bytes.*4 bytes")
    write(folder / "b.txt", range(20))
    assert_resumes(data, position)


def test_changes_that_skip_and_repeat_nothing_are_accepted(client, folder):
    position = position_in(text(folder, 4, shuffle=True), partly=())
    (folder / "b.txt").rename(folder / "a.txt")
    write(folder / "d.txt", [100])
    write(folder / "e.txt", [200])
    data = text(folder, 7)
    assert_resumes(data, position)
    assert client.run_epoch(total, data).total == sum(range(20, 40)) + 300


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("ended", [True, False])
def test_a_position_between_epochs_fits_any_data(client, folder, version, ended):
    """`fit` calls `on_epoch_end` with every shard finished, before it starts the next epoch."""
    old = text(folder, 4)
    position_in(old, finished=range(3), partly=())
    if ended:
        client.run_epoch(total, old)
    data = ShardedDataset.from_arrays(np.arange(10), 5)
    data.deserialize(json.dumps({**json.loads(old.serialize()), "version": version}))
    assert data.epoch == 1
    result = client.run_epoch(total, data)
    assert (result.batches, result.total) == (2, 45)


@pytest.mark.parametrize("dtype", [np.int64, np.float32, str, object])
def test_changes_to_arrays_are_named(dtype):
    def arrays(rows, **options):
        columns = {"x": np.ones((len(rows), 50)), "y": rows.astype(dtype)}
        return ShardedDataset.from_arrays(columns, 4, **options)

    rows = np.arange(6400)
    position = position_in(arrays(rows))
    assert_resumes(arrays(rows.copy()), position)
    assert_resumes(arrays(np.arange(7000), shard_size=200), position)
    assert_refused(arrays(np.random.default_rng(0).permutation(rows)), position, "their order")
    assert_refused(arrays(rows, shard_size=100), position, "shard size was 200, and is now 100")
    assert_refused(arrays(rows[:3200]), position, "arrays was 6400, and is now 3200")


def test_arrays_that_are_shuffled_in_place_between_epochs():
    rows = np.arange(60)
    data = ShardedDataset.from_arrays(rows, 4)
    first = position_in(data)
    dataset_internals(data).epoch_state.next_epoch()
    np.random.default_rng(0).shuffle(rows)
    second = position_in(data)
    assert_resumes(ShardedDataset.from_arrays(rows.copy(), 4), second)
    assert_refused(ShardedDataset.from_arrays(np.arange(60), 4), second, "their order")
    assert_resumes(data, first)  # as `fit` does after a ps has restarted


def numbers(_):
    return tf.data.Dataset.range(20).batch(4)


def test_the_users_own_shards_are_compared_by_value():
    position = position_in(ShardedDataset([(0, "a"), (1, "b"), (2, "c")], numbers))
    assert_resumes(ShardedDataset([(np.int32(0), b"a"), (1, "b"), (9, "z")], numbers), position)
    swapped = ShardedDataset([(1, "b"), (0, "a"), (2, "c")], numbers)
    assert_refused(swapped, position, "Shard 0 was 0, 'a', and is now 1, 'b'")
    longer = ShardedDataset([(0, "a"), (1, "b"), (2, "c"), (3, "d")], numbers)
    assert_refused(longer, position, "in 3 shards, but the ShardedDataset has 4")


def test_shards_that_look_different_in_each_run_are_accepted():
    def position_and_check(position):
        with tempfile.TemporaryDirectory() as path, tempfile.NamedTemporaryFile() as file:
            file.write(gzip.compress(b"same", mtime=len(position or "")))
            file.flush()
            shards = [object(), {1: 1, "a": 2}, path, file.name, np.array([f"{path}/a"]), 0]
            data = ShardedDataset(shards, numbers)
            return assert_resumes(data, position) if position else position_in(data, range(5), ())

    position_and_check(position_and_check(None))


def test_remote_files_are_compared_by_name_and_size():
    def remote(day, **files):
        for name, content in files.items():
            tf.io.write_file(f"ram://changed-data/{day}/{name}", content)
        return ShardedDataset.from_text(f"ram://changed-data/{day}/*", 4)

    position = position_in(remote(1, a="1", b="2"))
    assert_resumes(remote(2, a="1", b="2"), position)
    assert_refused(remote(3, a="1", b="22"), position, r"b \(1 bytes\), and is now b \(2 bytes\)")
    assert_refused(remote(4, a="1", c="2"), position, "renamed")


@pytest.mark.parametrize(
    ("build", "is_checked"),
    [
        (lambda rows, n: rows.shuffle(9, 1).batch(n).map(tf.abs, 2).prefetch(1).take(9), True),
        (lambda rows, n: rows.batch(n, num_parallel_calls=2).map(tf.abs).cache().repeat(2), True),
        (lambda rows, n: rows.map(tf.range).padded_batch(n).with_options(tf.data.Options()), True),
        (lambda rows, n: rows.map(tf.range).ragged_batch(n).shuffle(3, 1), True),
        (lambda rows, n: rows.batch(n).unbatch().batch(2), False),
        (lambda rows, n: rows.batch(n).flat_map(tf.data.Dataset.from_tensor_slices), False),
    ],
)
@pytest.mark.parametrize("convert", [lambda shard: shard, lambda shard: int(str(shard))])
def test_the_batch_size_inside_a_read_fn_is_checked(build, is_checked, convert):
    def data(size):
        return ShardedDataset([20, 30], lambda n: build(tf.data.Dataset.range(convert(n)), size))

    position = position_in(data(4))
    assert_resumes(data(4), position)
    if is_checked:
        assert_refused(data(5), position, "batch size was 4, and is now 5")
    else:
        assert_resumes(data(5), position)


def test_a_check_can_be_undone_and_leaves_no_trace(client):
    def read(n):
        doubled = tf.data.Dataset.range(n).map(lambda x: tf.py_function(double, [x], tf.int64))
        return doubled.map(lambda x: tf.ensure_shape(x, [])).batch(2)

    saved = position_in(ShardedDataset([6, 6], read, shuffle=True, seed=1))
    data = ShardedDataset([6, 6], read, shuffle=True, seed=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        now = position_in(data, finished=(), partly=(0,))
        data.deserialize(saved)
        data.deserialize(now)
        assert data.serialize() == now

        def double(x):  # which `read_fn` needs, and did not have so far
            return 2 * x

        assert client.run_epoch(tf.reduce_sum, data).total == 18 + 30
    assert sum("in the client only" in str(warning.message) for warning in caught) == 1


def test_many_files_have_a_small_record_in_which_each_counts(tmp_path):
    for number in range(1500):
        write(tmp_path / "old" / f"part-{number:04}.txt", [number])
    position = position_in(text(tmp_path / "old", 4), finished=range(1400), partly=[1400])
    assert len(json.loads(position)["data"]["groups"]) <= 500
    new = shutil.copytree(tmp_path / "old", tmp_path / "new")
    for path in list(new.iterdir()):
        path.rename(path.with_name(f"renamed-{path.name}"))
    assert_resumes(text(new, 4), position)
    write(tmp_path / "old" / "part-0701.txt", [1, 2])
    assert_refused(text(tmp_path / "old", 4), position, "shards 700 to 701.*part-0701.txt")
