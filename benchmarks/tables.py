"""Memory and time of a 2 GB table with Adagrad on four ps tasks, from creation to export."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import keras
import numpy as np
import psutil
import tensorflow as tf

import psclient
from benchmarks.harness import Row, peak_bytes, reset_peak

_PS_TASKS = 4
_WIDTH = 64
_TABLE_BYTES = 2_000_000_000
# What a ps needs at any size: half for the few ranges of rows in hand, and half for Numba.
_ALLOWANCE_BYTES = 300_000_000
_CRITEO_ROWS = (
    *(1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194),
    *(27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572),
)


class _Stage(NamedTuple):
    """One stage's seconds, and how far the fullest ps and the client peaked above idle."""

    name: str
    seconds: float
    ps_bytes: int
    client_bytes: int


class _Meter:
    """Measures stages, against each process's resident memory before the first."""

    def __init__(self, cluster: psclient.LocalCluster) -> None:
        self.stages: list[_Stage] = []
        self._cluster = cluster
        self._idle = [reset_peak(pid) for pid in self._pids()]

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        for pid in self._pids():
            reset_peak(pid)
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
        peaks = [peak_bytes(pid) - idle for pid, idle in zip(self._pids(), self._idle, strict=True)]
        self.stages.append(_Stage(name, seconds, max(peaks[1:]), peaks[0]))

    def _pids(self) -> list[int]:
        return [os.getpid(), *(self._cluster.pid("ps", index) for index in range(_PS_TASKS))]


def _model(rows: list[int], width: int) -> keras.Model:
    inputs = [keras.Input((), dtype="int64") for _ in rows]
    found = [keras.layers.Embedding(n, width)(ids) for n, ids in zip(rows, inputs, strict=True)]
    output = keras.layers.Dense(1)(keras.layers.Concatenate()(found))
    model = keras.Model(inputs if inputs[1:] else inputs[0], output)
    model.compile("adagrad", "mse")
    return model


def _life_of_a_table(table_bytes: int, through_client: bool) -> list[_Stage]:
    rows = table_bytes // (4 * _WIDTH)
    ids = np.random.default_rng(0).integers(rows, size=20 * 1024)
    io_device = "/job:chief" if through_client else None
    with (
        tempfile.TemporaryDirectory() as folder,
        psclient.LocalCluster(workers=1, ps=_PS_TASKS) as cluster,
        psclient.Client(cluster) as client,
    ):
        meter = _Meter(cluster)
        with meter.stage("create"), client.strategy.scope():
            model = _model([rows], _WIDTH)
        with meter.stage("fit"):
            psclient.keras.Trainer(model, client).fit(ids, ids % 2, batch_size=1024, verbose=0)
        predict = tf.function(lambda: model(tf.constant(ids[:1024])))
        expected = client.schedule(predict).fetch()
        options = tf.train.CheckpointOptions(experimental_io_device=io_device)
        checkpointer = client.checkpoint(f"{folder}/checkpoints", options=options, model=model)
        with meter.stage("save"):
            checkpointer.save()
        with meter.stage("recover"):
            victim = psutil.Process(cluster.pid("ps", 0))
            victim.send_signal(signal.SIGKILL)
            victim.wait(60)
            client.recover(300)
        with meter.stage("restore"):
            checkpointer.restore()
        with meter.stage("export"):
            archive = keras.export.ExportArchive()  # as `model.export`, which takes no options
            archive.track_and_add_endpoint("serve", model, [tf.TensorSpec([None], tf.int64)])
            archive.write_out(
                f"{folder}/export",
                tf.saved_model.SaveOptions(experimental_io_device=io_device),
                verbose=False,
            )
        np.testing.assert_allclose(client.schedule(predict).fetch(), expected)
        loaded = tf.saved_model.load(f"{folder}/export")
        np.testing.assert_allclose(loaded.serve(ids[:1024]), expected, atol=1e-6)
    return meter.stages


def _criteo_bytes() -> list[int]:
    """Returns the bytes of variables on each ps, with Criteo's 26 tables and their slots."""
    from psclient.cluster.spec import Task
    from psclient.variables.registry import variable_registry

    with (
        psclient.LocalCluster(workers=1, ps=_PS_TASKS) as cluster,
        psclient.Client(cluster) as client,
        client.strategy.scope(),
    ):
        model = _model(list(_CRITEO_ROWS), 8)
        model.optimizer.build(model.trainable_variables)
        return [sum(variable_registry().sizes_on(Task("ps", index))) for index in range(_PS_TASKS)]


def _in_a_new_process(measure: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *args).result()


def _memory_rows(label: str, stages: list[_Stage], size: int, allowance: int) -> Iterator[Row]:
    def each(figure: Callable[[_Stage], float], digits: int = 0) -> str:
        return ", ".join(f"{stage.name} {figure(stage):.{digits}f}" for stage in stages)

    share = 2 * size / _PS_TASKS  # Adagrad has one slot
    ratio = (max(stage.ps_bytes for stage in stages) - allowance) / share
    past = f", past {allowance / 1e6:.0f} MB" if allowance else ""
    detail = f"of {share / 1e6:.0f} MB; {each(lambda stage: stage.ps_bytes / 1e6)}"
    yield Row(f"{label}: a ps's peak{past}", ratio, "×", detail, at_most=1.4)
    growth = max(stage.client_bytes for stage in stages) / 1e6
    detail = each(lambda stage: stage.client_bytes / 1e6)
    yield Row(f"{label}: the client's growth", growth, "MB", detail, at_most=600)
    yield Row(f"{label}: time", _seconds(stages), "s", each(lambda stage: stage.seconds, 1))


def _seconds(stages: list[_Stage]) -> float:
    return sum(stage.seconds for stage in stages)


def run(only: str) -> Iterator[Row]:
    if only in ("", "tenth", "full"):
        tenth = _in_a_new_process(_life_of_a_table, _TABLE_BYTES // 10, False)
        yield from _memory_rows("200 MB", tenth, _TABLE_BYTES // 10, _ALLOWANCE_BYTES)
    if only in ("", "full"):
        full = _in_a_new_process(_life_of_a_table, _TABLE_BYTES, False)
        yield from _memory_rows("2 GB", full, _TABLE_BYTES, 0)
        yield Row("time at 2 GB, to 200 MB", _seconds(full) / _seconds(tenth), "×", at_most=10)
    if only in ("", "routed"):
        routed = _in_a_new_process(_life_of_a_table, _TABLE_BYTES, True)
        yield from _memory_rows("2 GB, by the client", routed, _TABLE_BYTES, 0)
    if only in ("", "criteo"):
        sizes = _in_a_new_process(_criteo_bytes)
        detail = ", ".join(f"{size / 1e6:.0f}" for size in sizes) + " MB"
        yield Row(
            "Criteo: fullest ps, to emptiest", max(sizes) / min(sizes), "×", detail, None, 1.1
        )
