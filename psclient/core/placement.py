"""Matches what a closure needs with the resources that each worker has."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from psclient.core.errors import NoMatchingWorkerError

MEMORY = "memory"


@dataclass(frozen=True)
class ResourceAmounts:
    """Amounts of resources by name: what a worker has, or what a closure needs.

    Attributes:
        items: The names and amounts, sorted, so that equal amounts compare and hash alike.
        memory: The amount named "memory" among them, if there is one.
    """

    items: tuple[tuple[str, float], ...] = ()
    memory: float | None = field(default=None, compare=False)

    @classmethod
    def of(cls, amounts: Mapping[str, float]) -> ResourceAmounts:
        return cls(tuple(sorted(amounts.items())), amounts.get(MEMORY))

    @property
    def quota(self) -> float:
        """The bytes of memory that may be used. There is no limit if none was declared."""
        return math.inf if self.memory is None else self.memory

    def lacks(self, needs: ResourceAmounts, memory: float) -> list[str]:
        """Returns the names of the resources that a closure needs more of than these."""
        have = dict(self.items)
        short = [name for name, n in needs.items if name != MEMORY and n > have.get(name, 0)]
        return [*short, MEMORY] if memory > self.quota else short

    def __str__(self) -> str:
        return ", ".join(f"{name}={amount:,.12g}" for name, amount in self.items) or "no resources"


NO_RESOURCES = ResourceAmounts()


class Placement(NamedTuple):
    """Says where a closure may run.

    Attributes:
        worker: The only worker that may run it.
        prefer: The worker that should run it, unless that one is away or stays busy.
        needs: The resources that its worker must have.
    """

    worker: int | None = None
    prefer: int | None = None
    needs: ResourceAmounts = NO_RESOURCES


ANYWHERE = Placement()
EligibleResources = frozenset[ResourceAmounts] | None
"""The resources of the workers that can run a closure. `None` means that every worker can."""


class DeclaredWorkers:
    """Records the resources of each worker, and finds the workers that can run a closure.

    Workers with equal resources are interchangeable, so matching looks at each distinct set of
    resources and not at each worker.

    Attributes:
        resources: What each worker has. A worker stays here while it is down, until it is retired.
    """

    def __init__(self) -> None:
        self.resources: dict[int, ResourceAmounts] = {}
        self._worker_counts: Counter[ResourceAmounts] = Counter()  # how many have each
        self._least_memory = math.inf
        self._why_retired: dict[int, str] = {}

    def declare(self, worker: int, resources: ResourceAmounts) -> bool:
        """Adds or updates a worker. Returns whether the distinct sets of resources changed."""
        self._why_retired.pop(worker, None)
        before, self.resources[worker] = self.resources.get(worker), resources
        return self._recount(before, resources)

    def retire(self, worker: int, why: str) -> bool:
        """Removes a worker. Returns whether the distinct sets of resources changed.

        Args:
            why: A sentence for the error of a closure that needed this worker.
        """
        self._why_retired[worker] = why
        return self._recount(self.resources.pop(worker, None), None)

    def eligible_resources(self, placement: Placement, memory: float) -> EligibleResources:
        """Returns the resources of the workers that can run a closure.

        `None` means that there is nothing to choose: any worker can, or the one that it names can.
        Raises `NoMatchingWorkerError` if no worker can. A closure that asks for nothing never
        raises, even when there are no workers.
        """
        worker, _, needs = placement
        if worker is not None:
            if worker not in self.resources or self.resources[worker].lacks(needs, memory):
                raise self._no_match(placement, memory)
            return None
        if not needs.items and memory <= self._least_memory:
            return None
        eligible = frozenset(
            amounts for amounts in self._worker_counts if not amounts.lacks(needs, memory)
        )
        if not eligible:
            raise self._no_match(placement, memory)
        return None if len(eligible) == len(self._worker_counts) else eligible

    def _recount(self, before: ResourceAmounts | None, after: ResourceAmounts | None) -> bool:
        distinct = set(self._worker_counts)
        self._worker_counts += Counter(filter(None, [after]))
        self._worker_counts -= Counter(filter(None, [before]))
        self._least_memory = min(
            (amounts.quota for amounts in self._worker_counts), default=math.inf
        )
        return distinct != self._worker_counts.keys()

    def _no_match(self, placement: Placement, memory: float) -> NoMatchingWorkerError:
        worker, _, needs = placement
        demands = ResourceAmounts.of({**dict(needs.items), **({MEMORY: memory} if memory else {})})
        if worker is None:
            lacking = {
                name for amounts in self._worker_counts for name in amounts.lacks(needs, memory)
            }
            problem = f"No worker has the {_quoted(lacking)} for a closure that needs {demands}."
        elif worker in self.resources:
            lacking = set(self.resources[worker].lacks(needs, memory))
            problem = f"Worker {worker} lacks the {_quoted(lacking)}: this needs {demands}."
        else:
            problem = f"This needs worker {worker}, which is not a member of the cluster."
        by_resources: dict[ResourceAmounts, list[int]] = {}
        for index, amounts in sorted(self.resources.items()):
            by_resources.setdefault(amounts, []).append(index)
        has = [
            f"Worker {group[0]} has {amounts}."
            if len(group) == 1
            else f"Workers {group} have {amounts}."
            for amounts, group in by_resources.items()
        ]
        gone = [why for index, why in self._why_retired.items() if worker in (None, index)]
        return NoMatchingWorkerError(" ".join([problem, *gone[-3:], *has]))


def _quoted(names: set[str]) -> str:
    return " and ".join(f'"{name}"' for name in sorted(names)) or "resources"
