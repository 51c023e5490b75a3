"""Counts records in a table, while the chief and a ps are killed as each kind of save is written.

This module is also the chief. Each step adds 1 to the rows of its records. So after every restore
and recovery, the counts must add up to the position in the data, and at the end each is the number
of epochs.
"""

from __future__ import annotations

import collections
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from absl import logging

import psclient
from benchmarks.checkpoint_faults import damage

_RECORDS, _BATCH, _WIDTH = 200_000, 250, 64
_FULL_STEPS, _INCREMENT_STEPS = 400, 40
_HANG_SECONDS = 120
_DATA_FILES = {"full": "ckpt-*.data-*", "increment": "ckpt-*_increments/*.data-*"}
FAULTS = (
    *(f"{task} in {kind}" for task in ("chief", "ps") for kind in _DATA_FILES),
    "chief in last",  # the save after SIGTERM
    "ps in last",
    "damaged increment",
)


def check(seed: int, rounds: int) -> collections.Counter[str]:
    """Strikes each fault `rounds` times, and returns how often. It exits if a count is wrong."""
    chance = random.Random(seed)
    plan = chance.sample(FAULTS * rounds, len(FAULTS) * rounds)
    with tempfile.TemporaryDirectory() as folder, psclient.LocalCluster(workers=2, ps=2) as cluster:
        job = _Job(cluster, Path(folder), chance)
        try:
            for fault in plan:
                job.strike(fault)
            job.finish()
        finally:
            job.kill_chief()
    return collections.Counter(plan)


class _Job:
    """The chief's process, which is started again whenever it has ended."""

    def __init__(self, cluster: psclient.LocalCluster, folder: Path, chance: random.Random) -> None:
        self._cluster, self._folder, self._chance = cluster, folder, chance
        self._directory, self._checks = folder / "checkpoints", 0
        self._start()

    def strike(self, fault: str) -> None:
        """Strikes a fault, and waits until the chief has checked what it has got back."""
        task, _, kind = fault.partition(" in ")
        if kind == "last":
            self._chief.terminate()
            with contextlib.suppress(ChildProcessError):  # its save has been too quick to hit
                self._await_write("increment")
        else:
            self._await_write(kind or "increment")
        if task == "ps":
            os.kill(self._cluster.pid("ps", self._chance.randrange(2)), signal.SIGKILL)
            if kind != "last":
                return self._await_check()
            self._chief.wait(_HANG_SECONDS)
        self.kill_chief()
        if not kind:
            newest = max(self._directory.glob("ckpt-*_increments/*.index"), key=os.path.getmtime)
            damage(str(self._chance.choice([*newest.parent.glob("*.index")]))[:-6], self._chance)
        self._start()

    def finish(self) -> None:
        (self._folder / "finish").touch()
        if self._chief.wait(_HANG_SECONDS):
            sys.exit("FAILED: the chief has not ended well.")

    def kill_chief(self) -> None:
        self._chief.kill()
        self._chief.wait()

    def _start(self) -> None:
        arguments = json.dumps(self._cluster.spec), self._folder
        self._chief = subprocess.Popen([sys.executable, "-m", __name__, *arguments])
        self._await_check()

    def _await_check(self) -> None:
        log = self._folder / "checks"
        self._until(lambda: log.exists() and len(log.read_text()) > self._checks)
        self._checks = len(log.read_text())
        began = time.time()  # there is then something to recover, and something to lose
        self._until(lambda: any(changed > began for changed in self._times_of_increments()))

    def _times_of_increments(self) -> Iterator[float]:
        for index in self._directory.glob("ckpt-*_increments/*.index"):
            yield index.stat().st_mtime

    def _await_write(self, kind: str) -> None:
        """Returns while some data files are being written."""
        old = {*self._directory.glob(_DATA_FILES[kind])}

        def is_writing() -> bool:
            new = {*self._directory.glob(_DATA_FILES[kind])} - old
            return any(not file.with_suffix(".index").exists() for file in new)

        self._until(is_writing)

    def _until(self, condition: Callable[[], bool]) -> None:
        end = time.monotonic() + _HANG_SECONDS
        while True:
            with contextlib.suppress(FileNotFoundError):  # an old checkpoint has just been deleted
                if condition():
                    return
            if self._chief.poll() is not None:
                raise ChildProcessError(f"The chief has ended with {self._chief.returncode}.")
            if time.monotonic() > end:
                sys.exit("FAILED: the chief hangs.")
            time.sleep(0.001)


def _run_chief(spec: dict[str, dict[str, str]], folder: Path) -> None:
    logging.set_verbosity(logging.FATAL)
    warnings.filterwarnings("ignore", "Using the older checkpoint")
    records = np.arange(_RECORDS)
    with psclient.Client(spec, max_attempts=20) as client:
        with client.strategy.scope():
            fixed = keras.layers.Embedding(_RECORDS, _WIDTH, embeddings_initializer="zeros")
            dynamic = psclient.keras.DynamicEmbedding(1, _RECORDS, embeddings_initializer="zeros")
            fixed.build()
            (optimizer := keras.optimizers.SGD(1.0)).build(
                weights := [fixed.embeddings, dynamic.rows]
            )

        def count(ids: tf.Tensor) -> None:
            with tf.GradientTape() as tape:
                loss = -tf.reduce_sum(fixed(ids)) - tf.reduce_sum(dynamic(ids, training=True))
            optimizer.apply(tape.gradient(loss, weights), weights)

        def check_counts() -> None:
            counts, batches = fixed(records).numpy(), json.loads(data.serialize())["batches"]
            extra = counts[:, 0] - data.epoch
            is_whole = (counts == dynamic(records).numpy()).all() and np.isin(extra, [0, 1]).all()
            if not is_whole or extra.sum() != batches * _BATCH:
                sys.exit(
                    f"FAILED: the counts are not those of epoch {data.epoch}, batch {batches}."
                )
            with open(folder / "checks", "a") as log:
                log.write(".")

        data = psclient.ShardedDataset.from_arrays(records, _BATCH, shuffle=True, seed=0)
        things = {"fixed": fixed, "dynamic": dynamic, "optimizer": optimizer, "data": data}
        intervals = {"every": _FULL_STEPS, "increments": _INCREMENT_STEPS}
        checkpointer = client.checkpoint(folder / "checkpoints", **intervals, **things)
        if not checkpointer.restore():
            checkpointer.save()
        check_counts()
        while not (folder / "finish").exists() or json.loads(data.serialize())["batches"]:
            try:
                client.run_epoch(count, data)
            except psclient.ParameterServerFailureError:
                client.recover()
                check_counts()
        check_counts()


if __name__ == "__main__":
    _run_chief(json.loads(sys.argv[1]), Path(sys.argv[2]))
