"""How much of a ps's CPU time holds the interpreter lock, while two workers train.

Each ps times its kernels and its socket calls, which are what runs without the lock. All else
counts as holding it, the timing itself and TensorFlow's idle server too.
"""

from __future__ import annotations

import contextlib
import os
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import click_jobs
from benchmarks.click_data import Workload
from benchmarks.harness import RUNS, Row, chosen
from benchmarks.turns import TASKS, Contestant

WORKLOADS = {"narrow": Workload("narrow", 400), "wide": Workload("wide", 100)}
_PS_TASKS = sum(job == "ps" for job, _ in TASKS)


def start_timing(folder: str) -> None:
    """Has this process keep its seconds in kernels and in socket calls in a file of that folder."""
    from psclient.store.kernels import serving

    seconds: Any = np.memmap(f"{folder}/{os.getpid()}", float, "w+", shape=2).data
    lock = threading.Lock()

    def timed(function: Callable[..., Any], kind: int) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            began = time.thread_time()
            result = function(*arguments)
            spent = time.thread_time() - began
            with lock:
                seconds[kind] += spent
            return result

        return call

    for kind, (owner, names) in enumerate(
        [(serving, ["check", "serve"]), (socket.socket, ["recv_into", "sendall"])]
    ):
        for name in names:
            setattr(owner, name, timed(getattr(owner, name), kind))


def run(only: str) -> Iterator[Row]:
    names = chosen("interpreter_lock", [*WORKLOADS], only)
    with tempfile.TemporaryDirectory() as folder:
        timing = f"import {__name__} as timing; timing.start_timing({folder!r})"

        def unlocked() -> np.ndarray:
            return np.sum([np.fromfile(path) for path in Path(folder).iterdir()], 0)

        with contextlib.closing(Contestant("psclient", "gated", ps_code=timing)) as contestant:
            for name in names:
                contestant.start(click_jobs.epochs, WORKLOADS[name], 1 + RUNS)
                contestant.wait()
                before, steps = unlocked(), RUNS * WORKLOADS[name].steps
                total = 1e3 * sum(contestant.turn().ps_cpu for _ in range(RUNS)) / steps
                kernels, sockets = 1e3 * (unlocked() - before) / steps
                contestant.resume()
                locked = total - kernels - sockets
                detail = (
                    f"of {total:.2f} ms a step: kernels {kernels:.2f}, sockets {sockets:.2f}, and "
                    f"the lock {locked:.2f}, which is {locked / _PS_TASKS:.2f} on each ps"
                )
                yield Row(f"{name}: ps CPU that holds the lock", 100 * locked / total, "%", detail)
