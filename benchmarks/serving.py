"""Publishing, served lookups, and rows in and out as Parquet, for tables of width 16 on two ps."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import Row, interleave, peak_bytes, reset_peak

WIDTH, BATCH, CHANGED_ROWS = 16, 1024, 50_000
SIZES = {"1M": 1_000_000, "10M": 10_000_000}
_GROUP_ROWS, _FILES = 1 << 17, 4
_sessions: dict[str, Any] = {}  # in the process that serves


def run(only: str = "") -> Iterator[Row]:
    for name, count in SIZES.items():
        if name.startswith(only) or not only:
            with _process() as process, tempfile.TemporaryDirectory() as folder:
                for row in process.submit(_measure, count, folder).result():
                    yield Row(**{**vars(row), "name": f"{name}: {row.name}"})


def _process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _seconds(action: Callable[..., Any], *arguments: Any) -> float:
    began = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - began


def _ids(kind: str, numbers: np.ndarray) -> np.ndarray:
    """Spreads the ids of a dynamic table over all of int64, as fingerprints are."""
    return numbers if kind == "fixed" else (numbers * 0x2545F4914F6CDD1D) ^ (numbers >> 3)


def _measure(count: int, folder: str) -> list[Row]:
    import keras

    import psclient

    rows, models = list[Row](), dict[str, Any]()
    with psclient.LocalCluster(workers=1, ps=2) as cluster, psclient.Client(cluster) as client:

        def new_model(kind: str) -> Any:
            with client.strategy.scope():
                fixed = keras.layers.Embedding(count, WIDTH) if kind == "fixed" else None
                layer = fixed or psclient.keras.DynamicEmbedding(WIDTH, count)
                model = keras.Sequential([keras.Input((), dtype="int64"), layer])
                model.compile(keras.optimizers.Adagrad(), "mse")
                model.optimizer.build(model.trainable_weights)
            return model

        with _process() as server:
            for kind in "fixed", "dynamic":
                rows += _parquet(kind, new_model, models, count, f"{folder}/{kind}-rows")
                rows += _publishing(kind, models[kind], client, server, count, f"{folder}/{kind}")
                del models[kind]
            rows += server.submit(_lookups, count).result()
    return rows


def _parquet(kind: str, new_model: Any, models: Any, count: int, folder: str) -> Iterator[Row]:
    """Times both ways beside pyarrow on both cores, which has the same files and settings."""
    import psclient

    with _process() as peer:
        peer.submit(_make_rows, kind, count).result()

        def by_peer(job: Callable[[str], None], path: str) -> Callable[[], float]:
            return lambda: peer.submit(_seconds, job, path).result()

        def load() -> float:
            models[kind] = new_model(kind)
            return ours(psclient.keras.table(models[kind].layers[0]).load_parquet, f"{folder}/in")

        def write() -> float:
            shutil.rmtree(f"{folder}/out", ignore_errors=True)
            return ours(psclient.keras.table(models[kind].layers[0]).to_parquet, f"{folder}/out")

        def ours(action: Callable[[str], None], path: str) -> float:
            before, seconds = reset_peak(os.getpid()), _seconds(action, path)
            growths.append(peak_bytes(os.getpid()) - before)
            return seconds

        growths = list[int]()
        by_peer(_write_rows, f"{folder}/in")()
        for name, own, job in (
            ("load_parquet", load, _read_rows),
            ("to_parquet", write, _write_rows),
        ):
            ours_took, peer_took = interleave(own, by_peer(job, f"{folder}/in"), runs=3)
            detail = f"{count / ours_took / 1e6:.1f} and {count / peer_took / 1e6:.1f}M rows/s"
            yield Row(f"{kind} {name}, to pyarrow", peer_took / ours_took, "×", detail, 0.5)
    yield Row(f"{kind} client's growth in those", max(growths[1:]) / 1e6, "MB", at_most=20)
    shutil.rmtree(folder)


def _make_rows(kind: str, count: int) -> None:
    values = np.random.default_rng(0).random(count * WIDTH, "float32")
    vectors = pa.FixedSizeListArray.from_arrays(values, WIDTH)
    item = pa.field("element", pa.float32(), False)
    fields = [pa.field("id", pa.int64(), False), pa.field("vector", pa.list_(item, WIDTH), False)]
    _sessions["rows"] = pa.table([_ids(kind, np.arange(count)), vectors], pa.schema(fields).names)
    _sessions["rows"] = _sessions["rows"].cast(pa.schema(fields))


def _write_rows(folder: str) -> None:
    rows, step = _sessions["rows"], -(-len(_sessions["rows"]) // _FILES)
    plain = {"use_dictionary": False, "compression": "none", "write_statistics": ["id"]}
    os.makedirs(folder, exist_ok=True)

    def write(numbers: range) -> None:
        for number in numbers:
            path = f"{folder}/{number}.parquet"
            pq.write_table(rows.slice(number * step, step), path, _GROUP_ROWS, **plain)

    other = threading.Thread(target=write, args=[range(0, _FILES, 2)])
    other.start()
    write(range(1, _FILES, 2))
    other.join()


def _read_rows(folder: str) -> None:
    pq.read_table(folder)


def _publishing(
    kind: str, model: Any, client: Any, server: Any, count: int, folder: str
) -> Iterator[Row]:
    import keras

    import psclient

    publisher, trainer = (
        psclient.keras.Publisher(model, folder),
        psclient.keras.Trainer(model, client),
    )
    began, version = time.perf_counter(), publisher.publish()
    written = time.perf_counter() - began
    loaded, first = server.submit(_load, kind, version).result()
    size = _bytes_in(version) / (count * WIDTH * 4)
    yield Row(
        f"{kind} version, to its rows", size, "×", f"{written:.1f} s, loads in {loaded:.1f} s"
    )
    yield Row(f"{kind} first request", 1000 * first, "ms")
    random, sizes, seconds = np.random.default_rng(1), [], []
    for turn in range(1, 6):
        numbers = random.choice(count, CHANGED_ROWS, replace=False)
        if kind == "dynamic":  # a tenth are new, and evict as many
            numbers[::10] += turn * count
        ids = _ids(kind, numbers)
        trainer.fit(ids, np.ones((len(ids), WIDTH), "float32"), BATCH, verbose=0)
        began, change = time.perf_counter(), publisher.publish()
        found = server.submit(_apply_and_look_up, kind, change, ids[-BATCH:]).result()
        seconds.append(time.perf_counter() - began)
        sizes.append(_bytes_in(change) / (CHANGED_ROWS * WIDTH * 4))
        np.testing.assert_array_equal(found, model(ids[-BATCH:]))
    yield Row(f"{kind} change, to its rows", max(sizes), "×", at_most=1.3)
    detail = f"the slowest of five; the median is {statistics.median(seconds):.2f} s"
    yield Row(f"{kind} from publish() to served", max(seconds), "s", detail, at_most=2)

    ends = list[float]()
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: ends.append(time.time())
    )
    every = psclient.keras.Publisher(model, f"{folder}-callback", every=100)
    every.publish()
    ids = _ids(kind, random.integers(0, count, 2000 * BATCH))
    trainer.fit(ids, np.ones((len(ids), 1), "float32"), BATCH, verbose=0, callbacks=[note, every])
    gap = max(after - before for before, after in itertools.pairwise(ends))
    detail = f"{len(os.listdir(f'{folder}-callback/changes/1'))} changes"
    yield Row(f"{kind} longest gap between batches", gap, "s", detail)


def _bytes_in(folder: str) -> int:
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


# These run in a process with a plain session, as TensorFlow Serving has.


def _load(kind: str, path: str) -> tuple[float, float]:
    import tensorflow as tf

    began = time.perf_counter()
    with tf.Graph().as_default():
        session = tf.compat.v1.Session()
        _sessions[kind] = session, tf.compat.v1.saved_model.load(session, ["serve"], path)
    return time.perf_counter() - began, _seconds(_call, kind, "serving_default", np.arange(BATCH))


def _call(kind: str, name: str, value: Any) -> Any:
    session, graph = _sessions[kind]
    (given,), (output,) = (
        each.values()
        for each in (graph.signature_def[name].inputs, graph.signature_def[name].outputs)
    )
    return session.run(output.name, {given.name: value})


def _apply_and_look_up(kind: str, change: str, ids: np.ndarray) -> np.ndarray:
    _call(kind, "apply_changes", change)
    return _call(kind, "serving_default", ids)


def _lookups(count: int) -> list[Row]:
    """Times requests for ids that are spread evenly, so that few are in the processor's cache."""
    random, rows = np.random.default_rng(2), []

    def measure(kind: str, size: int) -> Callable[[], float]:
        def once() -> float:
            requests = _ids(kind, random.integers(0, count, (200, size)))
            return statistics.median(_seconds(_call, kind, "serving_default", r) for r in requests)

        return once

    for size in BATCH // 8, BATCH, 8 * BATCH:
        dynamic, fixed = interleave(measure("dynamic", size), measure("fixed", size))
        detail = f"{1e6 * dynamic:.0f} and {1e6 * fixed:.0f} µs"
        rows.append(
            Row(f"lookup of {size:,} ids, to fixed", dynamic / fixed, "×", detail, at_most=2)
        )
    return rows
