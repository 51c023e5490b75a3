"""Runs and stops a plain callable, which is a scheduled function that is not a `tf.function`.

Its Python runs on the client's thread for the worker. Each `tf.function` that it calls is sent to
the worker as a call of our own, so that it has the controls and the fences of a scheduled one.
"""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from psclient import background
from psclient.core.cancellation import CancelScope
from psclient.core.outcome import CallReport
from psclient.kinds import ConcreteFunction
from psclient.rpc import large_tensors, tensors
from psclient.submit.closures import PlainWork, TracedWork
from psclient.tfcompat import eager

_GRACE_SECONDS = 0.02
_RETRY_SECONDS = 0.05


class Abandoned(KeyboardInterrupt):
    """Is raised in a plain callable that has not stopped within `kill_timeout`.

    It is a kind of Ctrl-C, because the callable may be inside psclient, which survives that.
    """


class PlainCall:
    """One run of a plain callable.

    A cancellation stops it at the end of its next op. If it runs no op within `kill_timeout`, as
    when it sleeps, it is reported without being waited for, and its next line raises.

    Args:
        call: Makes one remote call of a traced function, which the given scope can stop.
        escalate: See `CallCanceller`.
    """

    def __init__(
        self,
        work: PlainWork,
        scope: CancelScope,
        call: Callable[[TracedWork, CancelScope], CallReport],
        escalate: Callable[[threading.Event], None],
    ) -> None:
        self._work = work
        self._scope = scope
        self._call = call
        self._escalate = escalate
        self._thread_id = threading.get_ident()
        self._manager = eager.CancellationManager()
        self._call_scope = CancelScope()  # of the latest remote call
        self._must_stop = self._interrupted = False
        self._ended = threading.Event()
        self._lock = threading.Lock()
        self._in_users_code = False  # only then may an exception be raised in the thread

    def run(self, device: str, args: Any, kwargs: Any) -> Any:
        """Calls the function with its ops placed on `device`, and returns its result."""
        self._scope.on_cancel(lambda: background.thread("canceller", self._stop).start())
        try:
            with (
                tf.device(device),
                eager.cancellable_by(self._manager),
                eager.after_each_op(self._raise_if_stopped),
                eager.function_calls_sent_to(self._call_function),
                self._interruptible(True),
            ):
                result = self._work.fn(*args, **kwargs)
            large_tensors.check_size(f"The result of {self._work.name}", tensors.size_in(result))
            return tensors.to_client(result)
        finally:
            self._ended.set()

    def interrupt_if_cancelled(self) -> bool:
        """Has the user's code raise `Abandoned`, and returns whether that has been arranged."""
        with self._lock:
            if self._in_users_code and self._scope.cancelled and not self._interrupted:
                self._interrupted = True
                _raise_in_thread(self._thread_id, Abandoned)
            return self._interrupted

    def _call_function(self, concrete: ConcreteFunction, inputs: list[tf.Tensor]) -> Any:
        """Runs a `tf.function` that the user's code has called, and returns its outputs."""
        with self._interruptible(False):
            traced = self._work.describe(concrete)
            if not traced.fusible:  # its outputs, such as iterators, must stay on the worker
                return NotImplemented
            self._call_scope = CancelScope()
            self._raise_if_stopped()
            with eager.after_each_op(None), tf.device(None):
                report = self._call(TracedWork(concrete, traced, inputs, ()), self._call_scope)
                if report.results:
                    return traced.decoder.as_tensors(report.results[0])
            raise report.error or _cancelled_error()

    def _raise_if_stopped(self) -> None:
        if self._must_stop:
            raise _cancelled_error()

    def _stop(self) -> None:
        if self._ended.wait(_GRACE_SECONDS):
            return
        self._must_stop = True
        self._manager.start_cancel()
        self._call_scope.cancel()
        self._escalate(self._ended)
        while not self._ended.is_set():
            if self.interrupt_if_cancelled():
                self._scope.abandon(CallReport(interrupted=True))
                return
            self._ended.wait(_RETRY_SECONDS)

    @contextlib.contextmanager
    def _interruptible(self, allowed: bool) -> Iterator[None]:
        with self._lock:
            self._in_users_code = allowed
        try:
            yield
        finally:
            with self._lock:
                self._in_users_code = not allowed


def _cancelled_error() -> tf.errors.CancelledError:
    return tf.errors.CancelledError(None, None, "Cancelled by psclient.")


def _raise_in_thread(thread_id: int, error_type: type[BaseException]) -> None:
    """Makes another thread raise `error_type` when it next runs Python code."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread_id), ctypes.py_object(error_type)
    )
