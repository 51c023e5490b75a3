"""`TorchRec`: the peer that takes turns with a `Contestant`, in the Python of `TORCHREC_PYTHON`."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import click_data
from benchmarks.click_data import Workload
from benchmarks.turns import Usage, cpu_seconds

# Each rank has one core. glibc keeps a step's memory for the next, as it does in our servers.
_SETTINGS = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "MALLOC_MMAP_THRESHOLD_": str(1 << 30),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 31),
}


def is_installed() -> bool:
    """Returns whether there is such a Python, and says so if there is none."""
    if not (found := Path(os.environ.get("TORCHREC_PYTHON", "")).is_file()):
        print("  TorchRec is skipped, because TORCHREC_PYTHON names no Python.")
    return found


class TorchRec:
    """Two ranks that train the click model, or with `is_kernel` one that runs only FBGEMM."""

    def __init__(self, *, is_kernel: bool = False) -> None:
        self._is_kernel = is_kernel
        self._ranks: list[Any] = []
        self._cleanup = contextlib.ExitStack()

    def start(self, job: Any, work: Workload, count: int) -> None:
        """Starts on the same cached batches as `click_jobs.epochs`, whatever the `job`."""
        folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
        clicks, batches = click_data.example("clicks"), click_data.CACHED_BATCHES
        inputs, labels = click_data.arrays(work, batches)
        ids = np.hstack([inputs[name].reshape(batches, -1) for name in work.table_rows()])
        dense: Any = {"counts": inputs["counts"], "labels": labels}
        dense = {name: each.reshape(batches, work.batch_size, -1) for name, each in dense.items()}
        np.savez(folder / "data.npz", ids=ids, **dense)
        layers, ranks = (None, 1) if self._is_kernel else (clicks.LAYERS[work.size], 2)
        form = {"tables": work.table_rows(), "width": clicks.WIDTH, "layers": layers}
        (folder / "job.json").write_text(json.dumps({**form, "ranks": ranks, "steps": work.steps}))
        self._log = folder / "log"
        command = [os.environ["TORCHREC_PYTHON"], "-m", "benchmarks.torchrec_rank"]
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with self._log.open("w") as log:
            for rank in range(ranks):
                arguments, env = [*command, str(rank), str(folder)], os.environ | _SETTINGS
                self._ranks.append(subprocess.Popen(arguments, env=env, stderr=log, **pipes))
                self._cleanup.enter_context(self._ranks[-1])
                self._cleanup.callback(self._ranks[-1].kill)

    def wait(self) -> None:
        if not all(rank.stdout.readline() for rank in self._ranks):
            raise RuntimeError(f"A rank of TorchRec has ended:\n{self._log.read_text()}")

    def turn(self) -> Usage:
        cpu, began = sum(cpu_seconds(self._ranks).values()), time.perf_counter()
        for rank in self._ranks:
            rank.stdin.write(b"\n")
        self.wait()
        return Usage(time.perf_counter() - began, sum(cpu_seconds(self._ranks).values()) - cpu)

    def close(self) -> None:
        self._ranks = []
        self._cleanup.close()

    resume = close
