"""The loop that each worker's thread runs."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from typing import Protocol

from psclient import background
from psclient.core.callbacks import THREAD_ROLE
from psclient.core.cancellation import CancelScope
from psclient.core.closure import Closure
from psclient.core.outcome import CallReport
from psclient.core.queue import CoordinatedClosureQueue


class Runner(Protocol):
    """The interface through which a `Worker` runs calls on its task.

    `WorkerSession` implements it, and `RemoteRunner` does not. Only the worker's thread uses it.
    """

    def prepare(self) -> None:
        """Does what has to precede the next call, such as building datasets. Never cancelled."""

    def run(self, call: Sequence[Closure], scope: CancelScope) -> CallReport:
        """Runs the closures in order, and returns only when none of them is running."""


class Worker:
    """The client's thread for one worker: it takes calls, has them run, and reports on them."""

    def __init__(self, index: int, runner: Runner, queue: CoordinatedClosureQueue) -> None:
        self._index = index
        self._runner = runner
        self._queue = queue
        self._dispatcher = queue.dispatcher
        self._stopping = self._interrupted = False
        self._scope = CancelScope()
        self._thread = background.thread(f"worker-{index}", self._loop)

    def start(self) -> None:
        """Attaches the worker to the queue and starts its thread."""
        self._dispatcher.attach(self._index)
        self._thread.start()

    def stop(self, *, interrupt: bool = False) -> None:
        """Stops taking calls. The running call finishes, or is queued again with `interrupt`."""
        if not self._stopping:
            self._stopping = True
            self._dispatcher.detach(self._index)
        if interrupt:
            self._interrupted = True
            self._scope.cancel()

    def join(self, timeout: float | None = None) -> bool:
        """Waits for the thread to end, and returns whether it has."""
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _loop(self) -> None:
        THREAD_ROLE.is_worker = True
        # No error may end this thread, because its closures would then never settle.
        while not self._stopping and not self._queue.closed:
            try:
                self._runner.prepare()
            except BaseException as error:
                self._queue.abort(error)
            try:
                self._run_and_report(
                    self._dispatcher.get_call(self._index, stopped=lambda: self._stopping)
                )
            except Exception as error:
                self._dispatcher.abort_after_bug(self._index, error)

    def _run_and_report(self, call: list[Closure]) -> None:
        def is_wanted(index: int) -> bool:
            return not self._interrupted and index < len(call) and not call[index].pending_failure

        def finish(report: CallReport) -> None:
            if first_report.acquire(blocking=False):
                self._queue.journal.end(begun, call, report)
                self._dispatcher.report(call, report)

        if not call:
            return
        first_report = threading.Lock()
        begun = self._queue.journal.begin(self._index, call, self._dispatcher.queued)
        with self._queue.cancellation_manager.scope(self._index, is_wanted) as scope:
            self._scope, scope.abandon = scope, finish
            # A cancellation just after dispatch found no scope to cancel, so check for it here.
            unwanted = self._interrupted or any(closure.pending_failure for closure in call)
            run = self._run_timed if call[0].timeout else self._run
            report = CallReport() if unwanted else run(call, scope)
        self._scope = CancelScope()
        finish(report)

    def _run_timed(self, call: list[Closure], scope: CancelScope) -> CallReport:
        """Runs a call of one closure, and fails that closure if its timeout passes."""
        (closure,) = call
        ended = threading.Event()

        def expire_if_late(attempt: int) -> None:
            if not ended.wait(closure.timeout):
                self._dispatcher.expire(closure, attempt)

        background.thread("timeout", expire_if_late, closure.attempts).start()
        try:
            return self._run(call, scope)
        finally:
            ended.set()

    def _run(self, call: list[Closure], scope: CancelScope) -> CallReport:
        """Runs a call, and updates the measured cost of its function."""
        began = time.perf_counter()
        try:
            report = self._runner.run(call, scope)
        except BaseException as error:  # even SystemExit: no closure may be left inflight
            return CallReport(error=error)
        if report.results and report.steps is None:
            stats = call[0].stats
            seconds = report.seconds or time.perf_counter() - began
            stats.seconds = seconds / len(report.results)
            stats.result_bytes = report.result_bytes // len(report.results)
        return report
