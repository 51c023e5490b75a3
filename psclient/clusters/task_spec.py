"""What each kind of task needs from an engine."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from psclient import units

MIB = 1 << 20


@dataclasses.dataclass(frozen=True)
class TaskSpec:
    """How many tasks of one kind to start, and what each is given.

    Args:
        instances: How many.
        memory: MiB, or a size such as `"16 GiB"`. It reads back in MiB.
        vcores: CPU cores.
        gpus: GPUs.
        resources: Others, by name, which `schedule(resources=)` can ask for. On Ray they are
            custom resources that the node must have.
        label: The nodes to run on: a node label on YARN, or `"key=value"` on Ray.
    """

    instances: int = 1
    memory: Any = 2048
    vcores: int = 1
    gpus: int = 0
    resources: Mapping[str, float] | None = None
    label: str | None = None

    def __post_init__(self) -> None:
        units.check_count("instances", self.instances, least=0)
        units.check_count("vcores", self.vcores)
        units.check_count("gpus", self.gpus, least=0)
        if {"gpu", "memory"} & units.parse_resources(self.resources).keys():
            raise ValueError("Give a task's GPUs as gpus=, and its memory as memory=.")
        if self.label is not None and not isinstance(self.label, str):
            raise ValueError(f"label must be a string, not {self.label!r}.")
        mebibytes = -(-units.parse_bytes("memory", self.memory, MIB) // MIB)
        if not mebibytes:
            raise ValueError(f"memory must be above 0, not {self.memory!r}.")
        object.__setattr__(self, "memory", mebibytes)


def as_task_spec(name: str, given: TaskSpec | int, least: int = 1) -> TaskSpec:
    """A number stands for so many tasks of the default size."""
    if isinstance(given, TaskSpec):
        units.check_count(f"The number of {name} tasks", given.instances, least)
        return given
    return TaskSpec(units.check_count(name, given, least))


def declared_resources(spec: TaskSpec) -> dict[str, float]:
    """The resources that a client is told of. It discovers the GPUs itself."""
    return {**units.parse_resources(spec.resources), "memory": spec.memory * MIB}
