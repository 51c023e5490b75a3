"""Checking the arguments of `run` and turning them into a plan, before anything is started."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from psclient import paths
from psclient.cluster.spec import Task
from psclient.launch.shipped_files import ShippedFiles
from psclient.launch.task_spec import TaskSpec, as_task_spec
from psclient.pickling import pickler

JOBS = "chief", "worker", "ps", "evaluator", "tensorboard"


@dataclass(frozen=True)
class JobPlan:
    """The checked description of a job, which all its attempts share.

    Attributes:
        tasks: The count and size of the tasks, for each job that has any.
        pickled_train_fn: `train_fn` and the client's options, or `None` if there is no `train_fn`.
        module: The name of the `task_module`, if there is one.
        pickled_evaluate_fn: A tuple of `evaluate_fn` alone, if there is one.
        checkpoint_dir: The absolute path that the evaluator and TensorBoard watch.
        home: The caller's working directory.
        chief_command: The arguments of a `psclient` command that trains in place of a `train_fn`.
    """

    tasks: dict[str, TaskSpec]
    pickled_train_fn: bytes | None = None
    module: str | None = None
    pickled_evaluate_fn: bytes | None = None
    checkpoint_dir: str | None = None
    home: str | None = None
    chief_command: Sequence[str] = ()

    @property
    def has_client(self) -> bool:
        """Whether the chief has a client, which takes in the replacements of other tasks."""
        return bool(self.pickled_train_fn or self.chief_command)

    def tasks_of(self, *jobs: str) -> list[Task]:
        """Returns all the tasks of the given jobs, in that order."""
        specs = [(job, self.tasks[job]) for job in jobs if job in self.tasks]
        return [Task(job, index) for job, spec in specs for index in range(spec.instances)]


def make_plan(
    train_fn: Any,
    tasks: Any,
    client_options: Any,
    task_module: Any,
    evaluate_fn: Any,
    checkpoint_dir: Any,
    shipped: ShippedFiles,
) -> JobPlan:
    """Checks the arguments of `run`, and returns the plan. It may add a file to `shipped`."""
    if not callable(train_fn) and (train_fn is not None or task_module is None):
        raise ValueError(f"train_fn must be a function that takes a client, not {train_fn!r}.")
    if evaluate_fn is not None and not callable(evaluate_fn):
        raise ValueError(f"evaluate_fn must be a function of a checkpoint, not {evaluate_fn!r}.")
    if not isinstance(client_options or {}, Mapping):
        raise ValueError(f"client_options must be a dict, not {client_options!r}.")
    specs = _task_specs(tasks, trains=train_fn is not None, evaluates=evaluate_fn is not None)
    for job in specs.keys() & {"evaluator", "tensorboard"}:
        if checkpoint_dir is None:
            raise ValueError(f"The {job} task needs checkpoint_dir, the directory to watch.")
    return JobPlan(
        specs,
        train_fn and _pickle("train_fn", train_fn, dict(client_options or {})),
        task_module and _ship_module(task_module, shipped),
        evaluate_fn and _pickle("evaluate_fn", evaluate_fn),
        checkpoint_dir and paths.for_checkpoints(checkpoint_dir),
        os.getcwd(),
    )


def _task_specs(tasks: Any, *, trains: bool, evaluates: bool) -> dict[str, TaskSpec]:
    """Checks the argument `tasks`, and fills in the chief and the evaluator if they are implied."""
    if tasks is None:
        tasks = {"worker": 2, "ps": int(trains)}
    if not isinstance(tasks, Mapping):
        raise ValueError(f'tasks must be a dict such as {{"worker": TaskSpec(4)}}, not {tasks!r}.')
    for job in tasks.keys() - JOBS:
        raise ValueError(f"There is no kind of task called {job!r}. There are: {', '.join(JOBS)}.")
    given = {"chief": int(trains), "evaluator": int(evaluates), **tasks}
    specs = {job: as_task_spec(job, given.get(job, 0), least=0) for job in JOBS}
    for job in ("chief", "worker", "ps") if trains else ("worker",):
        if not specs[job].instances:
            raise ValueError(f'The job needs at least one "{job}" task.')
    for job in ("chief", "evaluator", "tensorboard"):
        if specs[job].instances > 1:
            raise ValueError(f'A job can have one "{job}" task, not {specs[job].instances}.')
    if specs["evaluator"].instances != evaluates:
        raise ValueError('An "evaluator" task and evaluate_fn need each other.')
    return {job: spec for job, spec in specs.items() if spec.instances}


def _pickle(name: str, *things: Any) -> bytes:
    try:
        return pickler.dumps(things)
    except Exception as error:
        raise TypeError(
            f"{name} cannot be pickled, so it cannot be sent to its task: {error}. Make such "
            "things inside the function."
        ) from error


def _ship_module(module: Any, shipped: ShippedFiles) -> str:
    """Returns the name by which tasks import `task_module`. If it is a file, that is shipped."""
    name = getattr(module, "__name__", None) or os.fspath(module)
    if name.endswith(".py"):
        shipped.add(name)
        return Path(name).stem
    if not all(map(str.isidentifier, name.split("."))):
        raise ValueError(f"task_module must be a module's name or a .py file, not {module!r}.")
    return name
