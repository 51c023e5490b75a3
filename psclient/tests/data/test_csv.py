"""`from_csv` reads files as people and programs save them, or says what is wrong and where.

Most tests read in this process, with the ops that a worker runs. Files that share a dataset are
read together, because it takes far longer to trace a reader than to run it.
"""

import csv
import gzip
import io
import random
import zlib

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from psclient import ShardedDataset
from psclient.data.readers import lines

COLUMNS = {"id": tf.int64, "name": "", "score": -1.0}
ROWS = [(1, b"Ada", 2.5), (20, b"", -1.0), (3, b"Zo\xc3\xab", 4.0)]
CLEAN = "id,name,score\n1,Ada,2.5\n20,,\n3,Zoë,4\n"


@pytest.fixture
def dataset(tmp_path):
    """Writes a file for each text, and returns their dataset."""

    def write(*texts, columns=COLUMNS, suffix=".csv", batch_size=2, **options):
        paths = [tmp_path / f"{number}{suffix}" for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return ShardedDataset.from_csv(paths, batch_size, columns, **options)

    return write


def rows_of(data):
    batches = [[column.numpy().tolist() for column in batch.values()] for batch in data]
    return [row for batch in batches for row in zip(*batch, strict=True)]


def test_every_way_to_save_with_commas(dataset):
    header, body = CLEAN.split("\n", 1)
    texts = [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n,,\n \n"),
        CLEAN.replace("\n", ",,\n"),
        header + ",,\n" + body,
        header + "\n" + body.replace("\n", ",\n"),
        'Scores, as of "May\nsep=,\n\nID, Name ,"Score"\n' + body,
        CLEAN.replace("20,", f"\ufeff{header}\n20,"),
        'id,name,score\n"1","Ada","2.5"\n"20","",""\n 3 , "Zoë" , "4"\n',
        "id,name,score\n1.0,Ada,25e-1\n2e+01,,NA\n+3,Zoë,4.\n",
        *(CLEAN.replace(",,", f",,{na}") for na in ("N/A", "null", "NaN", "\\N", "#N/A", "None")),
    ]
    assert rows_of(dataset(*texts)) == ROWS * len(texts)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (CLEAN.replace(",", ";").replace(".", ","), {"decimal": ","}),
        (CLEAN.replace(",", "::").partition("\n")[2], {"header": False}),
        ("\ufeff" + CLEAN.replace(",", "\t").partition("\n")[2], {"header": False}),
        (CLEAN.replace("2.5", "2.5,,mean,3"), {}),
        (CLEAN.replace(",", " → "), {"separator": "→"}),
        ('  id name  score\n   1 Ada     2.5 \n  20 ""       NA\n   3 "Zoë"     4\n', {}),
    ],
)
def test_other_layouts(dataset, text, options):
    assert rows_of(dataset(text, **options)) == ROWS


def test_compression(dataset):
    plain, halves = CLEAN.encode(), (CLEAN[:16].encode(), CLEAN[16:].encode())
    joined = b"".join(map(gzip.compress, halves))
    assert rows_of(dataset(gzip.compress(plain), joined, plain, suffix=".GZ")) == ROWS * 3
    with pytest.raises(ValueError, match='0.csv is compressed.*compression="zlib"'):
        dataset(zlib.compress(plain))
    assert rows_of(dataset(zlib.compress(plain), compression="ZLIB")) == ROWS


@pytest.mark.parametrize("separator", ",\t")
def test_any_text_that_python_quotes_comes_back(dataset, separator):
    rng = random.Random(1)
    pieces = ["a", "é", '"', '""', ",", ";", "\n", " ", "\\", "NA", "\n7,x,1\n"]
    names = ["".join(rng.choices(pieces, k=rng.randrange(6))) for _ in range(3000)]
    names[1000] = "line\n" * 2500  # longer than a chunk of lines
    file = io.StringIO()
    csv.writer(file, delimiter=separator).writerows([COLUMNS, *((7, name, 1) for name in names)])
    encodings = ("utf-8", "cp1252")
    data = dataset(*map(file.getvalue().encode, encodings), batch_size=500)
    assert rows_of(data) == [(7, n.strip().encode(e), 1) for e in encodings for n in names]


def test_bare_quotes_in_a_tsv_are_text(dataset):
    names = ['"Weird Al" Y', '12" single', '"Open', "plain", 'closed"', '"', '{"a": 1}', '"End']
    text = "id\tname\n" + "".join(f"1\t{name}\n" for name in names)
    data = dataset(text, columns={"id": 0, "name": ""})
    assert rows_of(data) == [(1, name.encode()) for name in names]


def test_types_and_labels_as_pandas_writes_them(dataset):
    big = [2**63 - 1, -(2**63), 2**53 + 1]
    frame = pd.DataFrame({"big": big, "n": [10, None, 3], "ok": [True, False, True]})
    frame["country"], frame["y"] = ["NA", None, "DE"], [0.1, 1e-30, np.inf]
    columns = {"big": tf.int64, "n": np.uint8(9), "ok": tf.bool, "country": "?", "y": tf.float64}
    [(features, label)] = dataset(frame.to_csv(), columns=columns, label="y", batch_size=8)
    assert {name: (v.dtype, v.numpy().tolist()) for name, v in features.items()} == {
        "big": (tf.int64, big),
        "n": (tf.uint8, [10, 9, 3]),
        "ok": (tf.bool, [True, False, True]),
        "country": (tf.string, [b"NA", b"?", b"DE"]),
    }
    assert label.numpy().tolist() == [0.1, 1e-30, np.inf]


def test_more_columns_than_one_expression_can_count(dataset):
    text = ",".join(f"c{n}" for n in range(1200)) + "\n" + ",".join(map(str, range(1200)))
    assert rows_of(dataset(text, columns={"c1100": 0, "c5": 0})) == [(1100, 5)]


BAD_ROWS = {
    "1,a,good": "column score, is not a valid float: good",
    '1,a,"2,5"': "column score, is not a valid float: 2,5. If that is a decimal comma",
    "1.5,a,2": "column id, is not a valid int32: 1.5. Read the column as floats",
    "3000000000,a,2": "column id, is not a valid int32: 3000000000. .*tf.int64",
    "1.23457E+08,a,2": "column id, is not a valid int32: 1.23457E.08. A spreadsheet has rounded",
    "NA,a,2": "column id, is not a valid int32: NA. Give the column a default",
    ",a,2": "column id, has no value",
    "1,,2": "column name, has no value",
    "0x10,a,2": "column id, is not a valid int32: 0x10",
    "1,a": "has 2 fields, and not 3: 1,a",
    "1,a,2,5": "has 4 fields, and not 3: 1,a,2,5",
    "1,a,b,": "has 4 fields",
    '1,"a,2': "is badly quoted",
    '1,"a \\"b\\"",2': "is badly quoted",
}


def test_a_bad_row_is_named_by_its_file_line_column_and_value(solo, dataset, tmp_path):
    start, client = 'Title\n\nid,name,score\n1,"two\nlines",2\n\n' + "1,a,2\n" * 1500, solo()
    data = dataset(start, columns={"id": tf.int32, "name": tf.string, "score": 0.0}, batch_size=999)

    def step(batch):
        return tf.size(batch["id"])

    for row, problem in BAD_ROWS.items():
        (tmp_path / "0.csv").write_text(f"{start}{row}\n1,a,2\n")
        with pytest.raises(tf.errors.InvalidArgumentError, match=f"0.csv, line 1507, {problem}"):
            client.run_epoch(step, data)
    (tmp_path / "0.csv").write_text(start)
    assert client.run_epoch(step, data).total == 1501


def test_a_point_is_not_misread_where_the_decimal_mark_is_a_comma(dataset):
    with pytest.raises(tf.errors.InvalidArgumentError, match="line 2.*not a valid float: 1.234"):
        rows_of(dataset("id;name;score\n1;a;1.234\n", decimal=","))


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["id,name,stars\n1,a,2\n"], {}, r"0.csv has no header with \['score'\].*id,name,stars"),
        (["1,a,2\n"], {}, "pass header=False"),
        (["1,a,2,3\n"], {"header": False}, "0.csv, line 1, has 4 fields, but columns has 3"),
        ([CLEAN], {"header": False}, "0.csv has a header"),
        ([CLEAN.encode("utf-16")], {}, "0.csv is not UTF-8"),
        (["id,name,SCORE,Score\n"], {}, "more than one column"),
        (["id,name,score\n", "name,id,score\n"], {}, "1.csv has the columns"),
        (["\n"], {}, "0.csv is empty"),
        ([gzip.compress(CLEAN.encode())], {}, 'Pass compression="gzip"'),
        ([CLEAN], {"compression": "gzip"}, "0.csv cannot be decompressed as gzip"),
        ([CLEAN], {"compression": "bz2"}, "compression must be"),
        ([b"PK\3\4\0"], {}, "Excel workbook"),
        ([CLEAN], {"separator": '"'}, "separator must be"),
        ([CLEAN], {"decimal": ";"}, "decimal must be"),
        ([CLEAN], {"header": None}, "header must be"),
        ([CLEAN], {"label": "y"}, "The label 'y' is not one of the columns"),
        ([CLEAN], {"columns": {"id": int}}, "tf.DType or to a default, not 'id'"),
        ([CLEAN], {"columns": ["id"]}, "columns must be a dict"),
    ],
)
def test_what_cannot_be_read_is_refused_at_once(dataset, texts, options, message):
    with pytest.raises(ValueError, match=message):
        dataset(*texts, **options)


def test_rows_are_the_same_wherever_a_block_ends(dataset, monkeypatch):
    text = 'Title\nid,name,score\n1,"two\n\nlines",2\n\n\ufeff3, "b" ,4\nid,name,score\n5,c"d,6'
    data = dataset(text)
    for size in (1, 2, 7, 19, 1000):
        monkeypatch.setattr(lines, "BLOCK_BYTES", size)
        assert rows_of(data) == [(1, b"two\n\nlines", 2), (3, b"b", 4), (5, b'c"d', 6)]


def test_zero_bytes_within_long_fields(dataset):
    names = [b"x" * (20 + n % 17) + b"\0" + b"y" * (n % 5) for n in range(3000)]
    data = dataset(b"id,name,score\n" + b"".join(b"1,%s,2\n" % n for n in names), batch_size=999)
    assert rows_of(data) == [(1, name, 2) for name in names]


def test_a_file_that_is_written_again_is_read_by_its_new_header(dataset, tmp_path):
    data = dataset(CLEAN)
    (tmp_path / "0.csv").write_text("Title\nscore;name;id\n1;a;2\n")
    assert rows_of(data) == [(2, b"a", 1)]


def test_a_header_that_is_longer_than_the_usual_head(dataset):
    names = [f"{'a long name ' * 4}{n}" for n in range(2000)]
    text = "\t".join(names) + "\n" + "\t".join(map(str, range(2000)))
    assert rows_of(dataset(text, columns={names[-1].upper(): 0})) == [(1999,)]
    with pytest.raises(ValueError, match=r"no header with \['label'\]"):
        dataset(text, columns=dict.fromkeys([*names, "label"], 0))


def test_a_row_that_is_longer_than_a_block(dataset):
    name = "x" * (5 << 20)
    data = dataset("id,name,score\n" + "1,a,2\n" * 30 + f"3,{name},4\n5,b,6\n", batch_size=99)
    assert rows_of(data)[29:] == [(1, b"a", 2), (3, name.encode(), 4), (5, b"b", 6)]
