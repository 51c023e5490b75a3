"""One ps's store in this process: the pull and push of a step on 26 tables, from many threads."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.harness import Row, interleave
from psclient.store import specs
from psclient.store.frames import Frame
from psclient.store.server import Session
from psclient.store.specs import Access, Kind
from psclient.tests.store.rigs import Rig

_TABLES, _ROWS, _WIDTH, _BATCH, _STEPS = 26, 200_000, 16, 1024, 600


def _frames_of_a_step(rig: Rig) -> list[Frame]:
    """Makes the tables, and returns the greeting, the pull and the push of one step."""
    frames: list[Frame] = []
    random = np.random.default_rng(0)
    link = rig.recording_link(frames)
    tables = [rig.table(_ROWS, _WIDTH) for _ in range(_TABLES)]
    ids = [*random.integers(_ROWS, size=(_TABLES, _BATCH))]
    rows = link.run(specs.encode([Access(Kind.LOOK_UP, table) for table in tables]), ids)
    updates = [
        Access(Kind.UPDATE_ROWS, table, 0, specs.ADAGRAD, [rig.slot(table, 1).number])
        for table in tables
    ]
    operands = [array for pair in zip(ids, rows, strict=True) for array in pair]
    program = specs.encode([Access(Kind.NUMBERS, tables[0]), *updates])
    link.run(program, [np.zeros(specs.NUMBER_COUNT), *operands])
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
    with Rig(1) as rig:
        rate = functools.partial(_steps_a_second, rig, _frames_of_a_step(rig))
        one, many = interleave(*(functools.partial(rate, count) for count in (1, cores)))
        rig.ask(0, "freeze", save="one", tables=[[number] for number in rig.tables], anchors=False)
        rig.ask(0, "end_saves")
        (noting,) = interleave(functools.partial(rate, 1))
    detail = f"{many:,.0f} against {one:,.0f} steps a second"
    yield Row(f"{cores} threads, to one", many / one, "×", detail)
    extra = f"{1e6 / noting - 1e6 / one:.0f} µs more for each step"
    yield Row("once a save has it note changes, to before", noting / one, "×", extra)
