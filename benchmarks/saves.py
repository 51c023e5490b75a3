"""What saves cost a job in training, with a table of 200 MB or 2 GB beside 25 small ones."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import os
import signal
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import psutil
import tensorflow as tf
from absl import logging

import psclient
from benchmarks.harness import Row, peak_bytes, reset_peak
from psclient.checkpoints.saver import Want
from psclient.client import internals_of

_SIZES = {"200 MB": 200_000_000, "2 GB": 2_000_000_000}
_WIDTH, _SMALL_TABLES, _SMALL_ROWS, _SMALL_WIDTH = 64, 25, 1000, 8
_BATCH, _PS_TASKS, _RUNS = 1024, 2, 3
_CHANGED_ROWS = 50_000, 500_000
_MINUTE = 60.0


class _Figures(NamedTuple):
    """What one table's job has measured. A pair is psclient's figure and its yardstick."""

    gap: tuple[float, float]
    peak: float
    save: tuple[float, float]
    increments: list[tuple[float, float]]  # the bytes for each that changed, and the seconds
    cost: tuple[float, float]  # the share of a minute's steps, and the MB of its increment
    recoveries: list[tuple[float, float]]  # with the files in memory, and then not


class _Stopwatch(keras.layers.Layer):
    """Notes the longest time between two steps on the worker. A callback hears of many at once."""

    def __init__(self) -> None:
        super().__init__()
        self.last, self.longest = (
            self.add_weight((), "zeros", "float64", trainable=False, autocast=False)
            for _ in range(2)
        )

    def call(self, x: Any) -> Any:
        now = tf.timestamp()
        self.longest.assign(tf.maximum(self.longest, now - self.last))
        self.last.assign(now)
        return x


class _Job:
    """A model with Adagrad or Adam on one worker and two ps tasks, and its checkpoints."""

    def __init__(self, stack: contextlib.ExitStack, size: int, kind: str) -> None:
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.cluster = stack.enter_context(psclient.LocalCluster(workers=1, ps=_PS_TASKS))
        self.client = client = stack.enter_context(psclient.Client(self.cluster))
        self.rows, self.columns = size // (4 * _WIDTH), 3 if kind == "adam" else 2
        self.row_bytes = 4 * _WIDTH * self.columns + 16 * (kind == "dynamic")
        with client.strategy.scope():
            self._stopwatch = _Stopwatch()
            ids, layers = keras.Input((), dtype="int64"), keras.layers
            large = (
                psclient.keras.DynamicEmbedding(_WIDTH, self.rows) if kind == "dynamic" else None
            )
            found = [(large or layers.Embedding(self.rows, _WIDTH))(ids)]
            small = (layers.Embedding(_SMALL_ROWS, _SMALL_WIDTH) for _ in range(_SMALL_TABLES))
            found += [table(ids % _SMALL_ROWS) for table in small]
            model = keras.Model(ids, self._stopwatch(layers.Dense(1)(layers.Concatenate()(found))))
            model.compile("adam" if kind == "adam" else "adagrad", "mse")
        self._trainer, self._random = (
            psclient.keras.Trainer(model, client),
            np.random.default_rng(0),
        )
        self._model = model
        self.fit(np.arange(self.rows), 50_000)  # so that every row is in memory, and has moments
        self.checkpointer = client.checkpoint(self.folder, keep=1, model=model)
        self.checkpointer.save()

    def fit(self, ids: np.ndarray, batch: int, **options: Any) -> None:
        data = psclient.ShardedDataset.from_arrays((ids, np.float32(ids % 2)), batch)
        self._trainer.fit(data, verbose=0, **options)

    @contextlib.contextmanager
    def training(self, *, is_skewed: bool) -> Iterator[None]:
        """Trains in the block, on ids that are uniform, or whose logarithm is."""
        count, ended = 10_000 * _BATCH, threading.Event()
        ids = self._random.integers(self.rows, size=count)
        if is_skewed:
            ids = (self.rows ** self._random.random(count)).astype(np.int64) * 1_000_003 % self.rows

        def note(batch: int, logs: object) -> None:
            self._model.stop_training = ended.is_set()

        options = {
            "epochs": 1000,
            "callbacks": [keras.callbacks.LambdaCallback(on_train_batch_end=note)],
        }
        first = self._steps()
        (thread := threading.Thread(target=self.fit, args=(ids, _BATCH), kwargs=options)).start()
        try:
            while self._steps() < first + 300 and thread.is_alive():
                time.sleep(0.1)
            yield
        finally:
            ended.set()
            thread.join()

    def steps_around(self, action: Callable[[], object]) -> tuple[float, int, float]:
        """Returns the seconds of an action and a moment after, their steps, and the longest gap."""
        self._stopwatch.longest.assign(0)
        first, began = self._steps(), time.perf_counter()
        action()
        time.sleep(0.5)
        return time.perf_counter() - began, self._steps() - first, float(self._stopwatch.longest)

    def _steps(self) -> int:
        return int(self._model.optimizer.iterations.numpy())

    def increment(self) -> int:
        """Saves an increment, and returns its bytes."""
        checkpoints, before = internals_of(self.client).checkpoints, _bytes_in(self.folder)
        checkpoints.saver.save(checkpoints.by_directory[str(self.folder)], Want.LEAST)
        return _bytes_in(self.folder) - before


def _measure(size: int, kind: str) -> _Figures:
    logging.set_verbosity(logging.FATAL)
    with contextlib.ExitStack() as stack:
        job = _Job(stack, size, kind)
        gap, peak = _gap_and_peak(job)
        saves = [(_seconds(job.checkpointer.save), _plain_write(job.folder)) for _ in range(_RUNS)]
        recoveries = [
            _medians([_recovery(job, is_cold) for _ in range(_RUNS)]) for is_cold in (False, True)
        ]
        increments = [_medians([_increment(job, n) for _ in range(_RUNS)]) for n in _CHANGED_ROWS]
        return _Figures(gap, peak, _medians(saves), increments, _cost(job), recoveries)


def _gap_and_peak(job: _Job) -> tuple[tuple[float, float], float]:
    """Returns the longest gap with saves and with none, and a ps's peak over its share."""
    share, pids = job.rows * job.row_bytes / _PS_TASKS, [job.cluster.pid("ps", n) for n in (0, 1)]
    with job.training(is_skewed=False):
        quiet, before = job.steps_around(lambda: time.sleep(3))[2], [*map(reset_peak, pids)]
        saves = [job.checkpointer.save, job.increment] * _RUNS
        gap = max(job.steps_around(save)[2] for save in saves)
        growth = max(peak_bytes(pid) - was for pid, was in zip(pids, before, strict=True))
    return (gap, quiet), 1 + growth / share


def _increment(job: _Job, rows: int) -> tuple[float, float]:
    job.checkpointer.save()
    job.fit(np.random.default_rng().choice(job.rows, rows, replace=False), 25_000)
    began, small = time.perf_counter(), _SMALL_TABLES * _SMALL_ROWS * _SMALL_WIDTH * 4 * job.columns
    return job.increment() / (rows * job.row_bytes + small), time.perf_counter() - began


def _cost(job: _Job) -> tuple[float, float]:
    """Returns the share of a minute's steps that its increment takes, and that increment's MB."""
    job.checkpointer.save()
    sizes = []
    with job.training(is_skewed=True):
        quiet_seconds, quiet_steps, _ = job.steps_around(lambda: time.sleep(_MINUTE))
        seconds, steps, _ = job.steps_around(lambda: sizes.append(job.increment()))
    return (seconds - steps * quiet_seconds / quiet_steps) / _MINUTE, sizes[0] / 1e6


def _recovery(job: _Job, is_cold: bool) -> tuple[float, float]:
    """Returns the seconds of `recover` once a ps has restarted, and of reading the same files."""
    (victim := psutil.Process(job.cluster.pid("ps", 0))).send_signal(signal.SIGKILL)
    victim.wait(60)
    member = internals_of(job.client).membership.of_job("ps")[0]
    while member.channel or not member.answering:
        time.sleep(0.01)
    files = sorted(job.folder.glob("ckpt-*.*"))

    def timed(action: Callable[[], object]) -> float:
        for file in files if is_cold else ():
            with open(file, "rb") as opened:
                os.fsync(opened.fileno())
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return _seconds(action)

    return timed(job.client.recover), timed(lambda: [np.fromfile(f, np.uint8) for f in files])


def _plain_write(folder: Path) -> float:
    """Returns the seconds to write as many bytes as a folder has, and to delete an older copy."""
    block = np.random.default_rng(0).bytes(16 << 20)
    whole, rest = divmod(_bytes_in(folder), len(block))

    def write(path: Path) -> None:
        with open(path, "wb") as file:
            file.writelines([*itertools.repeat(block, whole), block[:rest]])

    with tempfile.TemporaryDirectory() as scratch:
        write(old := Path(scratch, "old"))
        return _seconds(lambda: write(Path(scratch, "new"))) + _seconds(old.unlink)


def _bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def _seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def _medians(pairs: list[tuple[float, float]]) -> tuple[float, float]:
    first, second = map(statistics.median, zip(*pairs, strict=True))
    return first, second


def _rows(label: str, found: _Figures) -> Iterator[Row]:
    def ratio(name: str, pair: tuple[float, float]) -> Row:
        detail = f"{pair[0]:.2f} s, and plainly {pair[1]:.2f} s"
        return Row(f"{label}: {name}", pair[0] / pair[1], "×", detail, at_most=2)

    detail = f"{found.gap[1]:.2f} s with no save"
    yield Row(f"{label}: the longest gap", found.gap[0], "s", detail, at_most=0.5)
    yield Row(f"{label}: a ps's peak, to its share", found.peak, "×", at_most=1.25)
    for rows, (size, seconds) in zip(_CHANGED_ROWS, found.increments, strict=True):
        detail = f"of the bytes that changed, in {seconds:.2f} s"
        yield Row(f"{label}: {rows:,} changed rows", size, "×", detail, at_most=1.3)
    detail = f"for {found.cost[1]:.0f} MB"
    yield Row(f"{label}: steps lost to increments", 100 * found.cost[0], "%", detail, at_most=3)
    yield ratio("a full save", found.save)
    yield ratio("a recovery from memory", found.recoveries[0])
    yield ratio("a recovery from disk", found.recoveries[1])


def run(only: str) -> Iterator[Row]:
    """Runs the table with Adagrad, or else with "adam" or as a "dynamic" one."""
    found = []
    for label, size in _SIZES.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found.append(pool.submit(_measure, size, only).result())
        yield from _rows(label, found[-1])
    small, large = found
    yield Row("the gap at 2 GB, to 200 MB", large.gap[0] / small.gap[0], "×", at_most=1.5)
    times = large.increments[0][1] / small.increments[0][1]
    yield Row("an increment's time at 2 GB, to 200 MB", times, "×", at_most=1.5)
