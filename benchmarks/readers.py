"""A worker that reads 40 Criteo-shaped columns from Parquet and from a TSV file."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import tensorflow as tf

import psclient
from benchmarks.harness import (
    RELEASE,
    Contender,
    Rig,
    Row,
    interleave,
    peak_bytes,
    reset_peak,
    unpack_release,
)

_ROWS, _BATCH, _RUNS = 200_000, 1024, 3
# How many values each string column of Criteo's data has.
_VOCABULARIES = (
    *(1460, 583, 10_131_227, 2_202_608, 305, 24, 12_517, 633, 3, 93_145, 5683, 8_351_593, 3194),
    *(27, 14_992, 5_461_306, 10, 5652, 2173, 4, 7_046_547, 18, 15, 286_181, 105, 142_572),
)
_COLUMNS = {
    "label": tf.int64,
    **{f"I{number}": np.int64(0) for number in range(13)},
    **{f"C{number}": "" for number in range(26)},
}


class _Cost(NamedTuple):
    """What one epoch took."""

    seconds: float
    worker_cpu: float
    worker_peak_mb: float
    client_cpu: float
    client_bytes: float


def _table() -> pa.Table:
    """Returns a label, 13 counts and 26 hashes of eight letters. A fifth of most are null."""
    random = np.random.default_rng(1)
    columns = [pa.array(random.integers(2, size=_ROWS))]
    for _ in range(13):
        columns.append(pa.array(random.zipf(1.5, _ROWS) % 10_000, mask=random.random(_ROWS) < 0.2))
    for number, size in enumerate(_VOCABULARIES):
        hashes = (random.zipf(1.1, _ROWS) % size * 2_654_435_761).astype("uint32")
        letters = np.frombuffer(hashes.tobytes().hex().encode(), "S8")
        missing = random.random(_ROWS) < 0.2 * (number % 2)
        columns.append(pa.array(letters, mask=missing).cast(pa.string()))
    return pa.table(columns, list(_COLUMNS))


def _step(features: dict[str, tf.Tensor], label: tf.Tensor) -> tf.Tensor:
    """Does next to nothing. The iterator makes every column whether or not a step uses it."""
    return tf.size(label)


@functools.cache
def _dataset(path: str, shuffle: bool) -> psclient.ShardedDataset:
    datasets = psclient.ShardedDataset
    read = datasets.from_csv if path.endswith(".tsv") else datasets.from_parquet
    return read(path, _BATCH, _COLUMNS, label="label", shuffle=shuffle)


@contextlib.contextmanager
def _released(folder: str) -> Iterator[Contender]:
    """Gives a contender that runs the release whose CSV parser was made of TensorFlow's ops."""
    unpack_release(folder)
    here = os.getcwd()
    os.chdir(folder)  # where its servers look first
    sys.path.insert(0, folder)
    try:
        contender = Contender("psclient", workers=1)
    finally:
        sys.path.remove(folder)
        os.chdir(here)
    with contender:
        yield contender


def _own_traffic() -> int:
    """Returns the bytes that this process's open connections have sent and received."""
    lines = subprocess.check_output(["ss", "-tinpHO"], text=True).splitlines()
    own = "".join(line for line in lines if f"pid={os.getpid()}," in line)
    return sum(map(int, re.findall(r"bytes_(?:sent|received):(\d+)", own)))


def _epoch(rig: Rig, path: str, rows: int, shuffle: bool = False) -> _Cost:
    data, worker = _dataset(path, shuffle), psutil.Process(rig.cluster.pid("worker", 0))
    reset_peak(worker.pid)
    traffic, worker_cpu = _own_traffic(), sum(worker.cpu_times()[:2])
    began, client_cpu = time.perf_counter(), time.process_time()
    if rig.coordinator.run_epoch(_step, data).total != rows:
        raise RuntimeError("Some rows were not read exactly once.")
    seconds, client_cpu = time.perf_counter() - began, time.process_time() - client_cpu
    worker_cpu, peak = sum(worker.cpu_times()[:2]) - worker_cpu, peak_bytes(worker.pid) / 1e6
    return _Cost(seconds, worker_cpu, peak, client_cpu, _own_traffic() - traffic)


def _pyarrow_seconds(path: str) -> float:
    """Reads the file in one thread, in pieces of pyarrow's usual size, and does nothing with it."""
    began = time.perf_counter()
    with pq.ParquetFile(path) as file:
        for _ in file.iter_batches(use_threads=False):
            pass
    return time.perf_counter() - began


def _write(table: pa.Table, path: str) -> tuple[str, int]:
    """Writes a table. In Parquet it is one row group, which is the worst case for memory."""
    if path.endswith(".tsv"):
        options = pyarrow.csv.WriteOptions(delimiter="\t", quoting_style="none")
        pyarrow.csv.write_csv(table, path, options)
    else:
        pq.write_table(table, path, row_group_size=len(table))
    return path, len(table)


def _median(costs: list[_Cost]) -> _Cost:
    return _Cost(*map(statistics.median, zip(*costs, strict=True)))


def run(only: str) -> Iterator[Row]:
    table = _table()
    if only in "parquet":
        yield from _measure("Parquet", table, "parquet", "pyarrow's", 0.7)
    if only in "csv":
        yield from _measure("CSV", table[: _ROWS // 2], "tsv", f"{RELEASE}'s", 3)


def _measure(name: str, table: pa.Table, suffix: str, peer: str, target: float) -> Iterator[Row]:
    """Reads `table`, and then ten times as much in turns with the peer."""
    with (
        tempfile.TemporaryDirectory() as folder,
        Contender("psclient", workers=1) as ours,
        _released(folder) if suffix == "tsv" else contextlib.nullcontext() as release,
    ):
        small_file = _write(table, f"{folder}/small.{suffix}")
        path, rows = _write(pa.concat_tables([table] * 10), f"{folder}/large.{suffix}")
        file_bytes = os.path.getsize(path)
        # The small file comes first, since a process keeps the memory that it once needed. It is
        # read ten times, so that the allocator has seen as much work as the large file gives it.
        small = _median([ours(_epoch, *small_file) for _ in range(10)][-_RUNS:])
        costs: list[_Cost] = []

        def our_seconds() -> float:
            costs.append(ours(_epoch, path, rows))
            return costs[-1].seconds

        def their_seconds() -> float:
            return release(_epoch, path, rows).seconds if release else _pyarrow_seconds(path)

        theirs, _ = interleave(their_seconds, our_seconds, runs=_RUNS)
        mixed_small = _median([ours(_epoch, *small_file, True) for _ in range(10)][-_RUNS:])
        pairs = [[ours(_epoch, path, rows, way) for way in (False, True)] for _ in range(5)]
    plain, mixed = (_median([*each]) for each in zip(*pairs, strict=True))
    large = _median(costs[1:])
    rates = f"{rows / large.seconds:,.0f} against {rows / theirs:,.0f} rows a second"
    yield Row(f"{name}: rate, to {peer}", theirs / large.seconds, "×", rates, at_least=target)
    sizes = f"from {small.worker_peak_mb:.0f} MB; the large file has {file_bytes / 1e6:.0f} MB"
    growth = large.worker_peak_mb - small.worker_peak_mb
    yield Row("a worker's memory, at 10× the file", growth, "MB", sizes, at_most=50)
    rates = f"{rows / mixed.seconds:,.0f} against {rows / plain.seconds:,.0f} rows a second"
    yield Row("its rate with shuffle=True", plain.seconds / mixed.seconds, "×", rates, at_least=0.8)
    sizes = f"from {mixed_small.worker_peak_mb:.0f} MB"
    growth = mixed.worker_peak_mb - mixed_small.worker_peak_mb
    yield Row("its memory then, at 10× the file", growth, "MB", sizes, at_most=50)
    # The client makes about twenty calls a second, whatever the worker reads in that time.
    before, after = (100 * cost.client_cpu / cost.seconds for cost in (small, large))
    shares = f"{after:.1f}% of a core, from {before:.1f}%"
    yield Row("the client's CPU load, at 10× the file", after / before, "×", shares, at_most=1.25)
    before, after = (cost.client_bytes / 1e3 / cost.seconds for cost in (small, large))
    rates = f"{after:.0f} kB a second, from {before:.0f}"
    yield Row("its traffic rate, at 10× the file", after / before, "×", rates, at_most=1.25)
    share, total = 100 * large.client_bytes / file_bytes, f"{large.client_bytes / 1e3:.0f} kB"
    yield Row("its traffic, to the file's size", share, "%", total, at_most=1)
