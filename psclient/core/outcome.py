"""How things end: a call's report, and a result or error that arrives once and is waited for."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any, NamedTuple, NoReturn

import six

from psclient.core.deadline import Deadline

# One lock serves all outcomes, to save memory. It is held briefly, and never around a listener.
_LOCK = threading.Lock()


class Failure(NamedTuple):
    """A stored error, with the traceback that it had when it was stored."""

    error: BaseException
    traceback: TracebackType | None
    cancelled: bool

    @classmethod
    def of(cls, error: BaseException, *, cancelled: bool = False) -> Failure:
        """Stores `error` with its present traceback."""
        return cls(error, error.__traceback__, cancelled)

    def throw(self) -> NoReturn:
        """Raises the error without the frames that earlier raises have piled on it."""
        six.reraise(type(self.error), self.error, self.traceback)


class Outcome:
    """Holds a result or a failure that is set exactly once. Any thread may use it.

    Attributes:
        settled: Whether it has been set. `result` and `failure` never change after that.
        failure: The failure, or `None` if there is a result or it has not settled.
    """

    __slots__ = ("__weakref__", "_listeners", "failure", "result", "settled")

    def __init__(self) -> None:
        self.settled = False
        self.result: Any = None
        self.failure: Failure | None = None
        self._listeners: list[Callable[[], object]] | None = None

    def settle(self, result: Any = None, failure: Failure | None = None) -> bool:
        """Sets the outcome and calls the listeners. Returns false if it was set already."""
        with _LOCK:
            if self.settled:
                return False
            self.result, self.failure, self.settled = result, failure, True
            listeners, self._listeners = self._listeners, None
        for listener in listeners or ():
            listener()
        return True

    def listen(self, listener: Callable[[], object]) -> None:
        """Calls `listener` once settled. It may run under the queue's lock: it must not block."""
        with _LOCK:
            if not self.settled:
                if self._listeners is None:
                    self._listeners = []
                self._listeners.append(listener)
                return
        listener()

    def forget(self, listener: Callable[[], object]) -> None:
        """Removes a listener that has not been called yet."""
        with _LOCK:
            if self._listeners and listener in self._listeners:
                self._listeners.remove(listener)

    def wait(self, timeout: float | None = None) -> None:
        """Returns once settled. Raises `TimeoutError` if that takes over `timeout` seconds."""
        if self.settled:
            return
        arrived = threading.Event()
        self.listen(arrived.set)
        try:
            if not arrived.wait(Deadline(timeout).remaining()):
                raise TimeoutError(f"The value was not ready within {timeout} s.")
        finally:
            self.forget(arrived.set)

    def get(self, timeout: float | None = None) -> Any:
        """Waits, then returns the result or raises the error."""
        self.wait(timeout)
        if self.failure:
            self.failure.throw()
        return self.result


class CallReport(NamedTuple):
    """Says how far a call got. Nothing of the call still runs, unless its worker was lost.

    Attributes:
        results: One for each closure that finished. Closures run in order, so these are the first.
        error: What the next closure failed with.
        interrupted: Whether the next closure was running when the call was stopped on request.
        lost: Which worker was lost during the call, and how. Any of the closures may have run.
        result_bytes: The size of all the results together.
        steps: For a closure of many steps, how many this call finished. Otherwise `None`.
        has_more_steps: Whether that closure has steps left. It is then queued again, and prefers
            the same worker.
        seconds: How long the steps took, without the round trip, if the runner can tell.
        input_seconds: How much of that time they waited for iterators.
        traffic: About how many bytes one step moved to and from each other task.
        whole_tables: The bytes that one step read and wrote of each table that it used whole.
        loop_turns: For each loop of the step that reads an iterator, its turns in all the results.
    """

    results: Sequence[Any] = ()
    error: BaseException | None = None
    interrupted: bool = False
    lost: str | None = None
    result_bytes: int = 0
    steps: int | None = None
    has_more_steps: bool = False
    seconds: float | None = None
    input_seconds: float = 0.0
    traffic: Mapping[Any, int] = {}
    whole_tables: Mapping[str, int] = {}
    loop_turns: Sequence[int] = ()
