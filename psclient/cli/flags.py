"""The flags that describe a job, which every subcommand that takes a FUNCTION shares."""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Mapping
from typing import Any

from psclient import units
from psclient.cluster.gate import tokens
from psclient.launch.task_spec import TaskSpec

_JOBS = "chief", "worker", "ps"
_PYTHON_WORDS = {"True": True, "False": False, "None": None}

SIZE_FLAGS = (
    "--memory",
    "--vcores",
    "--gpus",
    *(f"--{job}-{size}" for job in _JOBS for size in ("memory", "vcores")),
)
"""The flags that say how large a task is."""

SHIPPING_FLAGS = "--file", "--module", "--environment"
"""The flags of `psclient run` that say what to send to the tasks."""


def add_job_flags(parser: argparse.ArgumentParser) -> None:
    """Adds FUNCTION and the flags of a job to `parser`."""
    add = parser.add_argument
    add("function", metavar="FUNCTION", help="file.py:name or package.module:name")
    add(
        "--arg",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a keyword argument of FUNCTION; VALUE is read as JSON, or else as text",
    )
    add("--env", action="append", default=[], metavar="NAME=VALUE", help="set in every task")
    add("--retries", type=int, default=0, help="how many times to try again after a failure")
    add("--variable-partitioner", choices=["auto"], help="spread large variables over the ps tasks")

    add = parser.add_argument_group("the number and size of the tasks").add_argument
    # "--worker" is spelt out, because several flags start with it.
    add("--workers", "--worker", type=int, help="how many workers")
    add("--ps", type=int, help="how many ps tasks")
    add("--memory", help="for each task, in MiB or with a unit")
    add("--vcores", type=int, help="CPU cores for each task")
    add("--gpus", type=int, help="for each worker")
    for job in _JOBS:
        add(f"--{job}-memory", metavar="MEMORY", help=f"replaces --memory for a {job}")
        add(f"--{job}-vcores", metavar="VCORES", type=int, help=f"replaces --vcores for a {job}")


def is_given(options: argparse.Namespace, flag: str) -> bool:
    """Returns whether the command line has `flag`, such as "--memory"."""
    return _value(options, flag) not in (None, [])


def refuse(options: argparse.Namespace, where: str, advice: Mapping[tuple[str, ...], str]) -> None:
    """Raises if one of some flags was given. `advice` says for each group what to do instead."""
    for group, instead in advice.items():
        if given := [flag for flag in group if is_given(options, flag)]:
            raise ValueError(f"{' and '.join(given)} cannot be used {where}. {instead}")


def chief_arguments(options: argparse.Namespace) -> list[str]:
    """Returns the arguments of a `psclient` command that has only the flags which a chief needs."""
    function_arguments(options)  # so that a mistake is found here, and not in the chief
    arguments = ["run", options.function]
    for pair in options.arg:
        arguments += ["--arg", pair]
    if options.variable_partitioner:
        arguments += ["--variable-partitioner", options.variable_partitioner]
    return arguments


def task_specs(options: argparse.Namespace) -> dict[str, TaskSpec]:
    """Checks the flags for numbers and sizes, and returns the chief, worker and ps tasks."""
    counts = {
        "chief": 1,
        "worker": _count(options, "--workers", 2),
        "ps": _count(options, "--ps", 1),
    }
    gpus = _count(options, "--gpus", 0, least=0)
    memory, vcores = _memory(options, "--memory", None), _count(options, "--vcores", 1)
    return {
        job: TaskSpec(
            count,
            _memory(options, f"--{job}-memory", memory),
            _count(options, f"--{job}-vcores", vcores),
            gpus if job == "worker" else 0,
        )
        for job, count in counts.items()
    }


def retries(options: argparse.Namespace) -> int:
    """Checks `--retries`, and returns it."""
    return units.check_count("--retries", options.retries, least=0)


def environment_variables(options: argparse.Namespace) -> dict[str, str]:
    """Checks each `--env`, and returns the variables. Of two with one name, the later counts."""
    env = dict(_split("--env", pair) for pair in options.env)
    if tokens.VARIABLE in env:
        raise ValueError(
            f"--env cannot set {tokens.VARIABLE}, because every user of a machine can read a "
            "command line. Set it in the environment, or for `manifest` use --token-secret."
        )
    return env


def scheduled_environment(options: argparse.Namespace) -> dict[str, str]:
    """Returns the variables of `--env`, in a task that a scheduler has started."""
    if "TF_CONFIG" in (env := environment_variables(options)):
        raise ValueError("--env cannot set TF_CONFIG, which tells each process its task.")
    return env


def function_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """Checks each `--arg`, and returns the keyword arguments of the function."""
    arguments = {}
    for name, text in (_split("--arg", pair) for pair in options.arg):
        if not name.isidentifier():
            raise ValueError(f"--arg needs the name of a Python argument, not {name!r}.")
        if name in arguments:
            raise ValueError(f"--arg gives {name} twice.")
        try:
            value = json.loads(text, parse_float=_finite, parse_constant=_finite)
        except ValueError:
            value = _PYTHON_WORDS.get(text, text)
        arguments[name] = value
    return arguments


def _value(options: argparse.Namespace, flag: str) -> Any:
    return getattr(options, flag.removeprefix("--").replace("-", "_"))


def _memory(options: argparse.Namespace, flag: str, default: int | str | None) -> int | str | None:
    if not is_given(options, flag):
        return default
    text = _value(options, flag)
    size = int(text) if text.isdecimal() else text
    if not units.parse_bytes(flag, size, unit=1 << 20):
        raise ValueError(f"{flag} must be above 0, not {text!r}.")
    return size


def _count(options: argparse.Namespace, flag: str, default: int, least: int = 1) -> int:
    value = _value(options, flag)
    return default if value is None else units.check_count(flag, value, least)


def _split(flag: str, pair: str) -> tuple[str, str]:
    name, equals, value = pair.partition("=")
    if not name or not equals:
        raise ValueError(f"{flag} takes NAME=VALUE, not {pair!r}.")
    return name, value


def _finite(text: str) -> float:
    """Refuses what only looks like a number, such as "NaN" or the commit "56e7719"."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number.")
    return number
