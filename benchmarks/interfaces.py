"""The CPU that a batch of the narrow click model costs, by each way in, in all processes together.

`interfaces:NAME` runs the rows whose names in `run` begin with NAME, as in `interfaces:parquet`.
"""

from __future__ import annotations

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from benchmarks import click_jobs
from benchmarks.click_data import Workload
from benchmarks.harness import RUNS, Row, chosen
from benchmarks.turns import Contestant, Usage, median, take_turns

CACHED = Workload("narrow", 240)
# What each changes of that workload, and the most that it may cost as a ratio to it.
FEATURES: dict[str, tuple[dict[str, Any], float | None]] = {
    "dynamic tables": ({"raw_ids": "int64"}, 1.2),
    "dynamic tables with string ids": ({"raw_ids": "string"}, None),
    "six features of eight ids": ({"multi_hot": {f"c{i}": 8 for i in (0, 2, 6, 9, 11, 14)}}, None),
    "Adam": ({"optimizer": "Adam", "options": {"learning_rate": 0.001}}, 1.3),
    "AUC metric": ({"with_auc": True}, None),
    "loop of the user's own": ({"method": "loop"}, None),
}
# The most that `fit` may cost as a ratio to cached batches, and the others as a ratio to that.
SOURCES = {
    "arrays": (1.3, 0.6),
    "from_arrays": (1.3, 0.6),
    "parquet": (1.35, 0.6),
    "parquet-tokens": (None, None),
    "tsv": (1.6, 0.6),
    "tf.data": (None, None),
}
MANY = 10  # times as many tables
FIRST_STEP_RUNS = 3

Contestants = Callable[[int], Contestant]


def _turns(get: Contestants, *works: Workload) -> list[list[Usage]]:
    return take_turns([(get(n), work) for n, work in enumerate(works)], RUNS, click_jobs.epochs)


def _cost(
    name: str, mine: Sequence[Usage], base: Sequence[Usage], most: float | None, scale: float = 1
) -> Row:
    """Returns the median ratio of adjacent turns, which a host that slows down changes least."""
    ratio = statistics.median(a.cpu / b.cpu for a, b in zip(mine, base, strict=True)) / scale
    one, other = median(mine), median(base)
    detail = (
        f"{one.cpu * 1e3:.1f} against {other.cpu * 1e3:.1f} ms; ps {one.ps_cpu * 1e3:.1f}, "
        f"client {one.client_cpu * 1e3:.1f}; {1 / one.seconds:.0f} batches a second"
    )
    return Row(name, ratio, "×", detail, at_most=most)


def _feature(name: str, get: Contestants) -> Iterator[Row]:
    changes, most = FEATURES[name]
    changed, cached = _turns(get, replace(CACHED, **changes), CACHED)
    yield _cost(name, changed, cached, most)


def _source(name: str, get: Contestants) -> Iterator[Row]:
    works = (replace(CACHED, source=name, method=each) for each in ("fit", "evaluate", "predict"))
    cached, fit, evaluate, predict = _turns(get, CACHED, *works)
    yield _cost(f"{name}: fit, to cached batches", fit, cached, SOURCES[name][0])
    yield _cost(f"{name}: evaluate, to fit", evaluate, fit, SOURCES[name][1])
    yield _cost(f"{name}: predict, to fit", predict, fit, SOURCES[name][1])


def _many_tables(get: Contestants) -> Iterator[Row]:
    for kind, raw_ids in ("fixed", None), ("dynamic", "int64"):
        few = replace(CACHED, raw_ids=raw_ids)
        many, base = _turns(get, replace(few, copies=MANY, steps=few.steps // 4), few)
        name = f"an id with {26 * MANY} {kind} tables, to 26"
        yield _cost(name, many, base, 1.3, MANY)


def _first_steps(get: Contestants) -> Iterator[Row]:
    """Each is from the first layer on. The processes have run a model, so no fixed cost helps."""
    fixed = replace(CACHED, steps=2)
    dynamic = replace(fixed, raw_ids="int64")
    works = fixed, dynamic, replace(fixed, copies=MANY), replace(dynamic, copies=MANY)
    for work in works[:2]:
        click_jobs.time_first_step(get(0), work)
    runs = [
        [click_jobs.time_first_step(get(0), w)[0] for w in works] for _ in range(FIRST_STEP_RUNS)
    ]
    seconds = [*map(statistics.median, zip(*runs, strict=True))]
    for name, mine, base, most in (
        ("26 dynamic tables, to fixed", 1, 0, 1.2),
        (f"{26 * MANY} fixed tables, to 26", 2, 0, MANY),
        (f"{26 * MANY} dynamic tables, to 26", 3, 1, MANY),
    ):
        detail = f"{seconds[mine]:.1f} against {seconds[base]:.1f} s"
        yield Row(f"first step: {name}", seconds[mine] / seconds[base], "×", detail, at_most=most)


def run(only: str) -> Iterator[Row]:
    measures: dict[str, Callable[[Contestants], Iterator[Row]]] = {
        **{name: functools.partial(_feature, name) for name in FEATURES},
        **{name: functools.partial(_source, name) for name in SOURCES},
        "tables": _many_tables,
        "first step": _first_steps,
    }
    with contextlib.ExitStack() as cleanup:

        @functools.cache
        def get(number: int) -> Contestant:
            return cleanup.enter_context(contextlib.closing(Contestant("psclient", "ours")))

        for name in chosen("interfaces", [*measures], only):
            yield from measures[name](get)
