"""Contenders in processes of their own, interleaved runs, and the rows that report them."""

from __future__ import annotations

import functools
import multiprocessing
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

import psclient

RUNS = 5
RELEASE = "d8a6526"
"""The commit of the last release."""


@dataclass(frozen=True)
class Row:
    """One measured figure, and the bounds that it should keep to."""

    name: str
    value: float
    unit: str
    detail: str = ""
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool:
        low = self.at_least is not None and self.value < self.at_least
        return not low and not (self.at_most is not None and self.value > self.at_most)

    def __str__(self) -> str:
        bounds = {"≥": self.at_least, "≤": self.at_most}
        target = " ".join(
            f"{sign} {bound:g}" for sign, bound in bounds.items() if bound is not None
        )
        verdict = f"{target:8} {'ok' if self.met else 'MISSED'}" if target else ""
        return f"  {self.name:40}{self.value:9.2f} {self.unit:3} {verdict:15} {self.detail}"


@dataclass(frozen=True, eq=False)
class Rig:
    """What a measurement is given, inside a contender's process."""

    cluster: psclient.LocalCluster
    coordinator: Any


class Contender:
    """A process with a cluster of its own, and `"stock"` or `"psclient"` as its coordinator.

    A process can hold only one, and this way neither warms up or clutters the other's servers.
    """

    def __init__(self, kind: str, *, restart: bool = True, workers: int = 2) -> None:
        self._setup = kind, restart, workers
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._process = psutil.Process(self._pool.submit(os.getpid).result())

    def __call__(self, measure: Callable[..., Any], *args: Any, timeout: float = 600) -> Any:
        """Returns `measure(rig, *args)`, run in the contender's process."""
        return self._pool.submit(_measure, self._setup, measure, args).result(timeout)

    def __enter__(self) -> Contender:
        return self

    def __exit__(self, *exc_info: object) -> None:
        servers = self._process.children(recursive=True)
        self._process.kill()  # the stock coordinator may be hanging
        self._pool.shutdown()
        psutil.wait_procs(servers, timeout=1)


def _measure(setup: tuple[Any, ...], measure: Callable[..., Any], args: Sequence[Any]) -> Any:
    return measure(_rig(*setup), *args)


@functools.cache
def _rig(kind: str, restart: bool, workers: int) -> Rig:
    import tensorflow as tf

    cluster = psclient.LocalCluster(workers=workers, ps=1, restart=restart)
    if kind == "psclient":
        return Rig(cluster, psclient.Client(cluster))
    os.environ["GRPC_FAIL_FAST"] = "use_caller"  # as its guide says
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(cluster.spec), rpc_layer="grpc"
    )
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    return Rig(cluster, tf.distribute.coordinator.ClusterCoordinator(strategy))


def unpack_release(folder: str) -> None:
    """Writes the package of the last release to a folder."""
    root = Path(__file__).parents[1]
    archive = subprocess.check_output(["git", "archive", RELEASE, "psclient"], cwd=root)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)


def reset_peak(pid: int) -> int:
    """Has Linux forget a process's peak of resident memory, and returns its bytes now."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return peak_bytes(pid)


def peak_bytes(pid: int) -> int:
    """Returns the most resident memory that a process has had since `reset_peak`."""
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])


def chosen(suite: str, names: Sequence[str], only: str) -> list[str]:
    """Returns the names that begin with `only`, in which a hyphen may stand for a space."""
    start = only.replace(" ", "-").lower()
    if not (found := [name for name in names if name.replace(" ", "-").lower().startswith(start)]):
        sys.exit(f"No row of {suite} is called {only!r}. There are: {', '.join(names)}.")
    return found


def interleave(*measures: Callable[[], float], runs: int = RUNS) -> list[float]:
    """Warms each up, runs them in turn, and returns the median of each."""
    rounds = [[measure() for measure in measures] for _ in range(runs + 1)]
    return [statistics.median(samples) for samples in zip(*rounds[1:], strict=True)]
