"""One ps's store in this process: the pull and push of a step on 26 tables, against FBGEMM."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks import click_data, torchrec_peer
from benchmarks.click_data import Workload
from benchmarks.harness import Row, interleave
from psclient.store import specs
from psclient.store.frames import Frame
from psclient.store.link import Link
from psclient.store.server import Session
from psclient.store.specs import Access, Kind
from psclient.tests.store.rigs import Rig

_WIDTH, _STEPS = 16, 600
_UNIFORM = Workload("narrow", 160, is_uniform=True)
_WORKLOADS = {
    "the click model's ids": Workload("narrow", 160),
    "uniform ids": _UNIFORM,
    "batches of 128": Workload("narrow", 640, batch_size=128),
    "batches of 16,384": Workload("narrow", 16, batch_size=16384),
}


def _step(rig: Rig, link: Link, work: Workload) -> Callable[[int], object]:
    """Makes the tables, and returns what looks up a batch's rows and updates them with Adagrad."""
    inputs, _ = click_data.arrays(work, click_data.CACHED_BATCHES)
    ids = [inputs[name].reshape(-1, work.batch_size) for name in work.table_rows()]
    tables = [rig.table(rows, _WIDTH, fill=1) for rows in work.table_rows().values()]
    lookups = [
        Access(Kind.LOOK_UP, table, columns=(0, _WIDTH * number, _WIDTH * len(tables)))
        for number, table in enumerate(tables)
    ]
    updates = [
        each._replace(kind=Kind.UPDATE_ROWS, rule=specs.ADAGRAD, slots=[rig.slot(table, 1).number])
        for each, table in zip(lookups, tables, strict=True)
    ]
    pull, push = map(specs.encode, [lookups, [Access(Kind.NUMBERS, tables[0]), *updates]])
    gradient = np.random.default_rng(0).random((work.batch_size, _WIDTH * len(tables)), np.float32)
    numbers = np.full(specs.NUMBER_COUNT, 0.01)

    def step(number: int) -> None:
        link.run(pull, batch := [each[number % len(each)] for each in ids])
        link.run(push, [numbers, *batch, gradient])

    return step


def _against_fbgemm(name: str, work: Workload) -> Row:
    """Our side includes the caller's routing and the frames, which FBGEMM has no need of."""
    with Rig(1) as rig, contextlib.closing(torchrec_peer.TorchRec(is_kernel=True)) as peer:
        step = _step(rig, rig.link, work)
        peer.start(None, work, 0)
        peer.wait()

        def own_cpu() -> float:
            began = time.process_time()
            for number in range(work.steps):
                step(number)
            return time.process_time() - began

        mine, theirs = interleave(own_cpu, lambda: peer.turn().cpu)
    detail = f"{1e3 * mine / work.steps:.2f} against {1e3 * theirs / work.steps:.2f} ms a step"
    return Row(f"speed to FBGEMM's: {name}", theirs / mine, "×", detail, at_least=1)


def _frames_of(rig: Rig) -> list[Frame]:
    """Makes the tables, and returns the greeting, the pull and the push of one step."""
    frames: list[Frame] = []
    _step(rig, rig.recording_link(frames), _UNIFORM)(0)
    return frames


def _steps_a_second(rig: Rig, frames: Sequence[Frame], threads: int) -> float:
    def serve(_: int) -> None:
        session = Session(rig.servers[0])
        for frame in frames[0], *[*frames[1:]] * _STEPS:
            session.answer(frame)
        session.close()

    began = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(serve, range(threads)))
    return threads * _STEPS / (time.perf_counter() - began)


def run(only: str) -> Iterator[Row]:
    cores = len(os.sched_getaffinity(0))
    if torchrec_peer.is_installed():
        yield from itertools.starmap(_against_fbgemm, _WORKLOADS.items())
    with Rig(1) as rig, Rig(1) as saved:
        rates = [
            functools.partial(_steps_a_second, each, _frames_of(each)) for each in (rig, saved)
        ]
        saved.ask(0, "freeze", save="one", tables=[[n] for n in saved.tables], anchors=False)
        saved.ask(0, "end_saves")
        runs = (rates[0], 1), (rates[0], cores), (rates[1], 1)
        one, many, noting = interleave(*itertools.starmap(functools.partial, runs))
    detail = f"{many:,.0f} against {one:,.0f} steps a second"
    yield Row(f"{cores} threads, to one", many / one, "×", detail)
    extra = f"{1e6 / noting - 1e6 / one:.0f} µs more for each step"
    yield Row("once a save has it note changes, to before", noting / one, "×", extra)
