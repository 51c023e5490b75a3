"""The loop that each worker's thread runs."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from typing import Protocol

from psclient.core.call_report import CallReport
from psclient.core.cancellation import CancellationManager, CancelScope
from psclient.core.closure import Closure
from psclient.core.queue import CoordinatedClosureQueue


class Runner(Protocol):
    """Runs things on one machine. Only that machine's thread calls it."""

    def prepare(self) -> None:
        """Does what has to precede the next call, such as building datasets. Never cancelled."""

    def run(self, call: Sequence[Closure], scope: CancelScope) -> CallReport:
        """Runs the closures in order, and returns only when none of them is running."""


class Worker:
    """A thread that carries calls from the queue to a runner, and reports back."""

    def __init__(
        self,
        index: int,
        runner: Runner,
        queue: CoordinatedClosureQueue,
        cancellation_manager: CancellationManager,
    ) -> None:
        self._index = index
        self._runner = runner
        self._queue = queue
        self._cancellation_manager = cancellation_manager
        self._stopping = self._interrupted = False
        self._scope = CancelScope()
        # A daemon, so that a program which forgets to close its client can still exit.
        self._thread = threading.Thread(
            target=self._loop, name=f"psclient-worker-{index}", daemon=True
        )

    def start(self) -> None:
        self._queue.attach(self._index)
        self._thread.start()

    def stop(self, *, interrupt: bool = False) -> None:
        """Takes no other call. The current one finishes or, if interrupted, goes back."""
        if not self._stopping:
            self._stopping = True
            self._queue.detach(self._index)
        if interrupt:
            self._interrupted = True
            self._scope.cancel()

    def join(self, timeout: float | None = None) -> bool:
        """Returns whether the thread has ended."""
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _loop(self) -> None:
        # A dead thread would strand closures without a word.
        while not self._stopping and not self._queue.closed:
            try:
                self._runner.prepare()
            except BaseException as error:
                self._queue.abort(error)
            try:
                self._serve(self._queue.get_call(self._index, retired=lambda: self._stopping))
            except Exception as error:
                self._queue.salvage(self._index, error)

    def _serve(self, call: list[Closure]) -> None:
        def spares(position: int) -> bool:
            return (
                not self._interrupted
                and position < len(call)
                and not call[position].pending_failure
            )

        if not call:
            return
        begun = self._queue.journal.begin(self._index, call, self._queue.depth)
        with self._cancellation_manager.scope(self._index, spares) as scope:
            self._scope = scope
            # A cancellation between dispatch and here found no scope, but it left its mark.
            unwanted = self._interrupted or any(closure.pending_failure for closure in call)
            run = self._run_timed if call[0].timeout else self._run
            report = CallReport() if unwanted else run(call, scope)
        self._scope = CancelScope()
        self._queue.journal.end(begun, call, report)
        self._queue.report(call, report)

    def _run_timed(self, call: list[Closure], scope: CancelScope) -> CallReport:
        (closure,) = call
        alarm = threading.Timer(
            closure.timeout or 0, self._queue.expire, (closure, closure.attempts)
        )
        alarm.daemon = True
        alarm.start()
        try:
            return self._run(call, scope)
        finally:
            alarm.cancel()

    def _run(self, call: list[Closure], scope: CancelScope) -> CallReport:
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
