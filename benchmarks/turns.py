"""Keras programs that run in turns, each in processes of its own, and what each turn uses.

A *job* is a function that runs in a contestant's client process. It calls `rig.pause()` between the
parts that are to be measured. A *turn* lasts from one pause to the next. So several `fit` calls can
take turns by epochs, and each of them is set up only once.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import json
import multiprocessing
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import portpicker
import psutil

import psclient
from benchmarks.harness import unpack_release

TASKS = [(job, index) for job in ("ps", "worker") for index in range(2)]
_TIMEOUT_SECONDS = 600

_CLIENT = "import sys, benchmarks.turns as turns; turns.run_jobs(int(sys.argv[1]))"
_SERVER_START = """
import json, os, sys, threading
threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0))).start()
spec, job, index = json.loads(sys.argv[1])
"""
_SERVERS = {
    "ours": "import psclient; psclient.serve(spec, job, index)",
    "gated": "import psclient; psclient.serve(spec, job, index)",  # as "ours", but never forked
    "ungated": """
from psclient.cluster import server as ours
from psclient.cluster import spec as specs
from psclient.tests.loopback import confine_to_loopback
server = ours._make_server(specs.Task(job, index), spec[job][index])
confine_to_loopback(specs.split_address(spec[job][index])[1])
server.start()
ours.ServerExchange(specs.Task(job, index), ours.UsageMeter() if job == "ps" else None)
server.join()
""",
    "plain": """
import tensorflow as tf
from psclient.tests.loopback import confine_to_loopback
server = tf.distribute.Server(spec, job, index, "grpc", start=False)
host, port = spec[job][index].split(":")
if host == "127.0.0.1":
    confine_to_loopback(int(port))
server.start()
server.join()
""",
}


@dataclass(frozen=True)
class Host:
    """An address, and the words to put before a command so that it runs there."""

    address: str = "127.0.0.1"
    prefix: tuple[str, ...] = ()


@dataclass(frozen=True)
class Usage:
    """What a turn used. `cpu` is the CPU seconds of all processes, of which the next are parts."""

    seconds: float
    cpu: float
    ps_cpu: float = 0
    client_cpu: float = 0
    bytes: float = 0


class Contestant:
    """A client process, with two workers and two ps tasks if it has servers.

    Args:
        kind: `"psclient"`, `"released"` for its last release, `"stock"`, or `"keras"` or
            `"tf_keras"` for one process.
        servers: `"ours"`, `"plain"` for `tf.distribute.Server` with its defaults, or `None`.
            `"gated"` and `"ungated"` are ours, and differ in nothing but the gate.
        hosts: Where the four tasks and the client run. Without it, they are all on loopback and
            our servers are a `LocalCluster`.
        ps_code: What each ps runs first, unless it is in a `LocalCluster`.
        reach: Turns the spec of such servers into the one that the client is given.
    """

    def __init__(
        self,
        kind: str,
        servers: str | None = None,
        hosts: Sequence[Host] = (),
        ps_code: str = "",
        reach: Callable[[Any], Any] = dict,
    ) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []
        self._folder = tempfile.TemporaryDirectory()  # where each process looks first for modules
        if kind == "released":
            unpack_release(self._folder.name)
            kind = "psclient"
        self._pipe, theirs = multiprocessing.Pipe()
        *task_hosts, own_host = hosts or [Host()] * (len(TASKS) + 1)
        try:
            with theirs:
                self._launch(own_host, _CLIENT, str(theirs.fileno()), [theirs.fileno()])
            spec: dict[str, list[str]] = {}
            self._ps_pids = []
            if servers and (servers != "ours" or hosts):
                for (job, _), host in zip(TASKS, task_hosts, strict=True):
                    spec.setdefault(job, []).append(_free_address(host))
                for (job, index), host in zip(TASKS, task_hosts, strict=True):
                    code = "\n".join([_SERVER_START, ps_code * (job == "ps"), _SERVERS[servers]])
                    pid = self._launch(host, code, json.dumps([spec, job, index]))
                    self._ps_pids += [pid] if job == "ps" else []
            self._pipe.send((kind, reach(spec), _free_address(own_host)))
            self._ps_pids += self.wait()
        except BaseException:
            self.close()
            raise

    def start(self, job: Callable[..., Any], *args: Any) -> None:
        """Starts `job(rig, *args)`. Call `wait` next."""
        self._pipe.send((job, args))

    def wait(self) -> Any:
        """Waits until the job pauses, or returns its result if it ends."""
        if not self._pipe.poll(_TIMEOUT_SECONDS):
            raise TimeoutError(f"A contestant has not answered for {_TIMEOUT_SECONDS} s.")
        try:
            return self._pipe.recv()
        except EOFError:
            raise RuntimeError("A contestant has ended. Its error is printed above.") from None

    def turn(self) -> Usage:
        """Lets a paused job run until its next pause."""
        processes = self._all_processes()
        on_ps = [each.pid for each in processes if {each.pid, each.ppid()} & {*self._ps_pids}]
        bytes_moved, cpu = count_bytes(processes), cpu_seconds(processes)
        began = time.perf_counter()
        self.resume()
        seconds = time.perf_counter() - began
        cpu = {pid: now - cpu[pid] for pid, now in cpu_seconds(processes).items()}
        parts = sum(cpu[pid] for pid in on_ps), cpu[self._processes[0].pid]
        return Usage(seconds, sum(cpu.values()), *parts, bytes_moved())

    def resume(self) -> Any:
        """Lets a paused job go on without measuring it, and returns what `wait` returns."""
        self._pipe.send(None)
        return self.wait()

    def close(self) -> None:
        for process in self._processes:  # a `LocalCluster` ends with its client
            with process:
                process.kill()
        self._pipe.close()
        self._folder.cleanup()

    def _launch(self, host: Host, code: str, argument: str, files: Sequence[int] = ()) -> int:
        # These are the variables that this process started with, so none that psclient has set.
        environment = {"TF_CPP_MIN_LOG_LEVEL": "3", **psutil.Process().environ()}
        environment["PYTHONPATH"] = str(Path(__file__).parents[1])
        process = subprocess.Popen(
            [*host.prefix, sys.executable, "-c", code, argument],
            stdin=subprocess.PIPE,
            pass_fds=files,
            env=environment,
            cwd=self._folder.name,
        )
        self._processes.append(process)
        return process.pid

    def _all_processes(self) -> list[psutil.Process]:
        launched = [psutil.Process(process.pid) for process in self._processes]
        return launched + [child for each in launched for child in each.children(recursive=True)]


def take_turns(
    entries: Sequence[tuple[Any, ...]], runs: int, job: Callable[..., None]
) -> list[list[Usage]]:
    """Runs epochs in turns after one to warm up, and returns what a step used in each of them.

    Each entry is a contestant, and the argument of its `job`, which has the `steps` of an epoch.
    It may also have a job of its own.
    """
    for contestant, work, *own in entries:
        contestant.start(*own or [job], work, 1 + runs)
    for contestant, *_ in entries:
        contestant.wait()
    usage: list[list[Usage]] = [[] for _ in entries]
    for _ in range(runs):
        for (contestant, work, *_), turns in zip(entries, usage, strict=True):
            turns.append(Usage(*(total / work.steps for total in astuple(contestant.turn()))))
    for contestant, *_ in entries:
        contestant.resume()
    return usage


def median(turns: Sequence[Usage]) -> Usage:
    return Usage(*map(statistics.median, zip(*map(astuple, turns), strict=True)))


def _free_address(host: Host) -> str:
    return f"{host.address}:{portpicker.pick_unused_port()}"


def cpu_seconds(processes: Sequence[Any]) -> dict[int, float]:
    """Reads each process's own clock, which is finer than the ticks in /proc."""
    return {each.pid: time.clock_gettime(~each.pid << 3 | 2) for each in processes}


def count_bytes(processes: Sequence[psutil.Process]) -> Callable[[], int]:
    """Returns a function that gives the bytes which these processes have received since now."""
    from psclient.tests.support import is_gate_process  # the last release runs this file too

    ends = [each for each in processes if not is_gate_process(each)]  # a byte counts once
    before = _bytes_received(ends)
    return lambda: sum(now - before.get(pair, 0) for pair, now in _bytes_received(ends).items())


def _bytes_received(processes: Sequence[psutil.Process]) -> dict[tuple[str, ...], int]:
    """Returns the bytes that each TCP socket of these processes has received, by its two ends.

    It sees only this network namespace, and nothing if iproute2's `ss` is not installed.
    """
    if not shutil.which("ss"):
        return {}
    command = ["ss", "--tcp", "--info", "--numeric", "--processes", "--oneline"]
    pids, received = {process.pid for process in processes}, {}
    for line in subprocess.check_output(command, text=True).splitlines():
        count = re.search(r"bytes_received:(\d+)", line)
        if count and pids.intersection(map(int, re.findall(r"pid=(\d+)", line))):
            received[tuple(line.split()[3:5])] = int(count[1])
    return received


class KerasRig:
    """What a job is given, in the client's process. It hides which kind of contestant that is."""

    def __init__(
        self, pipe: Connection, kind: str, spec: dict[str, list[str]], own_address: str
    ) -> None:
        self._pipe, self._kind = pipe, kind
        self.legacy = kind in ("stock", "tf_keras")
        self.keras: Any = importlib.import_module("tf_keras" if self.legacy else "keras")
        self.scope: Callable[[], Any] = contextlib.nullcontext
        self.ps_pids: list[int] = []  # of a cluster that this process has started
        if kind == "psclient":
            importlib.import_module("psclient.keras")
            cluster = None if spec else psclient.LocalCluster(workers=2, ps=2)
            workers = len(spec["worker"]) if spec else 2
            self.coordinator = psclient.Client(cluster or spec, min_workers=workers)
            self.ps_pids = [cluster.pid("ps", index) for index in range(2)] if cluster else []
        elif kind == "stock":
            self.coordinator = _stock_coordinator(spec, own_address)
        if kind in ("psclient", "stock"):
            self.scope = self.coordinator.strategy.scope

    def pause(self, *_: Any) -> None:
        """Ends a turn, and waits for the next. It can be a callback's hook."""
        self._pipe.send(None)
        self._pipe.recv()

    def fit(self, model: Any, x: Any, *args: Any, **options: Any) -> None:
        """Trains quietly. If `x` is a function that returns a dataset, each worker has a copy."""
        fit = model.fit
        if self._kind == "psclient":
            fit = psclient.keras.Trainer(model, self.coordinator).fit
        elif callable(x) and self._kind == "stock":
            x = self.keras.utils.experimental.DatasetCreator(functools.partial(_call, x))
        elif callable(x):
            x, options["shuffle"] = x(), False  # or Keras 3 warns that it cannot shuffle
        fit(x, *args, verbose=0, **options)


def _call(dataset_fn: Callable[[], Any], input_context: Any) -> Any:
    return dataset_fn()


def _stock_coordinator(spec: dict[str, list[str]], own_address: str) -> Any:
    import tensorflow as tf

    from psclient.tests.loopback import confine_to_loopback

    os.environ["GRPC_FAIL_FAST"] = "use_caller"  # as its guide says
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({**spec, "chief": [own_address]}), rpc_layer="grpc"
    )
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    host, port = own_address.split(":")
    if host == Host().address:
        confine_to_loopback(int(port))
    return tf.distribute.coordinator.ClusterCoordinator(strategy)


def run_jobs(descriptor: int) -> None:
    """Connects, and runs the jobs that a `Contestant` sends. It is the client's process."""
    pipe = Connection(descriptor)
    try:
        rig = KerasRig(pipe, *pipe.recv())
        pipe.send(rig.ps_pids)
        while True:
            job, args = pipe.recv()
            result = job(rig, *args)
            gc.collect()  # frees the job's variables before the next one is measured
            pipe.send(result)
    except (EOFError, KeyboardInterrupt):
        pass
    except Exception:
        traceback.print_exc()
    os._exit(1)  # the stock coordinator may hang at a normal exit
