"""The MovieLens recommender in Keras 3, with its tables partitioned over two parameter servers."""

from __future__ import annotations

import argparse
import os
import sys
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import tensorflow as tf

import psclient
from ratings import Ratings, RatingsError, load_ratings

BATCH_SIZE = 512
FACTORS = 32


def recommender(ratings: Ratings, keras: Any = keras) -> keras.Model:
    """A rating is the mean, plus two biases, plus the product of two vectors of factors.

    The benchmarks build the same model with tf-keras as `keras`.
    """
    layers = keras.layers
    inputs, biases, factors = {}, [], []
    for name, count in (("user", ratings.user_count), ("movie", ratings.movie_count)):
        ids = inputs[name] = keras.Input((), dtype="int64", name=name)
        biases.append(layers.Embedding(count, 1, "zeros")(ids))
        factors.append(layers.Dropout(0.3)(layers.Embedding(count, FACTORS)(ids)))
    score = layers.Add()([*biases, layers.Dot(axes=1)(factors)])
    stars = layers.Rescaling(float(ratings.stars.std()), float(ratings.stars.mean()))(score)
    model = keras.Model(inputs, stars)
    rmse = keras.metrics.RootMeanSquaredError("rmse")
    optimizer = keras.optimizers.Adagrad(0.08, initial_accumulator_value=1e-5)
    model.compile(optimizer, "mse", metrics=[rmse])
    return model


def examples(ratings: Ratings) -> tuple[dict[str, Any], Any]:
    return {"user": ratings.users, "movie": ratings.movies}, ratings.stars


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ratings", help="a CSV file of user, movie and rating")
    parser.add_argument("--save", metavar="FILE.keras", help="where to save the trained model")
    options = parser.parse_args()
    if options.save and not options.save.endswith(".keras"):
        parser.error("--save takes a name that ends in .keras")
    try:
        train, test = load_ratings(options.ratings).split(held_out=0.1)
    except RatingsError as error:
        sys.exit(str(error))

    partitioner = tf.distribute.experimental.partitioners.MinSizePartitioner(16 << 10, max_shards=2)
    with (
        psclient.LocalCluster(workers=2, ps=2) as cluster,
        psclient.Client(cluster, variable_partitioner=partitioner) as client,
    ):
        with client.strategy.scope():
            model = recommender(train)
        trainer = psclient.keras.Trainer(model, client)
        trainer.fit(
            *examples(train),
            batch_size=BATCH_SIZE,
            epochs=10,
            validation_split=0.05,
            callbacks=[keras.callbacks.EarlyStopping(min_delta=0.002, restore_best_weights=True)],
        )
        _, rmse = trainer.evaluate(*examples(test), batch_size=BATCH_SIZE, verbose=0)
        if options.save:
            model.save(options.save)
    print(f"Held-out RMSE: {rmse:.4f}")


if __name__ == "__main__":
    main()
