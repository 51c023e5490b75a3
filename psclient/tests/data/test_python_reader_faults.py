"""Totals from Parquet and from a generator, with workers that are killed and frozen."""

import os
import signal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import psclient
from psclient.tests.records import BATCH, Census
from psclient.tests.support import LIMIT, freeze_process, in_background, until, until_live

ROWS, SHARDS = 600, 3


def generated(folder):
    def read(shard):
        mark = folder / f"{shard}-{os.getpid()}.open"
        mark.touch()
        try:
            for batch in np.arange(ROWS * shard, ROWS * (shard + 1)).reshape(-1, BATCH):
                yield {"n": batch}
        finally:
            mark.unlink()

    signature = {"n": tf.TensorSpec([BATCH], tf.int64)}
    return psclient.ShardedDataset.from_generator(range(SHARDS), read, signature)


def stored(folder):
    table = pa.table({"n": np.arange(ROWS * SHARDS)})
    pq.write_table(table, folder / "n.parquet", row_group_size=ROWS)
    return psclient.ShardedDataset.from_parquet(folder / "n.parquet", BATCH)


@pytest.mark.slow
@pytest.mark.parametrize("make_data", [generated, stored])
def test_workers_are_killed_and_frozen_in_mid_epoch(connect, tmp_path, make_data):
    with psclient.LocalCluster(workers=3, restart=False) as cluster, connect(cluster) as client:
        until_live(client, 0, 1, 2)
        census, barrier = Census(client, ROWS * SHARDS), client._queue.barrier
        killed, frozen = cluster.pid("worker", 0), cluster.pid("worker", 1)

        def step(batch):
            return census.step(batch["n"])

        with barrier.limit(150):
            epoch = in_background(client.run_epoch, step, make_data(tmp_path))
            until(lambda: barrier.finished_steps >= 120 or epoch.done())
            os.kill(killed, signal.SIGKILL)
            freeze_process(frozen)
        try:
            census.check(epoch.result(LIMIT), [ROWS] * SHARDS)
        finally:
            os.kill(frozen, signal.SIGCONT)
        # The worker that thaws closes the generator that it had open.
        until(lambda: not list(tmp_path.glob(f"*-{frozen}.open")))
