"""The demo reads ratings as people save them, or says what is wrong and where."""

from pathlib import Path

import numpy as np
import pytest

from ratings import RatingsError, load_ratings

HEADER = "userId,movieId,rating\n"
BODY = "".join(f"{30 - i // 4},{100 + 7 * (i % 5)},{(i % 10 + 1) / 2}\n" for i in range(12))
CLEAN = HEADER + BODY


@pytest.fixture
def load(tmp_path):
    def write_and_load(text, encoding="utf-8"):
        path = tmp_path / "mine.csv"
        path.write_bytes(text.encode(encoding))
        return load_ratings(str(path))

    return write_and_load


def rows(ratings):
    columns = ratings.users.tolist(), ratings.movies.tolist(), ratings.stars.tolist()
    return list(zip(*columns, strict=True))


def each_line(template, text=CLEAN):
    return "".join(template.format(*line.split(",")) + "\n" for line in text.splitlines())


SPELLINGS = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "aligned with spaces": each_line("{:10}{:10}{}"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "spaced headers": "User ID, Movie ID, RATING\n" + BODY,
    "other names": "user_id,item_id,stars\n" + BODY,
    "quoted and padded": each_line('"{}", "{}", {} '),
    "reordered": each_line("{2},{0},{1}"),
    "empty columns": each_line(",{},{},{},,,"),
    "side notes": HEADER + each_line("{},{},{},,mean,3.5", BODY),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,\n"),
    "title": "Movie ratings by user\nExported in May,,\n\n" + CLEAN,
    "repeated header": CLEAN + HEADER,
    "named ids": HEADER + each_line("zoë{},tt{},{}", BODY),
    "reviews": "user,movie,rating,review\n" + each_line('{},{},{},"Long,\nbut good"', BODY),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_ratings(load, spelling):
    ratings = load(SPELLINGS[spelling])
    assert rows(ratings) == [(i // 4, i % 5, (i % 10 + 1) / 2) for i in range(12)]
    assert (len(ratings), ratings.user_count, ratings.movie_count) == (12, 3, 5)
    assert (ratings.users.dtype, ratings.movies.dtype) == (np.int64, np.int64)
    assert ratings.stars.dtype == np.float32


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,2,good", "the rating 'good' is not a number"),
        ("1,2", "the rating '' is not a number"),
        ("1,2,nan", "the rating 'nan' is not a finite number"),
        ("1,2,1e40", "the rating '1e40' is not a finite number"),
        ('1,2,"1,000"', "the comma in the rating '1,000' is ambiguous"),
        ("1,2,3,5", "more values than the 3 columns"),
        (",2,3", "the user is missing"),
        ("1,NULL,3", "the movie is missing from .*'NULL'"),
        ('1,"2,3', "badly quoted"),
    ],
)
def test_a_bad_row_is_named_by_its_line_in_the_file(load, row, message):
    with pytest.raises(RatingsError, match=f"mine.csv, line 16: {message}"):
        load(f"A title\n\n{CLEAN}{row}\n{BODY}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the file is empty"),
        (HEADER, "at least 10 ratings, but has 0"),
        (HEADER + "1,2,3\n", "at least 10 ratings, but has 1"),
        (BODY, "no header"),
        ("userId,movieId,tag\n" + BODY, "line 1: needs one rating column, but has 0"),
        ("user,userId,movie,rating\n" + BODY, "line 1: needs one user column, but has 2"),
    ],
)
def test_an_unusable_file_is_refused(load, text, message):
    with pytest.raises(RatingsError, match=f"mine.csv.*{message}"):
        load(text)


def test_another_encoding_is_refused(load):
    with pytest.raises(RatingsError, match="mine.csv: not UTF-8"):
        load(CLEAN, "utf-16")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(RatingsError, match="absent.csv: No such file"):
        load_ratings(str(tmp_path / "absent.csv"))


def test_split_is_a_seeded_partition_that_keeps_the_counts(load):
    ratings = load(CLEAN)
    train, test = ratings.split(0.25)
    assert (len(train), len(test)) == (9, 3)
    assert sorted(rows(train) + rows(test)) == sorted(rows(ratings))
    assert {(part.user_count, part.movie_count) for part in (train, test)} == {(3, 5)}
    assert rows(ratings.split(0.25)[1]) == rows(test) != rows(ratings.split(0.25, seed=1)[1])


@pytest.mark.parametrize("held_out", [-0.5, 0, 0.01, 1])
def test_split_never_leaves_a_side_empty(load, held_out):
    with pytest.raises(RatingsError, match="leaves one side empty"):
        load(CLEAN).split(held_out)


def test_the_default_is_movielens():
    ratings = load_ratings(None)
    assert (len(ratings), ratings.user_count, ratings.movie_count) == (100_004, 671, 9_066)
    train, test = ratings.split()
    assert np.sqrt(np.mean((test.stars - train.stars.mean()) ** 2)) == pytest.approx(1.06, abs=0.02)


def test_the_movielens_csv_agrees_with_the_default():
    path = Path(__file__).parent / "../../shared/data/ml-latest-small/ratings.csv"
    if not path.exists():
        pytest.skip("no copy of MovieLens beside the checkout")
    assert rows(load_ratings(str(path))) == rows(load_ratings(None))
