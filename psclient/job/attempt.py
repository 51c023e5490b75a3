"""One attempt at a job: a fresh cluster, followed until it succeeds or fails."""

from __future__ import annotations

import contextlib
import pickle
import queue
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from absl import logging

from psclient.clusters.process.messages import Order
from psclient.clusters.spec import Task
from psclient.clusters.supervisor import Berth, Fleet, Observer, server_order
from psclient.clusters.task_spec import declared_by
from psclient.job.plan import Plan

CHIEF, EVALUATOR = Task("chief", 0), Task("evaluator", 0)
_MOST_CRASHES = 3


@dataclass(frozen=True)
class JobEvent:
    """What the `monitor` of `run` is given.

    Attributes:
        kind: For one task, `"requested"`, `"started"`, `"lost"` (it is being replaced) or
            `"evaluated"`. For the attempt, `"ready"`, `"trained"` or `"failed"`.
        attempt: How many attempts have failed before this one.
        task: Such as `"worker:0"`, or `None`.
        seconds: What start-up, training or one evaluation took.
        detail: By kind: the task's address, how it was lost, the checkpoint's path and what
            `evaluate_fn` returned, or the error.
    """

    kind: str
    attempt: int
    task: str | None = None
    seconds: float | None = None
    detail: Any = None


class RemoteTraceback(Exception):
    """The cause of an error that was raised in a task. It shows where."""


class Attempt:
    """Everything happens in the thread that calls `run`.

    Args:
        evaluated: The checkpoints that need no evaluation. This adds to them.
    """

    def __init__(
        self,
        number: int,
        plan: Plan,
        make_fleet: Callable[[Observer], Fleet],
        monitor: Callable[[JobEvent], object],
        evaluated: set[str],
    ) -> None:
        self._number = number
        self._plan = plan
        self._monitor = monitor
        self._evaluated = evaluated
        self._news: queue.SimpleQueue[tuple[Task, str, Any]] = queue.SimpleQueue()
        self._fleet = make_fleet(lambda *news: self._news.put(news))
        self._peers = plan.of_jobs(*([] if plan.training else ["chief"]), "worker", "ps")
        self._awaited = {CHIEF} if plan.training else set(plan.of_jobs("chief", "worker"))
        self._stage = "starting"
        self._results: list[Any] = []
        self._crashes = 0  # of the evaluator, since it last got through a checkpoint

    def run(self) -> Any:
        try:
            self._run()
        except BaseException as error:
            self._fleet.close(error)
            raise
        self._fleet.close()
        return self._results[0] if self._results else None

    def _run(self) -> None:
        fleet, plan, self._began = self._fleet, self._plan, time.monotonic()
        fleet.open()
        for task in plan.of_jobs(*plan.tasks):
            # Without a chief, the modules have no way to take in a newcomer.
            needed = task == CHIEF or (task in self._peers and not plan.training)
            fleet.start(task, self._order, replaced=not needed)
        starters = {*self._peers, *self._awaited}
        fleet.await_arrival(sorted(starters), self._catch_up)
        self._catch_up()
        self._stage = "training"
        for task in starters:
            self._send_spec(task)
        if not plan.training:
            self._lap("ready")
        while self._awaited:
            self._hear(*self._news.get())
        self._lap("trained")
        if plan.evaluation:
            self._await_evaluator()

    def _await_evaluator(self) -> None:
        self._stage, self._awaited = "evaluating", {EVALUATOR}
        for task in self._peers:  # it may need their room
            self._fleet.stop(task)
        self._fleet.tell(EVALUATOR, "finish")
        while self._awaited:
            try:
                self._hear(*self._news.get(timeout=self._fleet.start_timeout))
            except queue.Empty:
                if not self._fleet.berths[EVALUATOR].pid:
                    raise self._fleet.overdue([EVALUATOR]) from None
        if not self._evaluated:
            logging.warning("The evaluator found no checkpoint in %s.", self._plan.checkpoint_dir)

    def _order(self, berth: Berth) -> Order:
        plan, task = self._plan, berth.task
        role: tuple[Any, ...]
        if task in self._peers and not plan.module:
            return server_order(berth)
        if task in self._peers:
            role = "module", self._number, plan.module, self._peers
        elif task == CHIEF:
            role = "chief", self._number, plan.training, declared_by(plan.tasks["worker"])
        elif task == EVALUATOR:
            seen = self._evaluated.copy()
            role = "evaluator", self._number, plan.evaluation, plan.checkpoint_dir, seen
        else:
            role = "tensorboard", plan.checkpoint_dir
        return Order(task, f"psclient.job.roles:be_{role[0]}", role[1:])

    def _catch_up(self) -> None:
        while not self._news.empty():
            self._hear(*self._news.get())

    def _hear(self, task: Task, kind: str, detail: Any) -> None:
        match kind:
            case "requested":
                self._notify(kind, task)
            case "arrived":
                self._notify("started", task, detail=detail[0])
                self._welcome(task)
            case "lost":
                self._notify(kind, task, detail=detail)
                self._crashes += task == EVALUATOR
                if self._crashes == _MOST_CRASHES:
                    how = f"was lost {self._crashes} times in a row. The last time, it {detail}"
                    raise RuntimeError(self._fleet.describe(task, how))
            case "training":
                self._lap("ready")
            case "replace":
                self._fleet.replace(detail)
            case "evaluated":
                path, result, seconds = detail
                self._evaluated.add(path)
                self._crashes = 0
                self._notify(kind, task, seconds, (path, pickle.loads(result)))
            case "result":
                self._results.append(pickle.loads(detail))  # the last of its log may follow
            case "error":
                raise _rebuilt(task, *detail)
            case "exit":
                self._bury(task, detail)

    def _welcome(self, task: Task) -> None:
        if task == EVALUATOR and self._stage == "evaluating":
            self._fleet.tell(task, "finish")
        elif task in self._peers and self._stage == "training":
            self._send_spec(task)
            self._send_spec(CHIEF)

    def _bury(self, task: Task, how: str | None) -> None:
        if task == CHIEF and self._plan.training:
            how = None if self._results else how or "exited without a result"
        if how and (task in self._awaited or (task in self._peers and self._stage == "training")):
            raise RuntimeError(self._fleet.describe(task, how))
        self._awaited.discard(task)

    def _send_spec(self, task: Task) -> None:
        if task not in self._peers or self._plan.module:
            self._fleet.tell(task, self._fleet.spec([*dict.fromkeys(t.job for t in self._peers)]))

    def _lap(self, kind: str) -> None:
        began, self._began = self._began, time.monotonic()
        self._notify(kind, None, self._began - began)

    def _notify(
        self, kind: str, task: Task | None, seconds: float | None = None, detail: Any = None
    ) -> None:
        name = "{}:{}".format(*task) if task else None
        self._monitor(JobEvent(kind, self._number, name, seconds, detail))


def _rebuilt(task: Task, pickled: bytes | None, traceback: str) -> BaseException:
    """The task's own error, if that can be had here."""
    error: BaseException = RuntimeError(f"{task} failed: {traceback.strip().splitlines()[-1]}")
    with contextlib.suppress(Exception):
        error = pickle.loads(pickled or b"")
    error.__cause__ = RemoteTraceback(f"in {task}\n{traceback.rstrip()}")
    return error
