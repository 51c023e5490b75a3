"""`run_epoch` against `schedule`, with a slow worker, with many shards, and over many epochs."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any

import psutil
import tensorflow as tf

import psclient
from benchmarks.harness import Contender, Rig, Row, interleave
from psclient.data.positions import ShardPositions

_SHARDS, _BATCHES = 8, 100  # for the comparison with `schedule`
_UNEVEN_SHARDS, _UNEVEN_BATCHES, _STEP_SECONDS = 40, 3, 0.02


def _batches(shard: Any) -> tf.data.Dataset:
    return tf.data.Dataset.range(shard * 3200, (shard + 1) * 3200).batch(3200 // _BATCHES)


@functools.cache
def _embedding_job(rig: Rig) -> tuple[Any, Any, psclient.ShardedDataset]:
    client = rig.coordinator
    with client.strategy.scope():
        table = tf.Variable(tf.random.normal([_SHARDS * 3200, 16]))

    def step(ids: tf.Tensor) -> tf.Tensor:
        rows = tf.gather(table, ids)
        table.scatter_sub(tf.IndexedSlices(0.01 * tf.tanh(rows), ids))
        return tf.reduce_sum(rows)

    def endless() -> tf.data.Dataset:
        return tf.data.Dataset.range(_SHARDS).flat_map(_batches).repeat()

    iterator = iter(client.create_per_worker_dataset(endless))
    scheduled = tf.function(lambda iterator: step(next(iterator)))
    return step, (scheduled, (iterator,)), psclient.ShardedDataset(range(_SHARDS), _batches)


def _rate(rig: Rig, by_epoch: bool) -> float:
    client, (step, closure, data) = rig.coordinator, _embedding_job(rig)
    began = time.perf_counter()
    if by_epoch:
        client.run_epoch(step, data)
    else:
        sum(client.fetch([client.schedule(*closure) for _ in range(_SHARDS * _BATCHES)]))
    return _SHARDS * _BATCHES / (time.perf_counter() - began)


def _dawdle(batch: tf.Tensor) -> None:
    """Worker 0 takes ten times as long. Both wait on the clock, so neither slows the other."""
    slow = tf.distribute.coordinator.experimental_get_current_worker_index() == 0
    end = tf.timestamp() + tf.cast(tf.where(slow, 10.0, 1.0), tf.float64) * _STEP_SECONDS
    while tf.timestamp() < end:
        pass


@functools.cache
def _uneven_job(rig: Rig) -> tuple[Any, Any, psclient.ShardedDataset]:
    def half() -> tf.data.Dataset:
        return tf.data.Dataset.range(_UNEVEN_SHARDS * _UNEVEN_BATCHES // 2)

    @tf.function
    def whole_half(dataset: tf.data.Dataset) -> None:
        for batch in dataset:
            _dawdle(batch)

    halves = rig.coordinator.create_per_worker_dataset(half).build()
    return (
        whole_half,
        halves,
        psclient.ShardedDataset([_UNEVEN_BATCHES] * _UNEVEN_SHARDS, tf.data.Dataset.range),
    )


def _uneven_seconds(rig: Rig, by_epoch: bool) -> float:
    client, (whole_half, halves, data) = rig.coordinator, _uneven_job(rig)
    began = time.perf_counter()
    if by_epoch:
        client.run_epoch(_dawdle, data)
    else:
        values = [client.schedule(whole_half, (halves,)) for _ in range(2)]
        client.join()
        if {value.worker for value in values} != {0, 1}:
            raise RuntimeError("One worker took both halves.")
    return time.perf_counter() - began


def _ledger_seconds(count: int) -> float:
    began = time.perf_counter()
    positions = ShardPositions(count, seed=1)
    for shard in positions.remaining():
        for last in (False, False, True):
            positions.position(shard)
            positions.acknowledge(shard, 10, finished=last)
    positions.to_json()
    return time.perf_counter() - began


def _pipeline(rows: Any) -> tf.data.Dataset:
    wide = tf.data.Dataset.range(rows).map(lambda x: tf.fill([10_000], x), num_parallel_calls=2)
    return wide.prefetch(8)


def _fail_on_ninety(batch: tf.Tensor) -> None:
    tf.debugging.assert_less(batch[0], tf.constant(90, tf.int64))


@functools.cache
def _good_and_bad() -> list[psclient.ShardedDataset]:
    return [psclient.ShardedDataset([rows] * 3, _pipeline) for rows in (20, 1000)]


def _worker_after(rig: Rig, epochs: int) -> tuple[int, float]:
    """Runs epochs of which every second fails. Returns worker 0's threads and megabytes."""
    for number in range(epochs):
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            rig.coordinator.run_epoch(_fail_on_ninety, _good_and_bad()[number % 2])
    worker = psutil.Process(rig.cluster.pid("worker", 0))
    return worker.num_threads(), worker.memory_info().rss / 1e6


def run(only: str) -> Iterator[Row]:
    with Contender("psclient") as ours:
        if only in (title := "run_epoch's rate, to schedule's"):
            theirs, mine = interleave(*(functools.partial(ours, _rate, by) for by in (False, True)))
            yield Row(title, mine / theirs, "×", f"{mine:.0f} against {theirs:.0f} a second", 0.9)
        if only in (title := "a slow worker, against a fixed split"):
            measures = [functools.partial(ours, _uneven_seconds, by) for by in (False, True)]
            fixed, mine = interleave(*measures, runs=3)
            yield Row(title, fixed / mine, "×", f"{mine:.1f} s against {fixed:.1f} s", at_least=3)
        if only in "200 epochs":
            (threads, size), (later, later_size) = ours(_worker_after, 20), ours(_worker_after, 200)
            yield Row(
                "200 epochs: worker's threads", later - threads, "", f"from {threads}", at_most=5
            )
            yield Row(
                "200 epochs: its memory", later_size - size, "MB", f"from {size:.0f}", at_most=25
            )
    if only in (title := "ledger, per shard, 100,000 to 10,000"):
        few, many = interleave(*(functools.partial(_ledger_seconds, n) for n in (10**4, 10**5)))
        yield Row(title, many / few / 10, "×", f"{many:.2f} s for 100,000", at_most=2)
