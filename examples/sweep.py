"""A sweep of learning rates, in which evaluations jump the queue and the losers are cancelled."""

from __future__ import annotations

import math
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import tensorflow as tf

import psclient

RATES = [0.0001, 0.001, 0.01, 10.0]
STEPS = 1200
FEATURES = 32

Data = tuple[tf.Tensor, tf.Tensor]


class Trial:
    """A linear regression with one learning rate."""

    def __init__(self, rate: float) -> None:
        self.rate = rate
        self.weights = tf.Variable(tf.zeros([FEATURES]))
        self.steps: list[psclient.RemoteValue] = []

    @tf.function
    def train(self, data: Data) -> None:
        rows = tf.random.uniform([64], maxval=len(data[0]), dtype=tf.int32)
        with tf.GradientTape() as tape:
            error = self.error((tf.gather(data[0], rows), tf.gather(data[1], rows)))
        self.weights.assign_sub(self.rate * tape.gradient(error, self.weights))

    @tf.function
    def error(self, data: Data) -> tf.Tensor:
        return tf.reduce_mean((tf.linalg.matvec(data[0], self.weights) - data[1]) ** 2)


def main() -> None:
    random = np.random.default_rng(0)
    x = random.normal(size=(12_000, FEATURES)).astype("float32")
    y = x @ random.normal(size=FEATURES).astype("float32")

    with psclient.Client() as client:
        # Each worker is sent these once, however many closures take them.
        training, held_out = client.put((x[2000:], y[2000:])), client.put((x[:2000], y[:2000]))
        with client.strategy.scope():
            trials = [Trial(rate) for rate in RATES]
        for _ in range(0, STEPS, 100):
            for trial in trials:
                trial.steps += [client.schedule(trial.train, (training,)) for _ in range(100)]

        for milestone in range(100, 100 * len(trials), 100):
            psclient.wait([trial.steps[milestone - 1] for trial in trials])
            scores = [client.schedule(trial.error, (held_out,), priority=1) for trial in trials]
            errors = np.nan_to_num(client.fetch(scores), nan=math.inf, posinf=math.inf)
            loser = trials.pop(errors.argmax())
            dropped = sum(step.cancel() for step in reversed(loser.steps))
            print(f"Rate {loser.rate:g} has error {errors.max():.3g}: {dropped} steps cancelled.")

        client.join()
        (winner,) = trials
        error = client.schedule(winner.error, (held_out,)).fetch()
        print(f"Rate {winner.rate:g} wins, with error {error:.3g}.")


if __name__ == "__main__":
    main()
