"""Runs the benchmarks: all of them, or `suite` or `suite:row` for each argument."""

from __future__ import annotations

import importlib
import os
import platform
import sys
from importlib.metadata import version

SUITES = (
    "throughput",
    "silence",
    "memory",
    "tables",
    "saves",
    "serving",
    "scoring",
    "faults",
    "epochs",
    "readers",
    "scheduling",
    "keras",
    "clicks",
    "interfaces",
    "latency",
    "interpreter_lock",
    "dynamic",
    "store",
    "consistency",
    "jobs",
    "bookkeeping",
)


def main(choices: list[str]) -> int:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    chosen = [choice.partition(":") for choice in choices or SUITES]
    unknown = [name for name, _, _ in chosen if name not in SUITES]
    if unknown:
        sys.exit(f"No benchmark is called {unknown[0]!r}. There are: {', '.join(SUITES)}.")
    print(
        f"{os.cpu_count()} cores, Python {platform.python_version()}, "
        f"TensorFlow {version('tensorflow')}"
    )
    missed = 0
    for name, _, only in chosen:
        suite = importlib.import_module(f"benchmarks.{name}")
        print(f"\n{name}: {(suite.__doc__ or '').splitlines()[0]}", flush=True)
        for row in suite.run(only):
            print(row, flush=True)
            missed += not row.met
    print(f"\n{missed} targets missed.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
