"""Parquet files that could be misread: of mixed types, of unusual types, or in a table."""

import datetime
import decimal
import itertools
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

from psclient.data.readers import parquet_blocks
from psclient.data.readers.columns import Column
from psclient.data.sharded import dataset_internals
from psclient.tests.data.test_parquet import from_parquet, read, write

BIG, DAY = 2**60 + 1, datetime.date(2024, 5, 31)
MOMENT = datetime.datetime(2024, 5, 31)


def read_both(folder, first, second, kind):
    write(folder / "a", n=first)
    write(folder / "b", n=second)
    return read(folder, 8, {"n": kind})["n"]


@pytest.mark.parametrize(
    ("first", "second", "kind", "expected"),
    [
        ([BIG], [7.0, None], np.int64(-1), [BIG, 7, -1]),
        ([10**15], [1e15, 2.5, np.nan], "", [b"%d" % 10**15] * 2 + [b"2.5", b""]),
        (np.int32([2**24 + 1]), np.float32([0.5]), None, [2**24 + 1, 0.5]),
        ([DAY], ["2024-05-31"], tf.string, [b"2024-05-31"] * 2),
        (pa.array([1], pa.timestamp("ms")), pa.array([1000], pa.timestamp("us")), None, [1000] * 2),
    ],
)
def test_equal_values_of_other_types_come_out_equal(tmp_path, first, second, kind, expected):
    assert read_both(tmp_path, first, second, kind) == expected


@pytest.mark.parametrize(
    ("first", "second", "kind", "message"),
    [
        ([BIG], [7.0, None], None, "is int64, and does not fit float64"),
        (pa.array([BIG], pa.decimal128(20, 0)), [7.0], None, "does not fit float64"),
        ([1], [float(BIG)], tf.int64, "may be a rounded id"),
        ([1], [float(BIG)], tf.string, "may be a rounded id"),
        ([1], np.float32([2**24]), tf.int64, "may be a rounded id"),
        ([DAY], [MOMENT], None, "Equal values would differ"),
        ([DAY], [MOMENT], tf.string, "Equal values would differ"),
        ([MOMENT], [1717113600], tf.int64, "Equal values would differ"),
        ([7], [decimal.Decimal("7.00")], tf.string, "Equal values would differ"),
    ],
)
def test_no_id_is_rounded_and_no_units_are_mixed(tmp_path, first, second, kind, message):
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=f"'n' .*{message}"):
        read_both(tmp_path, first, second, kind)


def test_a_named_range_is_a_column_in_every_row_group(tmp_path):
    frame = pd.DataFrame({"x": range(300)}, pd.RangeIndex(1000, 400, -2, name="user"))
    frame.to_parquet(tmp_path / "a", row_group_size=100)
    assert read(tmp_path, 7) == frame.reset_index().to_dict("list")
    assert read(tmp_path, 7, ["user"]) == {"user": [*frame.index]}


def test_a_fixed_size_list_is_dense(tmp_path):
    pair = pa.list_(pa.float32(), 2)
    columns = {
        "vector": pa.array([[1, 2], [3, None], [5, 6]], pair),
        "words": pa.array([[["a"], ["b"]]] * 3, pa.list_(pa.list_(pa.string(), 1), 2)),
        "pairs": pa.array([[[1, 2]], [], [[3, 4], [5, 6]]], pa.list_(pair)),
    }
    write(tmp_path / "a", **columns)
    write(tmp_path / "b", words=columns["words"][:1], pairs=columns["pairs"][:1])
    asked = {"vector": 0.0, "words": None, "pairs": None}
    batch = next(iter(from_parquet(tmp_path, 2, asked)))
    assert [isinstance(each, tf.Tensor) for each in batch.values()] == [True, True, False]
    assert [each.shape for each in batch.values()] == [(2, 2), (2, 2, 1), (2, None, 2)]
    assert read(tmp_path, 2, asked) == {
        "vector": [[1, 2], [3, 0], [5, 6], [0, 0]],
        "words": [[[b"a"], [b"b"]]] * 4,
        "pairs": [*columns["pairs"].to_pylist(), [[1, 2]]],
    }


@pytest.mark.skipif(int(pa.__version__.split(".")[0]) < 21, reason="pyarrow cannot store these")
def test_narrow_decimals(tmp_path):
    price = pa.array([decimal.Decimal("0.35")], pa.decimal64(12, 2))
    write(tmp_path / "a", id=pa.array([3], pa.decimal32(5, 0)), price=price)
    assert read(tmp_path, 8) == {"id": [3], "price": [0.35]}


def test_a_footer_with_no_row_count(tmp_path):
    path = write(tmp_path / "a", x=range(6))
    path.write_bytes(path.read_bytes().replace(b"\x16\x0c\x19\x1c\x19", b"\x16\x00\x19\x1c\x19"))
    assert pq.read_metadata(path).num_rows == 0 and read(path, 8) == {"x": [*range(6)]}


@pytest.mark.parametrize("in_lists", [False, True])
def test_long_strings_that_repeat_are_not_decoded_all_at_once(tmp_path, in_lists):
    words = [np.random.default_rng(n).bytes(50_000) for n in range(10)]
    column = pa.DictionaryArray.from_arrays(np.arange(4000) % 10, words)
    column = pa.ListArray.from_arrays(range(4001), column) if in_lists else column
    pq.write_table(pa.table({"text": column}), tmp_path / "a", store_schema=False)
    before, most, size = pa.total_allocated_bytes(), 0, 0
    for batch in from_parquet(tmp_path, 8):
        size += int(tf.reduce_sum(tf.strings.length(batch["text"])))
        most = max(most, pa.total_allocated_bytes() - before)
    assert size == 200_000_000 and most < size / 3


def commit(table, version, *actions):
    (table / "_delta_log").mkdir(exist_ok=True)
    (table / f"_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def test_any_part_of_a_delta_table_gives_its_current_rows(tmp_path):
    paths = [write(tmp_path / f"day=1/part {n}.parquet", x=[n]) for n in range(3)]
    old, new, newer = ({"path": f"day=1/part%20{n}.parquet"} for n in range(3))
    commit(tmp_path, 0, {"add": old})
    commit(tmp_path, 1, {"add": new}, {"remove": old})
    for pattern in (tmp_path, tmp_path / "day=1", tmp_path / "*/*.parquet", paths[1:2]):
        assert read(pattern, 8, ["x"]) == {"x": [1]}
    with pytest.raises(FileNotFoundError, match="a table's old files"):
        from_parquet(paths, 8)
    with pytest.raises(ValueError, match="a table of Delta Lake"):
        from_parquet(tmp_path, 8, follow=True)

    (tmp_path / f"_delta_log/{0:020}.json").unlink()
    with pytest.raises(ValueError, match="a table of Delta Lake"):
        from_parquet(tmp_path, 8)
    write(tmp_path / f"_delta_log/{1:020}.checkpoint.parquet", add=[new, None], remove=[None, old])
    commit(tmp_path, 2, {"add": newer})
    assert read(tmp_path, 8, ["x"]) == {"x": [1, 2]}
    for action in (
        {"add": new | {"deletionVector": {"cardinality": 1}}},
        {"metaData": {"configuration": {"delta.columnMapping.mode": "name"}}},
        {"add": {"path": "s3://elsewhere/a.parquet"}},
    ):
        commit(tmp_path, 3, action, {"remove": new})
        with pytest.raises(ValueError, match="a table of Delta Lake"):
            from_parquet(tmp_path / "day=1", 8)


@pytest.mark.parametrize(
    ("mark", "kind"), [(".hoodie/1.commit", "Hudi"), ("metadata/v2.metadata.json", "Iceberg")]
)
def test_any_part_of_another_table_is_refused(tmp_path, mark, kind):
    path = write(tmp_path / "table/data/day=1/a.parquet", x=[1])
    write(tmp_path / "table" / mark, x=[0])
    for pattern in (tmp_path, path.parent, path, tmp_path / "**/a.parquet"):
        with pytest.raises(ValueError, match=f"table/ is a table of {kind}"):
            from_parquet(pattern, 8)
    write(tmp_path / "plain/metadata/a.parquet", x=[2])
    assert read(tmp_path / "plain", 8) == read(tmp_path / "*/metadata/a*", 8) == {"x": [2]}


def test_a_delta_table_that_lacks_a_file_or_its_folders(tmp_path):
    write(tmp_path / "ab/1.parquet", x=[1])
    commit(tmp_path, 0, {"add": {"path": "ab/1.parquet"}}, {"add": {"path": "cd/2.parquet"}})
    assert read(tmp_path / "ab", 8) == {"x": [1]}
    with pytest.raises(FileNotFoundError, match="cd/2.parquet is in its table's log"):
        from_parquet(tmp_path, 8)
    commit(tmp_path, 0, {"add": {"path": "ab/1.parquet", "partitionValues": {"day": "1"}}})
    with pytest.raises(ValueError, match="a table of Delta Lake"):
        from_parquet(tmp_path, 8)


def test_a_large_dictionary_is_not_sent_with_each_block(tmp_path):
    words = pa.array([f"{n:0100}" for n in range(100_000)]).dictionary_encode()
    path = write(tmp_path / "a", word=words, words=pa.ListArray.from_arrays(range(100_001), words))
    internals = dataset_internals(from_parquet(path, 8))
    columns = [Column("word", tf.string, None), Column("words", tf.string, None, (None,))]
    pieces = [*itertools.islice(parquet_blocks.read(columns, internals.usual_layout.shards[0]), 20)]
    assert sum(word.nbytes for word, _ in pieces) < 1.2 * words.nbytes
    assert sum(len(word) for word, _ in pieces) == 100_000
    batch = next(internals.read_in_client())
    assert batch["words"].to_list() == [[b"%0100d" % n] for n in range(8)]
