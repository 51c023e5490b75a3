"""Makes docs/images: the live page of a real job, and a plot of docs/performance.md's figures.

With the argument `page` or `plot`, it makes only that picture.
"""

from __future__ import annotations

import datetime
import os
import re
import signal
import sys
import tempfile
import time
from pathlib import Path

import keras
import tensorflow as tf

import psclient
from psclient.tests.browser import browser, screenshot, set_width

DOCS = Path(__file__).parents[1] / "docs"
TABLES = {"users": 400_000, "items": 100_000}
BATCH = 256
ROW = re.compile(r"^\| ([^|]+) \| [\d,.]+ \| [\d,.]+ \| ([\d.]+)× \|", re.MULTILINE)


def plot_ratios() -> None:
    from matplotlib.figure import Figure

    rows = ROW.findall((DOCS / "performance.md").read_text())[::-1]
    figure = Figure(figsize=(8.5, 0.36 * len(rows) + 0.9), layout="constrained")
    axes = figure.subplots()
    names, widths = [name.replace("`", "") for name, _ in rows], [float(r) - 1 for _, r in rows]
    axes.bar_label(axes.barh(names, widths, left=1, color="#2f6fde"), [f" {r}×" for _, r in rows])
    axes.set(
        xscale="log", xlim=(0.6, 60), xlabel="Steps a second, as a ratio to the stock coordinator"
    )
    axes.set_xticks([1, 2, 5, 10, 20, 50], ["1×", "2×", "5×", "10×", "20×", "50×"])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images/throughput.png", dpi=100)


def clicks(shard: tf.Tensor) -> tf.data.Dataset:
    """Returns made-up clicks, whose chance depends on the user and on the item."""
    count, seed = 40 * BATCH, tf.cast(shard, tf.int64)
    ids = {
        name: tf.cast(rows * tf.random.stateless_uniform([count], [seed, rows]) ** 4, tf.int64)
        for name, rows in TABLES.items()
    }
    chance = tf.sigmoid(sum(2 * tf.sin(tf.cast(each, tf.float32)) for each in ids.values()))
    clicked = tf.cast(tf.random.stateless_uniform([count], [seed, 0]) < chance, tf.float32)
    return tf.data.Dataset.from_tensor_slices((ids, clicked)).batch(BATCH)


def click_model() -> keras.Model:
    ids = {name: keras.Input((), dtype="int64", name=f"{name}_id") for name in TABLES}
    rows = [keras.layers.Embedding(TABLES[name], 32, name=name)(ids[name]) for name in TABLES]
    hidden = keras.layers.Dense(64, "relu")(keras.layers.Concatenate()(rows))
    model = keras.Model(ids, keras.layers.Dense(1, "sigmoid")(hidden))
    model.compile(keras.optimizers.Adagrad(0.1), "binary_crossentropy", metrics=["accuracy"])
    return model


def photograph_page() -> None:
    """Trains a model, freezes a worker until it is replaced, and takes the picture later."""

    def after_batch(batch: int, logs: object) -> None:
        moment = len(model.history.epoch), batch
        if moment == (2, 200):
            os.kill(cluster.pid("worker", 1), signal.SIGSTOP)
            frozen.append(cluster.pid("worker", 1))
        if frozen and client.status().workers[1].state == "lost":
            os.kill(frozen.pop(), signal.SIGKILL)
        if moment == (4, 500):
            time.sleep(1)  # for the page's next update
            screenshot(page, DOCS / "images/dashboard.png")
            model.stop_training = True

    frozen: list[int] = []
    with (
        browser() as page,
        tempfile.TemporaryDirectory() as directory,
        psclient.LocalCluster(workers=3, ps=2) as cluster,
        psclient.Client(cluster, variable_partitioner="auto") as client,
    ):
        with client.strategy.scope():
            model = click_model()
        client.checkpoint(directory, every=datetime.timedelta(seconds=30), model=model)
        set_width(page, 1140)
        page.get(client.dashboard())
        psclient.keras.Trainer(model, client).fit(
            psclient.ShardedDataset(range(30), clicks),
            validation_data=psclient.ShardedDataset(range(30, 33), clicks),
            epochs=8,
            verbose=0,
            callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=after_batch)],
        )


if __name__ == "__main__":
    (DOCS / "images").mkdir(exist_ok=True)
    pictures = {"plot": plot_ratios, "page": photograph_page}
    for name in sys.argv[1:] or pictures:
        pictures[name]()
