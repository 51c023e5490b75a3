"""The client's memory in `predict`, and the rate and memory of `predict_to_parquet`."""

from __future__ import annotations

import functools
import os
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import psclient
from benchmarks.harness import Contender, Rig, Row, interleave, peak_bytes, reset_peak

_BATCH, _RUNS = 1024, 3
_WIDE_ROWS, _INPUTS, _WIDTH = 200_000, 16, 256  # which is 205 MB of outputs
_CLICK_ROWS, _TABLES, _VOCABULARY = 1 << 17, 26, 10_000


def _predict_peak(rig: Rig, kind: str) -> float:
    """Returns how far the client's memory rises in `predict`, as a multiple of its output."""
    with rig.coordinator.strategy.scope():
        model = keras.Sequential([keras.Input((_INPUTS,)), keras.layers.Dense(_WIDTH)])
    trainer = psclient.keras.Trainer(model, rig.coordinator)

    def data(rows: int) -> Any:
        x = np.ones((rows, _INPUTS), "float32")
        # With a shard for each worker, half of the outputs have to wait for their turn.
        sharded = psclient.ShardedDataset.from_arrays(x, _BATCH, shard_size=rows // 2)
        return x if kind == "arrays" else sharded

    trainer.predict(data(4 * _BATCH + 2), _BATCH, verbose=0)
    inputs = data(_WIDE_ROWS)
    before = reset_peak(os.getpid())
    outputs = trainer.predict(inputs, _BATCH, verbose=0)
    return (peak_bytes(os.getpid()) - before) / outputs.nbytes


@functools.cache
def _click_trainer(rig: Rig) -> psclient.keras.Trainer:
    with rig.coordinator.strategy.scope():
        inputs = {f"c{n}": keras.Input((), dtype="int64", name=f"c{n}") for n in range(_TABLES)}
        rows = [keras.layers.Embedding(_VOCABULARY, 8)(ids) for ids in inputs.values()]
        hidden = keras.layers.Dense(64, "relu")(keras.layers.Concatenate()(rows))
        model = keras.Model(inputs, keras.layers.Dense(1, "sigmoid", name="score")(hidden))
    return psclient.keras.Trainer(model, rig.coordinator)


@functools.cache
def _clicks(path: str) -> psclient.ShardedDataset:
    return psclient.ShardedDataset.from_parquet(path, _BATCH, label="request")


def _write_clicks(path: str, rows: int) -> str:
    random = np.random.default_rng(1)
    columns = {f"c{n}": random.zipf(1.1, _CLICK_ROWS) % _VOCABULARY for n in range(_TABLES)}
    table = pa.concat_tables([pa.table(columns)] * (rows // _CLICK_ROWS))
    table = table.append_column("request", pa.array(np.arange(rows) + 10**15).cast(pa.string()))
    pq.write_table(table, path, row_group_size=1 << 16)
    return path


def _score(rig: Rig, path: str, to_parquet: bool) -> tuple[float, float]:
    """Returns the seconds that one run takes, and the client's peak in MB."""
    trainer, data = _click_trainer(rig), _clicks(path)
    with tempfile.TemporaryDirectory() as folder:
        reset_peak(os.getpid())
        began = time.perf_counter()
        if to_parquet:
            trainer.predict_to_parquet(data, folder, keep="request")
        else:
            trainer.predict(data, verbose=0)
        return time.perf_counter() - began, peak_bytes(os.getpid()) / 1e6


def run(only: str) -> Iterator[Row]:
    for kind in ("arrays", "shards") if only in "predict" else ():
        with Contender("psclient") as ours:  # a process keeps the memory that it once needed
            peak = ours(_predict_peak, kind)
        yield Row(f"predict of {kind}: peak, to its output", peak, "×", at_most=1.5)
    if only in "parquet":
        yield from _to_parquet()


def _to_parquet() -> Iterator[Row]:
    rows = 10 * _CLICK_ROWS
    with tempfile.TemporaryDirectory() as folder, Contender("psclient") as ours:
        small = _write_clicks(f"{folder}/small.parquet", _CLICK_ROWS)
        large = _write_clicks(f"{folder}/large.parquet", rows)
        usual, tenfold = [ours(_score, path, True)[1] for path in (small, small, large)][1:]
        theirs, mine = interleave(
            lambda: ours(_score, large, False)[0], lambda: ours(_score, large, True)[0], runs=_RUNS
        )
    rates = f"{rows / mine:,.0f} against {rows / theirs:,.0f} rows a second"
    yield Row("predict_to_parquet: rate, to predict's", theirs / mine, "×", rates, at_least=0.8)
    sizes = f"from {usual:.0f} MB"
    yield Row("the client's memory, at 10× the rows", tenfold - usual, "MB", sizes, at_most=20)
