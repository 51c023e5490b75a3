"""Reading and checking a cluster's spec, which gives the address of each task."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Spec = dict[str, dict[int, str]]
"""Addresses by job and task index. Indexes may have gaps."""

_ADDRESS = re.compile(r"(?P<host>\[[0-9A-Fa-f:.]+\]|[\w.-]+):(?P<port>\d{1,5})")


class Task(NamedTuple):
    """The name of a task: its job, such as "worker" or "ps", and its index within that job."""

    job: str
    index: int  # type: ignore[assignment]  # hides tuple.index, which nobody needs here

    def __str__(self) -> str:
        return f"/job:{self.job}/task:{self.index}"


def split_address(address: object) -> tuple[str, int]:
    """Returns the host and the port of "host:port"."""
    match = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
    if not match or not 0 < int(match["port"]) < 1 << 16:
        raise ValueError(f'{address!r} is not an address of the form "host:port".')
    return match["host"].strip("[]"), int(match["port"])


def join_address(host: str, port: int) -> str:
    """Returns "host:port". An IPv6 host is put in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse_spec(jobs: object, *, whole: bool = True) -> Spec:
    """Checks a cluster's spec as a user wrote it, and returns it as a `Spec`.

    Args:
        jobs: Maps each job to a list of addresses, or to a dict from index to address.
        whole: Whether it must describe a complete cluster that a client can use.
    """
    if not isinstance(jobs, Mapping):
        raise ValueError(f"A cluster spec maps job names to addresses, but this is {jobs!r}.")
    spec = {job: _parse_job(job, tasks) for job, tasks in jobs.items()}
    if not whole:
        return spec
    for job in ("worker", "ps"):
        if not spec.get(job):
            raise ValueError(
                f'The cluster needs at least one "{job}" task, but its jobs with tasks are '
                f"{[name for name, tasks in spec.items() if tasks]}."
            )
    if sorted(spec["ps"]) != list(range(len(spec["ps"]))):
        raise ValueError(f"The ps tasks must count from 0 with no gap: {sorted(spec['ps'])}.")
    if list(spec.get("chief", ())) not in ([], [0]):
        raise ValueError(f'There can be one "chief" only, with index 0: {spec["chief"]}.')
    owners: dict[str, Task] = {}
    for job in ("chief", "ps", "worker"):
        for index, address in spec.get(job, {}).items():
            task = Task(job, index)
            if owners.setdefault(address, task) != task:
                raise ValueError(f"{owners[address]} and {task} have the same address, {address}.")
    return spec


def _parse_job(job: str, tasks: object) -> dict[int, str]:
    if isinstance(tasks, Sequence) and not isinstance(tasks, str):
        tasks = dict(enumerate(tasks))
    if not isinstance(tasks, Mapping):
        raise ValueError(f'The job "{job}" needs a list of addresses, but has {tasks!r}.')
    parsed = {}
    for index, address in tasks.items():
        if not str(index).isdecimal():
            raise ValueError(f'The job "{job}" has the task index {index!r}, not a whole number.')
        try:
            split_address(address)
        except ValueError as error:
            raise ValueError(f"{Task(job, index)}: {error}") from None
        if int(index) in parsed:
            raise ValueError(f"{Task(job, index)} is listed twice.")
        parsed[int(index)] = address
    return dict(sorted(parsed.items()))


def read_tf_config() -> tuple[Spec, Task | None] | None:
    """Returns the cluster in `TF_CONFIG` and this process's task, or `None` if it is not set."""
    text = os.environ.get("TF_CONFIG", "").strip()
    if not text:
        return None
    try:
        config = json.loads(text)
        if not isinstance(config, dict) or "cluster" not in config:
            raise ValueError('It must be a JSON object with a "cluster" key.')
        return parse_spec(config["cluster"]), _parse_task(config.get("task"))
    except ValueError as error:
        raise ValueError(f"TF_CONFIG is malformed: {error} It reads: {text}") from None


def _parse_task(task: Any) -> Task | None:
    if not task:
        return None
    if not (isinstance(task, dict) and "type" in task and str(task.get("index", 0)).isdecimal()):
        raise ValueError('"task" must look like {"type": "worker", "index": 0}.')
    return Task(task["type"], int(task.get("index", 0)))
