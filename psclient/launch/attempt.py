"""The attempts at a job. Each starts fresh tasks, and follows them until they succeed or fail."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from absl import logging

from psclient import termination
from psclient.cluster.spec import Task
from psclient.launch.engine import ClusterSetup, EngineMaker
from psclient.launch.plan import JobPlan
from psclient.launch.process.messages import TERMINATE, CommandFailed, EntryPoint, Evaluated, Finish
from psclient.launch.supervisor import SupervisedTask, TaskSupervisor
from psclient.launch.task_spec import declared_resources, memory_limit

CHIEF, EVALUATOR = Task("chief", 0), Task("evaluator", 0)
_MAX_EVALUATOR_CRASHES = 3


@dataclass(frozen=True)
class JobEvent:
    """Something that happened in a job. `run` passes each one to its `monitor`.

    Attributes:
        kind: For one task, `"requested"`, `"started"`, `"lost"` (it is being replaced) or
            `"evaluated"`. For the attempt, `"ready"`, `"trained"` or `"failed"`.
        attempt: How many attempts have failed before this one.
        task: The task, such as `"worker:0"`, or `None` if the event is about the attempt.
        seconds: How long the start-up (`"ready"`), the training (`"trained"`) or one evaluation
            (`"evaluated"`) took. Otherwise `None`.
        detail: For `"started"`, the task's address. For `"lost"`, how it ended. For `"evaluated"`,
            the checkpoint's path and what `evaluate_fn` returned. For `"failed"`, the error.
    """

    kind: str
    attempt: int
    task: str | None = None
    seconds: float | None = None
    detail: Any = None


class RemoteTraceback(Exception):
    """Shows the traceback of an error that was raised in a task, as that error's `__cause__`."""


def make_attempts(
    plan: JobPlan,
    make_engine: EngineMaker,
    setup: ClusterSetup,
    retries: int,
    monitor: Callable[[JobEvent], object] | None,
) -> Any:
    """Tries the job until an attempt succeeds, or no retry is left, and returns its result."""
    evaluated: set[str] = set()
    # The tasks end with this process, so it needs as long as they do.
    sigterm_seconds = termination.time_limit({**os.environ, **setup.env})

    def notify(event: JobEvent) -> None:
        nonlocal retries
        allowed, retries = retries, 0  # so that an error of the monitor's own is final
        if monitor:
            monitor(event)
        retries = allowed

    for number in itertools.count():
        attempt = Attempt(number, plan, make_engine, setup, notify, evaluated)
        try:
            return attempt.run(sigterm_seconds)
        except Exception as error:
            notify(JobEvent("failed", number, detail=error))
            if number >= retries or attempt.preempted:
                raise
            is_shown = isinstance(error, CommandFailed)
            logging.warning(
                "Attempt %d of %d failed.", number + 1, retries + 1, exc_info=not is_shown
            )


class Attempt:
    """One try at running a job, from launching its tasks to ending them.

    It handles all events, and calls `monitor`, in the thread that calls `run`.

    Args:
        number: How many attempts have failed before this one.
        evaluated: The paths of the checkpoints that have been evaluated. The attempt adds to it.

    Attributes:
        preempted: Whether this process has got SIGTERM during the attempt.
    """

    def __init__(
        self,
        number: int,
        plan: JobPlan,
        make_engine: EngineMaker,
        setup: ClusterSetup,
        monitor: Callable[[JobEvent], object],
        evaluated: set[str],
    ) -> None:
        self.preempted = False
        self._number = number
        self._plan = plan
        self._monitor = monitor
        self._evaluated = evaluated
        self._events: queue.SimpleQueue[tuple[Task, str, Any]] = queue.SimpleQueue()
        self._supervisor = TaskSupervisor(
            make_engine, setup, lambda *event: self._events.put(event)
        )
        self._cluster_tasks = plan.tasks_of(*([] if plan.has_client else ["chief"]), "worker", "ps")
        self._must_finish = {CHIEF} if plan.has_client else set(plan.tasks_of("chief", "worker"))
        self._phase = "starting"
        self._results: list[Any] = []
        self._held: list[str] = []  # the checkpoints that the chief keeps only for the evaluator
        self._evaluator_crashes = 0  # since it last got through a checkpoint
        self._ended = threading.Event()

    def run(self, sigterm_seconds: float) -> Any:
        """Runs the job, ends every task, and returns what `train_fn` returned."""
        with contextlib.ExitStack() as stack:
            try:
                self._supervisor.open()  # first, since Ray installs a handler of its own
                stack.enter_context(
                    termination.SigtermHandler(
                        self._terminate, linger=True, seconds=sigterm_seconds
                    )
                )
                stack.callback(self._ended.set)
                self._run()
            except BaseException as error:
                self._supervisor.close(error)
                raise
            self._supervisor.close()
        return self._results[0] if self._results else None

    def _terminate(self) -> None:
        """Has the chief save its checkpoints and exit, and waits until every task has ended."""
        self.preempted = True
        self._events.put((CHIEF, "terminate", None))
        self._ended.wait()

    def _run(self) -> None:
        supervisor, plan, self._phase_began = self._supervisor, self._plan, time.monotonic()
        for task in plan.tasks_of(*plan.tasks):
            # Only a client can take in a replacement, so without one every task is needed.
            needed = task == CHIEF or (task in self._cluster_tasks and not plan.has_client)
            supervisor.start(task, self._entry_point, restart=not needed)
        # A command waits for its servers by itself, at the addresses that the engine has fixed.
        must_start = {CHIEF} if plan.chief_command else {*self._cluster_tasks, *self._must_finish}
        supervisor.wait_until_started(sorted(must_start), self._handle_pending_events)
        self._handle_pending_events()
        self._phase = "training"
        for task in must_start:
            self._send_spec(task)
        if not plan.has_client:
            self._end_phase("ready")
        while self._must_finish:
            self._handle_event(*self._events.get())
        self._end_phase("trained")
        if plan.pickled_evaluate_fn:
            self._wait_for_evaluator()

    def _wait_for_evaluator(self) -> None:
        """Stops the servers, and waits until the evaluator has done the last checkpoint."""
        self._phase, self._must_finish = "evaluating", {EVALUATOR}
        for task in self._cluster_tasks:  # the evaluator may be waiting for their room
            self._supervisor.stop(task)
        self._supervisor.send_message(EVALUATOR, Finish(self._held))
        while self._must_finish:
            try:
                self._handle_event(*self._events.get(timeout=self._supervisor.start_timeout))
            except queue.Empty:
                if not self._supervisor.supervised_tasks[EVALUATOR].pid:
                    raise self._supervisor.start_timeout_error([EVALUATOR]) from None
        if not self._evaluated:
            logging.warning("The evaluator found no checkpoint in %s.", self._plan.checkpoint_dir)

    def _entry_point(self, supervised: SupervisedTask) -> EntryPoint:
        """Returns what a task's next process runs: a server, or a function in `roles/`."""
        plan, task = self._plan, supervised.task
        role: tuple[Any, ...]
        if task in self._cluster_tasks and not plan.module:
            return self._supervisor.server_entry_point(supervised)
        if task in self._cluster_tasks:
            role = "module", self._number, plan.module, self._cluster_tasks
        elif task == CHIEF and plan.chief_command:
            role = "command", self._number, plan.chief_command
        elif task == CHIEF:
            role = (
                "chief",
                self._number,
                plan.pickled_train_fn,
                declared_resources(plan.tasks["worker"]),
                memory_limit(plan.tasks["ps"], self._supervisor.engine_name),
                plan.home if self._supervisor.engine_name == "local" else None,
                plan.checkpoint_dir if plan.pickled_evaluate_fn else None,
            )
        elif task == EVALUATOR:
            seen = self._evaluated.copy()
            role = "evaluator", self._number, plan.pickled_evaluate_fn, plan.checkpoint_dir, seen
        else:
            role = "tensorboard", plan.checkpoint_dir
        return EntryPoint(task, f"psclient.roles.entry_points:run_{role[0]}", role[1:])

    def _handle_pending_events(self) -> None:
        while not self._events.empty():
            self._handle_event(*self._events.get())

    def _handle_event(self, task: Task, kind: str, detail: Any) -> None:
        match kind:
            case "requested":
                self._notify(kind, task)
            case "started":
                self._notify("started", task, detail=detail[0])
                self._on_task_started(task)
            case "lost":
                self._notify(kind, task, detail=detail)
                self._evaluator_crashes += task == EVALUATOR
                if self._evaluator_crashes == _MAX_EVALUATOR_CRASHES:
                    what = f"was lost {_MAX_EVALUATOR_CRASHES} times in a row. The last time, it"
                    raise RuntimeError(self._supervisor.describe(task, f"{what} {detail}"))
            case "terminate" if self._phase == "training" and self._plan.has_client:
                self._supervisor.send_message(CHIEF, TERMINATE)
            case "terminate":
                raise RuntimeError("The caller of run has got SIGTERM.")
            case "training":
                self._end_phase("ready")
                for path in self._evaluated:
                    self._supervisor.send_message(CHIEF, Evaluated(path))
            case "held":
                self._held = detail
            case "replace":
                self._supervisor.replace(detail)
            case "evaluated":
                path, result, seconds = detail
                self._evaluated.add(path)
                self._evaluator_crashes = 0
                if self._phase == "training" and self._plan.has_client:
                    self._supervisor.send_message(CHIEF, Evaluated(path))
                self._notify(kind, task, seconds, (path, pickle.loads(result)))
            case "result":
                self._results.append(pickle.loads(detail))  # wait for "exit": more output may come
            case "error":
                raise _rebuild_error(task, *detail)
            case "exit":
                self._on_task_exit(task, detail)

    def _on_task_started(self, task: Task) -> None:
        """Tells a task that started late what it has missed, and tells the chief its address."""
        if task == EVALUATOR and self._phase == "evaluating":
            self._supervisor.send_message(task, Finish(self._held))
        elif task in self._cluster_tasks and self._phase == "training":
            self._send_spec(task)
            self._send_spec(CHIEF)

    def _on_task_exit(self, task: Task, exit_reason: str | None) -> None:
        """Handles the end of a task that will not be replaced. Raises if that fails the attempt."""
        if task == CHIEF and self._plan.has_client:
            exit_reason = None if self._results else exit_reason or "exited without a result"
        # A client can do without a worker, and after SIGTERM it outlasts its ps tasks.
        is_spare = self._plan.has_client and (task.job == "worker" or self.preempted)
        is_needed = task in self._cluster_tasks and self._phase == "training" and not is_spare
        if exit_reason and (task in self._must_finish or is_needed):
            raise RuntimeError(self._supervisor.describe(task, exit_reason))
        self._must_finish.discard(task)

    def _send_spec(self, task: Task) -> None:
        """Sends a task the current addresses, unless it is a plain server, which needs none."""
        if task not in self._cluster_tasks or self._plan.module:
            self._supervisor.send_message(
                task, self._supervisor.spec([*dict.fromkeys(t.job for t in self._cluster_tasks)])
            )

    def _end_phase(self, kind: str) -> None:
        """Tells the monitor that start-up or training is over, and how long it took."""
        began, self._phase_began = self._phase_began, time.monotonic()
        self._notify(kind, None, self._phase_began - began)

    def _notify(
        self, kind: str, task: Task | None, seconds: float | None = None, detail: Any = None
    ) -> None:
        name = "{}:{}".format(*task) if task else None
        self._monitor(JobEvent(kind, self._number, name, seconds, detail))


def _rebuild_error(task: Task, pickled: bytes | None, traceback: str) -> BaseException:
    """Returns the error that a task raised, or a `RuntimeError` if it cannot be unpickled here."""
    error: BaseException = RuntimeError(f"{task} failed: {traceback.strip().splitlines()[-1]}")
    with contextlib.suppress(Exception):
        error = pickle.loads(pickled or b"")
    error.__cause__ = RemoteTraceback(f"in {task}\n{traceback.rstrip()}")
    return error
