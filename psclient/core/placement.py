"""What closures ask of a worker, and which workers have it."""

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
    """Resources by name: what a worker has, or what a closure needs. Equal ones hash alike."""

    items: tuple[tuple[str, float], ...] = ()
    memory: float | None = field(default=None, compare=False)

    @classmethod
    def of(cls, amounts: Mapping[str, float]) -> ResourceAmounts:
        return cls(tuple(sorted(amounts.items())), amounts.get(MEMORY))

    @property
    def quota(self) -> float:
        """A worker that declares no memory is taken to have enough."""
        return math.inf if self.memory is None else self.memory

    def lacks(self, needs: ResourceAmounts, memory: float) -> list[str]:
        """The names of what a closure needs more of than this."""
        have = dict(self.items)
        short = [name for name, n in needs.items if name != MEMORY and n > have.get(name, 0)]
        return [*short, MEMORY] if memory > self.quota else short

    def __str__(self) -> str:
        return ", ".join(f"{name}={amount:,.12g}" for name, amount in self.items) or "no resources"


NOTHING = ResourceAmounts()


class Placement(NamedTuple):
    """Where a closure may run. `worker` and `needs` are hard, and `prefer` is soft."""

    worker: int | None = None
    prefer: int | None = None
    needs: ResourceAmounts = NOTHING


ANYWHERE = Placement()
Kinds = frozenset[ResourceAmounts] | None
"""The kinds of worker that can run a closure, each given by what it has. `None` means all."""


class Roster:
    """The workers that could run a closure, now or once they are back, and what each has."""

    def __init__(self) -> None:
        self.members: dict[int, ResourceAmounts] = {}
        self._kinds: Counter[ResourceAmounts] = Counter()  # far fewer than the members
        self._least_memory = math.inf
        self._departed: dict[int, str] = {}

    def declare(self, worker: int, has: ResourceAmounts) -> bool:
        """Returns whether the kinds of worker have changed."""
        self._departed.pop(worker, None)
        before, self.members[worker] = self.members.get(worker), has
        return self._recount(before, has)

    def retire(self, worker: int, why: str) -> bool:
        """Likewise. `why` is a sentence, for the error of a closure that needed this worker."""
        self._departed[worker] = why
        return self._recount(self.members.pop(worker, None), None)

    def kinds_for(self, placement: Placement, memory: float) -> Kinds:
        """Raises `NoMatchingWorkerError` if there are none, unless the closure asks nothing."""
        worker, _, needs = placement
        if worker is not None:
            if worker not in self.members or self.members[worker].lacks(needs, memory):
                raise self._no_match(placement, memory)
            return None
        if not needs.items and memory <= self._least_memory:
            return None
        kinds = frozenset(kind for kind in self._kinds if not kind.lacks(needs, memory))
        if not kinds:
            raise self._no_match(placement, memory)
        return None if len(kinds) == len(self._kinds) else kinds

    def _recount(self, before: ResourceAmounts | None, after: ResourceAmounts | None) -> bool:
        kinds = set(self._kinds)
        self._kinds += Counter(filter(None, [after]))
        self._kinds -= Counter(filter(None, [before]))
        self._least_memory = min((kind.quota for kind in self._kinds), default=math.inf)
        return kinds != self._kinds.keys()

    def _no_match(self, placement: Placement, memory: float) -> NoMatchingWorkerError:
        worker, _, needs = placement
        demands = ResourceAmounts.of({**dict(needs.items), **({MEMORY: memory} if memory else {})})
        if worker is None:
            lacking = {name for kind in self._kinds for name in kind.lacks(needs, memory)}
            problem = f"No worker has the {_quoted(lacking)} for a closure that needs {demands}."
        elif worker in self.members:
            lacking = set(self.members[worker].lacks(needs, memory))
            problem = f"Worker {worker} lacks the {_quoted(lacking)}: this needs {demands}."
        else:
            problem = f"This needs worker {worker}, which is not a member of the cluster."
        by_kind: dict[ResourceAmounts, list[int]] = {}
        for index, kind in sorted(self.members.items()):
            by_kind.setdefault(kind, []).append(index)
        has = [
            f"Worker {some[0]} has {kind}." if len(some) == 1 else f"Workers {some} have {kind}."
            for kind, some in by_kind.items()
        ]
        gone = [why for index, why in self._departed.items() if worker in (None, index)]
        return NoMatchingWorkerError(" ".join([problem, *gone[-3:], *has]))


def _quoted(names: set[str]) -> str:
    return " and ".join(f'"{name}"' for name in sorted(names)) or "resources"
