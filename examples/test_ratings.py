"""The demo reads ratings as people save them, or says what is wrong and where."""

from pathlib import Path

import numpy as np
import pytest

from ratings import Ratings, RatingsError, load_ratings

HEADER = "userId,movieId,rating\n"
BODY = "".join(f"{30 - i // 4},{100 + 7 * (i % 5)},{(i % 10 + 1) / 2}\n" for i in range(12))
CLEAN = HEADER + BODY


@pytest.fixture
def load(tmp_path):
    def write_and_load(text):
        path = tmp_path / "mine.csv"
        path.write_bytes(text.encode())
        return load_ratings(str(path))

    return write_and_load


def rows(ratings):
    columns = ratings.users.tolist(), ratings.movies.tolist(), ratings.stars.tolist()
    return list(zip(*columns, strict=True))


def each_line(template, text=CLEAN):
    return "".join(template.format(*line.split(",")) + "\n" for line in text.splitlines())


SPELLINGS = {
    "aligned with spaces": each_line("{:10}{:10}{}"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "other names": 'Movie ratings by user\n"Stars", Item ID, user_id\n'
    + each_line("{2},{1},{0}", BODY),
    "named ids": HEADER + each_line("zoë{},tt{},{}", BODY),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_ratings(load, spelling):
    ratings = load(SPELLINGS[spelling])
    assert rows(ratings) == [(i // 4, i % 5, (i % 10 + 1) / 2) for i in range(12)]
    assert (len(ratings), ratings.user_count, ratings.movie_count) == (12, 3, 5)
    assert (ratings.users.dtype, ratings.movies.dtype) == (np.int64, np.int64)
    assert ratings.stars.dtype == np.float32


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (HEADER, "at least 10 ratings, but has 0"),
        (BODY, "no header"),
        (CLEAN + '1,2,"1,000"', "line 14, column rating, is not a valid float: 1,000"),
        (CLEAN + "1,2,nan", "not a finite number"),
        (CLEAN + "1,NULL,3", "is missing, and given as NULL"),
    ],
)
def test_an_unusable_file_is_refused(load, text, message):
    with pytest.raises(RatingsError, match=f"mine.csv.*{message}"):
        load(text)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(RatingsError, match="absent.csv: No such file"):
        load_ratings(str(tmp_path / "absent.csv"))


@pytest.fixture
def twelve():
    return Ratings(np.arange(12) // 4, np.arange(12) % 5, np.arange(12, dtype="float32"), 3, 5)


def test_split_is_a_seeded_partition_that_keeps_the_counts(twelve):
    ratings = twelve
    train, test = ratings.split(0.25)
    assert (len(train), len(test)) == (9, 3)
    assert sorted(rows(train) + rows(test)) == sorted(rows(ratings))
    assert {(part.user_count, part.movie_count) for part in (train, test)} == {(3, 5)}
    assert rows(ratings.split(0.25)[1]) == rows(test) != rows(ratings.split(0.25, seed=1)[1])


@pytest.mark.parametrize("held_out", [-0.5, 0, 0.01, 1])
def test_split_never_leaves_a_side_empty(twelve, held_out):
    with pytest.raises(RatingsError, match="leaves one side empty"):
        twelve.split(held_out)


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
