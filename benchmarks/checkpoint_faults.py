"""The faults of `make chaos` that overlap a save, a restore or a recovery, or damage a file."""

from __future__ import annotations

import glob
import os
import random
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

import psclient
from benchmarks.counting_table import CountingTable

CHECKPOINT_FAULTS = ("ps in save", "ps in restore", "ps in recovery", "damage")


class CheckpointFaults:
    """Keeps the job's checkpoints, strikes faults at them, and checks each recovery.

    Attributes:
        recoveries: How many recoveries have been checked.
    """

    def __init__(
        self,
        client: psclient.Client,
        directory: str,
        every: int,
        kill_a_ps: Callable[[], None],
        seed: int,
        table: CountingTable,
        **trackables: Any,
    ) -> None:
        self.recoveries = 0
        self._client = client
        self._directory = directory
        self._kill_a_ps = kill_a_ps
        self._chance = random.Random(seed)
        self._table = table
        self._plain = tf.train.Checkpoint(**trackables)
        self._damaged: set[str] = set()
        self._checkpointer = client.checkpoint(
            directory, every=every, increments=False, table=table.layer, **trackables
        )
        self._checkpointer.save()

    def strike(self, fault: str) -> None:
        """Strikes one of `CHECKPOINT_FAULTS`, and recovers. No epoch may be running."""
        self._client.join()
        self._checkpointer.save()
        if fault == "ps in save":
            self._kill_during(self._checkpointer.save)
        elif fault == "ps in restore":
            self._kill_during(self._checkpointer.restore)
        elif fault == "ps in recovery":
            self._kill_during(self._client.recover, before=self._kill_and_await_failure)
        else:
            self._damaged.add(path := self._checkpointer.save())
            damage(path, self._chance)
            self._kill_a_ps()
        self.recover()

    def recover(self) -> None:
        """Recovers, and exits unless the state is then that of the newest whole checkpoint."""
        while True:
            self._client.recover()
            try:
                with tempfile.TemporaryDirectory() as scratch:
                    now = _tensors_in(self._plain.write(os.path.join(scratch, "now")))
                rows = self._table.checked_rows()
                break
            except tf.errors.OpError:  # another ps has been killed meanwhile
                self._await_failure()
        listed = tf.train.get_checkpoint_state(self._directory).all_model_checkpoint_paths
        newest = [path for path in listed if path not in self._damaged][-1]
        saved = _tensors_in(newest)
        of_table = [saved.pop(key) for key in sorted(saved) if key.startswith("table/")]
        entries, saved_rows, _ = of_table
        if rows != dict(zip(entries[:, 0], saved_rows[:, 0], strict=True)):
            sys.exit(f"FAILED: after a recovery, the dynamic table is not that of {newest}.")
        if now.keys() != saved.keys() or not all(np.array_equal(now[k], saved[k]) for k in now):
            sys.exit(f"FAILED: after a recovery, the state is not that of {newest}.")
        self.recoveries += 1

    def _kill_during(
        self, action: Callable[[], object], before: Callable[[], object] = lambda: None
    ) -> None:
        """Repeats `action`, with ever less delay, until a ps has been killed while it ran."""
        delay, killed = 0.4, threading.Event()

        def kill() -> None:
            killed.set()
            self._kill_a_ps()

        while not killed.is_set():
            before()
            timer, began = threading.Timer(self._chance.uniform(0, delay), kill), time.monotonic()
            timer.start()
            try:
                action()
            except psclient.ParameterServerFailureError:
                if not killed.is_set():
                    raise
            finally:
                timer.cancel()
                timer.join()
            delay = min(delay, time.monotonic() - began)

    def _kill_and_await_failure(self) -> None:
        self._kill_a_ps()
        self._await_failure()

    def _await_failure(self) -> None:
        while all(ps.state == "live" for ps in self._client.status().ps.values()):
            time.sleep(0.01)


def damage(path: str, chance: random.Random) -> None:
    """Removes, shortens or overwrites one file of a checkpoint."""
    file = chance.choice(sorted(glob.glob(f"{path}.*")))
    way, size = chance.choice(["remove", "shorten", "overwrite"]), os.path.getsize(file)
    if way == "remove":
        os.remove(file)
    elif way == "shorten":
        os.truncate(file, chance.randrange(size))
    else:
        with open(file, "r+b") as opened:
            opened.write(b"\xff" * min(size, 16))


def _tensors_in(path: str) -> dict[str, Any]:
    reader = tf.train.load_checkpoint(path)
    keys = [key for key in reader.get_variable_to_shape_map() if "/.ATTRIBUTES/" in key]
    return {key: reader.get_tensor(key) for key in keys if not key.startswith("save_counter")}
