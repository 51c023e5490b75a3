"""Accuracy when gradients are as stale as on many machines, and speed with one slow worker.

The accuracy rows use a real store in this process, with a link for each worker. The workers take
turns, so a gradient arrives after one from each of the others, however many cores there are. NumPy
computes the gradients of the examples' models. Each row is the mean of three seeds.
"""

from __future__ import annotations

import collections
import functools
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1] / "examples"))

import numpy as np

from benchmarks.harness import Row
from benchmarks.numpy_models import Clicks, MovieLens
from psclient.store import specs
from psclient.store.link import Link, LocalConnection
from psclient.store.server import StoreServer
from psclient.store.specs import Access, Kind, VariableSpec
from psclient.store.store import command

SETTINGS = "auto", "sync", "async"
SEEDS = range(3)
_LEAST_AUC = 70.0  # in percent. A model that has collapsed has about 50.
# Each has a model, a rule, its rate and settings, and the first value of each slot.
_JOBS: dict[str, tuple[Any, int, float, list[float], list[float]]] = {
    "Adam AUC": (Clicks, specs.ADAM, 0.003, [0.9, 0.999, 1e-7], [0, 0]),
    "Adagrad AUC": (Clicks, specs.ADAGRAD, 0.02, [1e-7], [1e-5]),
    "RMSprop AUC": (Clicks, specs.RMSPROP, 0.001, [0, 0.9, 1e-7], [0]),
    "MovieLens RMSE": (MovieLens, specs.ADAGRAD, 0.08, [1e-7], [1e-5]),
}


@functools.cache
def _model(kind: Any) -> Any:
    return kind()


def _create(link: Link, number: int, value: np.ndarray, fills: Sequence[float]) -> VariableSpec:
    """Makes a variable, and its slots under the numbers that follow."""
    form = {"name": "weights", "dtype": "float32", "rows": len(value), "width": value.shape[1]}
    for offset, fill in enumerate([0, *fills]):
        text = command("create", number=number + offset, beside=number if offset else None, **form)
        link.ask(0, text, [np.array(fill, np.float32)])
    link.ask(0, command("set", number=number), [value])
    return VariableSpec(number, "weights", value.shape, "float32", [0], [len(value)])


def train(job: str, workers: int, setting: str, seed: int) -> float:
    """Returns the held-out score of one run."""
    kind, rule, rate, own, fills = _JOBS[job]
    model, server = _model(kind), StoreServer()

    def connect(**hello: str) -> Link:
        return Link(lambda _: LocalConnection(server), {"owner": "benchmark", **hello})

    client, start = connect(), model.start(np.random.default_rng(seed))
    variables = [_create(client, 10 * (i + 1), value, fills) for i, value in enumerate(start)]
    table, *dense = variables
    numbers = [each.number for each in variables]
    pull = specs.encode([Access(Kind.LOOK_UP, table), *(Access(Kind.READ, v) for v in dense)])
    updates = [
        Access(kind, v, 0, rule, [v.number + 1 + i for i in range(len(fills))])
        for kind, v in zip([Kind.UPDATE_ROWS, *[Kind.UPDATE] * len(dense)], variables, strict=True)
    ]
    push = specs.encode([Access(Kind.NUMBERS, table), *updates])
    for index in range(workers):
        client.ask(0, command("open_writer", name=f"w{index}"))
    links = itertools.cycle([connect(writer=f"w{index}") for index in range(workers)])
    if setting != "async":
        client.ask(
            0, command("set_pace", numbers=numbers, pace=[setting == "sync", 0, model.steps])
        )
    flying, begun = collections.deque[Any](), 0
    for done in range(model.steps):
        if setting != "sync" or not flying:
            while len(flying) < workers and begun < model.steps:
                link, ids = next(links), model.ids(begun)
                vector = np.zeros(specs.NUMBER_COUNT)
                vector[: 3 + len(own)] = rate, 0, done + 1, *own
                flying.append(
                    (link, [vector, ids, *model.gradients(begun, *link.run(pull, [ids]))])
                )
                begun += 1
        link, operands = flying.popleft()
        link.run(push, operands)
        link.sync()
        if setting == "sync" and not flying:
            client.ask(0, command("end_round", numbers=numbers))
    client.ask(0, command("set_pace", numbers=numbers))
    return model.score(*client.run(specs.encode([Access(Kind.READ, v) for v in variables]), []))


def _accuracy(only: str) -> Iterator[Row]:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # for the processes of the pool
    cases = [
        (name, job, workers, setting)
        for workers, settings in [(1, ["async"]), (16, SETTINGS), (64, SETTINGS), (4, SETTINGS)]
        for setting in settings
        for job in _JOBS
        if only in (name := f"{job}, {workers} workers, {setting}")
    ]
    means: dict[tuple[str, int, str], float] = {}
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        runs = [[pool.submit(train, *case[1:], seed) for seed in SEEDS] for case in cases]
        for (name, job, workers, setting), futures in zip(cases, runs, strict=True):
            scores = 100 * np.array([future.result() for future in futures])
            means[job, workers, setting] = mean = scores.mean()
            yield Row(name, mean, "%", f"from {scores.min():.2f} to {scores.max():.2f}")
            if "AUC" in job and workers == 64 and setting != "async":
                yield Row(f"{name}, worst run", scores.min(), "%", "", _LEAST_AUC)
    for job, other, least in [
        ("Adam AUC", (1, "async"), -0.2),
        ("Adagrad AUC", (1, "async"), -0.2),
        ("Adagrad AUC", (16, "sync"), 0.0),
        ("RMSprop AUC", (1, "async"), -0.2),
    ]:
        if {(job, 16, "auto"), (job, *other)} <= means.keys():
            name = f"{job}, 16 workers, auto, less {'one worker' if least else 'sync'}"
            yield Row(name, means[job, 16, "auto"] - means[(job, *other)], "%", "", least)


def _slow_worker() -> Iterator[Row]:
    """Times `fit` on four workers, of which one is stopped for nine tenths of the time."""
    import keras

    import psclient

    x, ended = np.random.default_rng(0).random((256 * 600, 64), np.float32), threading.Event()
    with psclient.LocalCluster(workers=4, ps=1) as cluster, psclient.Client(cluster) as client:
        with client.strategy.scope():
            dense = [keras.layers.Dense(units, "relu") for units in (256, 256, 1)]
            model = keras.Sequential([keras.Input((64,)), *dense])
            model.compile("adam", "mse")
        trainers = {each: psclient.keras.Trainer(model, client, each) for each in SETTINGS}
        for trainer in trainers.values():
            trainer.fit(x[:8192], x[:8192, :1], batch_size=256, verbose=0)

        def hold_back(pid: int) -> None:
            while not ended.wait(0.005):
                os.kill(pid, signal.SIGSTOP)
                time.sleep(0.045)
                os.kill(pid, signal.SIGCONT)

        (thread := threading.Thread(target=hold_back, args=[cluster.pid("worker", 0)])).start()
        seconds: dict[str, list[float]] = {each: [] for each in SETTINGS}
        try:
            # One turn's time varies by a quarter, so there are many.
            for setting in ["sync", *["auto", "async", "async", "auto"] * 10, "sync"]:
                began = time.perf_counter()
                trainers[setting].fit(x, x[:, :1], batch_size=256, verbose=0)
                seconds[setting].append(time.perf_counter() - began)
        finally:
            ended.set()
            thread.join()
    for setting, least in ("auto", 0.9), ("sync", None):
        rate, plain = (600 / np.mean(seconds[each]) for each in (setting, "async"))
        detail = f"{rate:.0f} steps/s, async {plain:.0f}"
        yield Row(f"slow worker, {setting}", rate / plain, "×", detail, least)


def run(only: str = "") -> Iterator[Row]:
    yield from _accuracy(only)
    if only in "slow worker":
        yield from _slow_worker()
