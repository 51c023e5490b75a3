"""Closures a second, as a ratio to the stock coordinator. Two workers, one ps, median of five."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from benchmarks.harness import Contender, Row, interleave
from benchmarks.workloads import rate

# Title, workload, closures in a run, whether one at a time, and the least ratio.
CASES = [
    ("returns a scalar", "scalar", 2000, False, 20),
    ("takes a tensor argument", "argument", 1000, False, 10),
    ("adds to a ps variable", "counter", 500, False, 2.5),
    ("SGD step on 16 variables", "sgd", 150, False, 1.5),
    ("one at a time: a scalar", "scalar", 150, True, 1),
    ("one at a time: a ps write", "counter", 100, True, 0.8),
    ("1 MB in and out", "megabyte", 100, False, 0.95),
    ("compute-bound step", "compute", 12, False, 0.95),
]


def run(only: str) -> Iterator[Row]:
    with Contender("stock") as stock, Contender("psclient") as ours:
        for title, *case, target in CASES:
            if only in title:
                theirs, mine = interleave(
                    *(functools.partial(c, rate, *case) for c in (stock, ours))
                )
                detail = f"{mine:,.0f} against {theirs:,.0f} a second"
                yield Row(title, mine / theirs, "×", detail, at_least=target)
