"""Makes docs/images: the live page of a real job, and a plot of docs/performance.md's figures."""

from __future__ import annotations

import os
import re
import signal
import time
from pathlib import Path

import tensorflow as tf
from matplotlib.figure import Figure

import psclient
from psclient.tests.browser import browser

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| ([^|]+) \| [\d,.]+ \| [\d,.]+ \| ([\d.]+)× \|", re.MULTILINE)


def plot_ratios() -> None:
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


def photograph_page() -> None:
    with psclient.LocalCluster(workers=3, ps=2) as cluster, psclient.Client(cluster) as client:
        with client.strategy.scope():
            tables = [tf.Variable(tf.zeros([100_000, 32])) for _ in range(2)]

        @tf.function
        def evaluate() -> tf.Tensor:
            return tf.linalg.svd(tf.random.normal([160, 160]))[0][0]

        @tf.function
        def train_step() -> None:
            ids = tf.random.uniform([256], maxval=100_000, dtype=tf.int32)
            for table in tables:
                table.scatter_add(tf.IndexedSlices(tf.gather(table, ids) * evaluate(), ids))

        began, victims = time.monotonic(), [cluster.pid("worker", 1)]
        while time.monotonic() < began + 55:
            client.join()
            for step in [train_step] * 1000 + [evaluate] * 200:
                client.schedule(step)
            if victims and time.monotonic() > began + 20:
                os.kill(victims.pop(), signal.SIGSTOP)
                while client.status().workers[1].state == "live":
                    time.sleep(0.1)
                os.kill(cluster.pid("worker", 1), signal.SIGKILL)
        with browser() as page:
            page.set_window_size(1140, 1180)
            page.get(client.dashboard())
            page.implicitly_wait(30)
            page.find_element("css selector", "#timeline rect")
            page.find_element("tag name", "body").screenshot(str(DOCS / "images/dashboard.png"))
        client.cancel_all()


if __name__ == "__main__":
    (DOCS / "images").mkdir(exist_ok=True)
    plot_ratios()
    photograph_page()
