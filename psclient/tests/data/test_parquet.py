"""`ShardedDataset.from_parquet`, compared with pandas."""

import datetime
import decimal
import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import psclient
from psclient.data.readers import parquet_blocks
from psclient.data.sharded import dataset_internals
from psclient.tests.support import until

pytestmark = pytest.mark.shared_client
from_parquet = psclient.ShardedDataset.from_parquet


def read(*args, **options):
    """Returns each column as a list."""
    columns = {}
    for batch in from_parquet(*args, **options):
        for name, column in batch.items():
            rows = column.to_list() if hasattr(column, "to_list") else column.numpy().tolist()
            columns.setdefault(name, []).extend(rows)
    return columns


def plain(value):
    """Returns a value from pandas as `read` would give it."""
    if isinstance(value, list | np.ndarray):
        return [plain(item) for item in value]
    return value.encode() if isinstance(value, str) else value


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)
    return path


@pytest.fixture(scope="module")
def frame():
    random, rows = np.random.default_rng(1), 1000
    words = np.array(["", "a", "né", "x" * 40, "\0b\0"], object)[random.integers(5, size=rows)]
    return pd.DataFrame(
        {
            "id": random.integers(1 << 62, size=rows),
            "small": random.integers(256, size=rows).astype("uint8"),
            "price": random.normal(size=rows).astype("float32"),
            "flag": random.random(rows) < 0.5,
            "word": words,
            "kind": pd.Categorical(words),
            "count": np.where(random.random(rows) < 0.3, np.nan, np.arange(rows)),
            "maybe": pd.array([None if n % 7 else n for n in range(rows)], "Int64"),
            "note": [None if n % 3 else f"n{n}" for n in range(rows)],
            "tags": [list(words[n : n + n % 3]) for n in range(rows)],
        },
        index=random.permutation(rows),
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": None, "row_group_size": 37, "data_page_size": 100, "index": False},
        {"compression": "gzip", "version": "1.0", "use_dictionary": False, "store_schema": False},
        {"compression": "zstd", "data_page_version": "2.0", "write_page_checksum": True},
        {"flavor": "spark", "use_compliant_nested_type": False, "row_group_size": 300},
        {
            "use_dictionary": False,
            "column_encoding": {
                "id": "DELTA_BINARY_PACKED",
                "price": "BYTE_STREAM_SPLIT",
                "word": "DELTA_BYTE_ARRAY",
                "note": "DELTA_LENGTH_BYTE_ARRAY",
            },
        },
        {"partition_cols": ["flag"], "compression": "lz4"},
    ],
)
def test_it_reads_what_pandas_reads(frame, options, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_blocks, "_BLOCK_ROWS", 100)
    frame.to_parquet(tmp_path / "data", **options)
    defaults = {"count": -1, "maybe": 0, "note": "none"}
    expected = pd.read_parquet(tmp_path / "data").fillna(defaults)
    found = read(tmp_path / "data", 24, {**dict.fromkeys(frame), **defaults})
    assert found == {name: plain(list(column)) for name, column in expected[[*frame]].items()}


def test_each_type_of_column(tmp_path):
    moment, words = datetime.datetime(1970, 1, 2, 0, 0, 1), ["a", "bc"]
    lists, day = [[1], [2, 3]], 86_401_000_000
    view = pa.string_view() if int(pa.__version__.split(".")[0]) >= 21 else pa.string()
    cases = {
        "large": (pa.array(words, pa.large_string()), tf.string, plain(words)),
        "view": (pa.array(words, view), tf.string, plain(words)),
        "bytes": (pa.array([b"\xff\0", b"ab"], pa.binary(2)), tf.string, [b"\xff\0", b"ab"]),
        "uuid": (pa.array([b"0" * 16] * 2, pa.uuid()), tf.string, [b"0" * 16] * 2),
        "codes": (pa.array([5, 5]).dictionary_encode(), tf.int64, [5, 5]),
        "u64": (pa.array([0, 2**64 - 1], pa.uint64()), tf.uint64, [0, 2**64 - 1]),
        "half": (pa.array(np.float16([0.5, 2])), tf.float16, [0.5, 2]),
        "money": (pa.array(map(decimal.Decimal, ["0.35", "-19.99"])), tf.float64, [0.35, -19.99]),
        "key": (pa.array([1, 2**60 + 1], pa.decimal128(38, 0)), tf.int64, [1, 2**60 + 1]),
        "date": (pa.array([moment.date()] * 2), tf.int64, [1, 1]),
        "ns": (pa.array([moment] * 2, pa.timestamp("ns", "UTC")), tf.int64, [day] * 2),
        "ms": (pa.array([moment] * 2, pa.timestamp("ms")), tf.int64, [day] * 2),
        "time": (pa.array([moment.time()] * 2, pa.time32("s")), tf.int64, [10**6] * 2),
        "span": (pa.array([3, 4], pa.duration("s")), tf.int64, [3 * 10**6, 4 * 10**6]),
        "long": (pa.array(lists, pa.large_list(pa.int16())), tf.int16, lists),
        "fixed": (pa.array([[1], [2]], pa.list_(pa.int32(), 1)), tf.int32, [[1], [2]]),
        "deep": (pa.array([lists, []]), tf.int64, [lists, []]),
        "empty": (pa.array([[], []], pa.list_(pa.string())), tf.string, [[], []]),
    }
    columns = {name: case[0] for name, case in cases.items()}
    path = write(tmp_path / "a.parquet", **columns, user=[{"age": 3, "home": {"zip": "x"}}] * 2)
    cases |= {"user.age": (0, tf.int64, [3, 3]), "user.home.zip": (0, tf.string, [b"x"] * 2)}
    assert read(path, 8) == {name: case[2] for name, case in cases.items()}
    specs = dataset_internals(from_parquet(path, 8)).reader.opener(0).element_spec
    assert {name: spec.dtype for name, spec in specs.items()} == {n: c[1] for n, c in cases.items()}
    assert specs["large"].shape == [None] and specs["deep"].ragged_rank == 2
    asked = {"date": tf.string, "codes": tf.string, "half": tf.float32, "user.age": np.float64}
    assert [*read(path, 1, asked).values()] == [[b"1970-01-02"] * 2, [b"5"] * 2, [0.5, 2], [3, 3]]


def test_nulls_and_values_that_do_not_fit(tmp_path):
    path = write(
        tmp_path / "a.parquet",
        x=[1.0, None, np.nan],
        n=[1 << 40, None, 2],
        kind=pa.array(["a", None, "b"]).dictionary_encode(),
        tags=[["a", None], None, []],
        nothing=[None] * 3,
        flag=[False, None, False],
        half=[0.5] * 3,
        code=pa.array([b"ab", None, b"cd"], pa.binary(2)),
    )
    assert read(path, 2, {"code": ""}) == {"code": [b"ab", b"", b"cd"]}
    assert read(path, 2, {"tags": ""}) == {"tags": [[b"a", b""], [], []]}
    filled = read(path, 2, {"x": 7, "kind": "", "tags": "?", "nothing": "-", "flag": True})
    assert [*filled.values()] == plain(
        [[1, 7, 7], ["a", "", "b"], [["a", "?"], [], []], ["-"] * 3, [False, True, False]]
    )
    np.testing.assert_equal(read(path, 2, ["x"]), {"x": [1, np.nan, np.nan]})
    for columns, message in [
        (["n"], rf"'n' of {path} has a null. .* columns={{'n': np.int64\(0\)}}"),
        ({"x": tf.float32}, "'x' of .* has a null"),
        (["tags"], "'tags' of .* has a null"),
        ({"n": 0}, "'n' of .* is int64, and does not fit int32: .*1099511627776"),
        ({"half": 0}, "'half' of .* does not fit int32: .*0.5"),
        ({"kind": 0}, "'kind' of .* does not fit int32: .*'[ab]'"),
    ]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            read(path, 2, columns)


def test_the_index_of_pandas_is_a_column_only_if_it_has_a_name(tmp_path):
    frame = pd.DataFrame({"x": [1, 2, 3], "user": [7, 3, 8]}, index=[5, 1, 2])
    frame.to_parquet(tmp_path / "unnamed")
    frame.set_index("user").to_parquet(tmp_path / "named")
    assert read(tmp_path / "unnamed", 8) == read(tmp_path / "named", 8) == frame.to_dict("list")


def test_files_that_differ(tmp_path):
    first = write(tmp_path / "1", a=np.int8([1]), b=[2], c=np.uint64([3]), d=["x"], e=[[1]])
    write(tmp_path / "2", e=[1], d=[4], c=[-3], b=[2.5], a=np.int32([1 << 20]), new=["n"])
    write(tmp_path / "3", a=pa.array([], pa.string()))
    columns = {"a": None, "b": None, "c": None, "d": tf.string, "new": "old"}
    assert [*read(tmp_path, 8, columns).values()] == plain(
        [[1, 1 << 20], [2, 2.5], [3, -3], ["x", "4"], ["old", "n"]]
    )
    for name, message in [
        ("new", f"{first} has no column 'new', which .*2 has"),
        ("d", f"'d' is string in {first} and int64 in .*2. Give it a dtype"),
        ("e", "'e' is list<.*> in .*1 and int64 in .*2"),
    ]:
        with pytest.raises(ValueError, match=message):
            from_parquet(tmp_path, 8, [name])


def test_folders_patterns_lists_and_urls(tmp_path):
    root = tmp_path / "run=1" / "my table [new]"
    one = write(root / "day=1/city=S%C3%A3o%2FP/part-0.snappy.parquet", x=[1])
    two = write(root / "day=02/city=__HIVE_DEFAULT_PARTITION__/000000_0", x=[2])
    write(root / "_temporary/0/part-1.parquet", x=[3])
    for name in ("_SUCCESS", ".part-0.snappy.parquet.crc", "day=1_$folder$"):
        (root / name).write_text("not data")
    two.with_name("000001_0").touch()

    columns = {"x": tf.int64, "day": None, "city": "?", "run": 0}
    expected = {"x": [2, 1], "day": [2, 1], "city": [b"?", "São/P".encode()], "run": [1, 1]}
    for pattern in (root, f"{tmp_path}/*/*/*", root.as_uri(), f"file://{root}/", [two, one, two]):
        assert read(pattern, 8, columns) == expected
    assert read(root / "day=1", 8) == {"x": [1], "city": ["São/P".encode()]}
    assert read(f"file://{tmp_path}/**/*.parquet", 8, ["day"]) == {"day": [1]}
    assert read(one, 8) == {"x": [1]}
    write(tmp_path / "other/_day=3/a.parquet", x=[4])
    assert read(tmp_path / "other", 8) == {"x": [4], "_day": [3]}


def test_an_object_store_is_read_through_its_file_system(client, tmp_path, monkeypatch):
    write(tmp_path / "bucket/table/day=4/a.parquet", x=[1, 2])
    store, asked = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem()), []

    class FileSystem:
        def from_uri(uri):
            asked.append(uri)
            return store, "bucket/table/*/*.parquet"

    with monkeypatch.context() as patch:
        patch.setattr(pyarrow.fs, "FileSystem", FileSystem)
        data = from_parquet("mock://me:secret@bucket/table/*/*.parquet?region=here", 8)
    assert asked == ["mock://me:secret@bucket/table/%2A/%2A.parquet?region=here"]
    assert [*dataset_internals(data).usual_layout.source.files] == [
        "mock://bucket/table/day=4/a.parquet"
    ]
    assert client.run_epoch(lambda rows: tf.reduce_sum(rows["x"] * rows["day"]), data).total == 12


def test_shards_and_batches(tmp_path):
    pq.write_table(pa.table({"x": np.arange(40_000)}), tmp_path / "a", row_group_size=100)
    pq.write_table(pa.table({"x": np.arange(40_000)}), tmp_path / "b", row_group_size=39_000)
    sizes = [[len(b["x"]) for b in list(from_parquet(tmp_path / n, 1024))] for n in "ab"]
    assert sizes == [[1024, 1024, 452] * 16, [1024] * 38 + [88, 1000]]


def test_wrong_arguments_and_files_are_refused_at_once(tmp_path):
    path = write(tmp_path / "a.parquet", x=[1], pairs=[[{"k": 1}]])
    (tmp_path / "b.csv").write_text("x\n1\n2\n3\n4\n")
    (tmp_path / "delta/_delta_log").mkdir(parents=True)
    (tmp_path / "hudi/.hoodie").mkdir(parents=True)
    for arguments, error, message in [
        ((tmp_path / "*.pq", 8), FileNotFoundError, r"No file matches .*\*.pq"),
        ((tmp_path / "b.csv", 8), ValueError, "b.csv cannot be read as Parquet"),
        ((tmp_path / "delta", 8), ValueError, "Delta Lake"),
        ((tmp_path / "hudi", 8), ValueError, "Hudi"),
        (("nothing://me:secret@a/b", 8), OSError, "pyarrow cannot open nothing://a/b(?!.*secret)"),
        (([], 8), ValueError, "pattern must be"),
        ((path, 0), ValueError, "batch_size"),
        ((path, 8), ValueError, "'pairs' .* which no tensor can hold"),
        ((path, 8, "x"), ValueError, "columns must be a list"),
        ((path, 8, ["y"]), ValueError, r"no column 'y'. It has \['x', 'pairs']"),
        ((path, 8, {"x": [1, 2]}), ValueError, "a dtype or one default value"),
    ]:
        with pytest.raises(error, match=message):
            from_parquet(*arguments)


def test_the_client_reads_only_footers_and_a_worker_only_its_columns(client, cluster, tmp_path):
    path = write(tmp_path / "a.parquet", bad=np.arange(50_000), x=np.arange(50_000), y=[1] * 50_000)
    with path.open("r+b") as file:
        file.write(b"\xff" * 1000)
    data = from_parquet(path, 4096, ["x", "y"], label="y")
    total = client.run_epoch(lambda rows, y: tf.reduce_sum(rows["x"] * y), data).total
    assert total == sum(range(50_000))
    damaged = from_parquet(path, 4096)
    with pytest.raises(tf.errors.OpError, match=r"a.parquet, row group 0\): .*cannot be read as"):
        client.run_epoch(lambda rows: 0, damaged)
    for folder in (f"/proc/{cluster.pid('worker', index)}/fd" for index in range(2)):
        until(lambda: str(path) not in {os.path.realpath(fd) for fd in os.scandir(folder)})  # noqa: B023


def test_a_changed_file_is_refused_in_mid_epoch(solo, tmp_path):
    client, path = solo(), write(tmp_path / "a.parquet", x=np.arange(100))
    data = from_parquet(path, 10)

    def stop_half_way(rows):
        tf.debugging.assert_less(rows["x"], np.int64(50))

    with pytest.raises(tf.errors.InvalidArgumentError, match="At batch 5"):
        client.run_epoch(stop_half_way, data)
    position, again = data.serialize(), from_parquet(path, 10)
    again.deserialize(position)
    assert client.run_epoch(lambda rows: None, again).batches == 10

    write(path, x=np.arange(200))
    with pytest.raises(ValueError, match="the file has changed in size"):
        from_parquet(path, 10).deserialize(position)
    with pytest.raises(tf.errors.InvalidArgumentError, match="has changed since from_parquet"):
        client.run_epoch(lambda rows: None, again)


def test_one_large_row_group_is_never_in_memory_whole(tmp_path):
    values = np.random.default_rng(1).random(4_000_000)
    pq.write_table(pa.table({"x": values}), tmp_path / "a", row_group_size=len(values))
    before, most = pa.total_allocated_bytes(), 0
    for _ in dataset_internals(from_parquet(tmp_path / "a", 1 << 14)).reader.read_in_client(0):
        most = max(most, pa.total_allocated_bytes() - before)
    assert 0 < most < values.nbytes / 4


def test_workers_use_the_allocator_that_gives_memory_back(client):
    def backend(_):
        yield int(pa.default_memory_pool().backend_name == "system")

    data = psclient.ShardedDataset.from_generator([0], backend, tf.TensorSpec([], tf.int32))
    assert client.run_epoch(lambda is_system: is_system, data).total == 1
