"""Matrix factorisation on MovieLens ratings, with two workers and one parameter server."""

from __future__ import annotations

import argparse
import functools
import math
import os
import sys
import time

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # oneDNN announces itself at any log level

import tensorflow as tf

import psclient
from ratings import Ratings, RatingsError, load_ratings

EPOCHS = 12
BATCH_SIZE = 512
FACTORS = 32
LEARNING_RATE = 0.02
SHRINKAGE = 0.08

Batch = tuple[tf.Tensor, tf.Tensor, tf.Tensor]


class Recommender(tf.Module):
    """A rating is the mean, plus two biases, plus the product of two vectors of factors."""

    def __init__(self, ratings: Ratings) -> None:
        super().__init__()
        # Working in standard deviations suits the learning rate to any scale of ratings.
        self.mean, self.scale = float(ratings.stars.mean()), float(ratings.stars.std()) or 1.0
        self.users = _table(ratings.user_count)
        self.movies = _table(ratings.movie_count)

    def train(self, batch: Batch) -> tf.Tensor:
        """One step of gradient descent, which moves only the rows that the batch uses."""
        users, movies, stars = batch
        rows = tf.gather(self.users, users), tf.gather(self.movies, movies)
        with tf.GradientTape() as tape:
            tape.watch(rows)
            squared_error = self._squared_error(*rows, stars)
            loss = squared_error / 2 + SHRINKAGE * sum(map(tf.nn.l2_loss, rows))
        for_users, for_movies = tape.gradient(loss, rows)
        self.users.scatter_sub(tf.IndexedSlices(LEARNING_RATE * _calm(for_users, users), users))
        self.movies.scatter_sub(tf.IndexedSlices(LEARNING_RATE * _calm(for_movies, movies), movies))
        return squared_error

    def evaluate(self, batch: Batch) -> tf.Tensor:
        users, movies, stars = batch
        rows = tf.gather(self.users, users), tf.gather(self.movies, movies)
        return self._squared_error(*rows, stars)

    def rmse(self, result: psclient.EpochResult, ratings: Ratings) -> float:
        return self.scale * math.sqrt(result.total / len(ratings))

    def _squared_error(self, user: tf.Tensor, movie: tf.Tensor, stars: tf.Tensor) -> tf.Tensor:
        predicted = user[:, 0] + movie[:, 0] + tf.reduce_sum(user[:, 1:] * movie[:, 1:], axis=1)
        return tf.reduce_sum(tf.square(predicted - (stars - self.mean) / self.scale))


def _table(rows: int) -> tf.Variable:
    """Column 0 is the bias."""
    return tf.Variable(tf.random.normal([rows, 1 + FACTORS], stddev=0.02))


def _calm(gradients: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
    """A row that fills much of a batch, as in a small data set, would take a step too large."""
    _, positions, counts = tf.unique_with_counts(ids)
    return (
        gradients / tf.maximum(1.0, tf.cast(tf.gather(counts, positions), tf.float32) / 8)[:, None]
    )


def sharded(ratings: Ratings, shuffle: bool = False) -> psclient.ShardedDataset:
    columns = ratings.users, ratings.movies, ratings.stars
    return psclient.ShardedDataset.from_arrays(
        columns, BATCH_SIZE, shard_size=16 * BATCH_SIZE, shuffle=shuffle
    )


def show_a_bad_step(client: psclient.Client, model: Recommender, train: Ratings) -> None:
    """Schedules 200 single steps, of which one names a movie that does not exist."""
    step = tf.function(model.train)
    values = []
    try:
        for number in range(200):
            movie = train.movie_count if number == 100 else train.movies[number % len(train)]
            at = slice(number % len(train), number % len(train) + 1)
            batch = train.users[at], tf.constant([movie], tf.int64), train.stars[at]
            values.append(client.schedule(step, args=(batch,)))
        client.join()
    except tf.errors.InvalidArgumentError as error:
        print(f"One bad step: {error.message.splitlines()[0]}")
    finished = sum(value.exception() is None for value in values)
    cancelled = sum(value.cancelled() for value in values)
    print(f"{finished} steps had finished, and it cancelled {cancelled}. Training carries on.")


def train_and_score(client: psclient.Client, train: Ratings, test: Ratings) -> float:
    with client.strategy.scope():
        model = Recommender(train)
    batches = sharded(train, shuffle=True)
    for epoch in range(EPOCHS):
        client.run_epoch(model.train, batches, progress=True)
        if epoch == 1:
            show_a_bad_step(client, model, train)
    return model.rmse(client.run_epoch(model.evaluate, sharded(test)), test)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ratings", help="a CSV file of user, movie and rating")
    parser.add_argument("--on", choices=["local", "ray", "yarn"], help="run it as a job there")
    options = parser.parse_args()
    try:
        train, test = load_ratings(options.ratings).split(held_out=0.1)
    except RatingsError as error:
        sys.exit(str(error))
    began = time.monotonic()

    if options.on:
        job = functools.partial(train_and_score, train=train, test=test)
        rmse = psclient.run(job, {"worker": 2, "ps": 1}, on=options.on, modules=["ratings"])
    else:
        with psclient.LocalCluster(workers=2, ps=1) as cluster, psclient.Client(cluster) as client:
            rmse = train_and_score(client, train, test)

    baseline = math.sqrt(((test.stars - train.stars.mean()) ** 2).mean())
    print(f"Trained on {len(train):,} ratings in {time.monotonic() - began:.0f} s.")
    print(f"Held-out RMSE: {rmse:.4f} (the global mean gives {baseline:.4f})")


if __name__ == "__main__":
    main()
