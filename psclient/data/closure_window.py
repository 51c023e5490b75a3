"""A limit on how many closures of a long series are in the queue at once.

An epoch or a Keras `fit` can have millions of closures, so it cannot schedule them all at the
start. It keeps just enough in the queue for every worker to be busy, and adds more as they settle.
"""

from __future__ import annotations

import functools
import queue
from typing import Any

from psclient.core.closure import Closure
from psclient.core.queue import CoordinatedClosureQueue
from psclient.membership.membership import Membership


class ClosureWindow:
    """Limits how many closures one loop has in the queue, and tells the loop when they settle.

    It counts closures that are queued as well as those in the phase `INFLIGHT`.

    The loop calls `add` while `has_room`, then `wait`, and then `remove` for what has settled. Use
    it from one thread, in a `with` block: leaving the block cancels every closure that is still in
    the window, and waits until none of them runs.

    Args:
        closure_queue: The queue that the closures are put in.
        membership: Tells how many workers there are.
        interrupt_on_close: Whether running calls are interrupted when the block is left because
            its generator is closed. An error always interrupts them.
    """

    def __init__(
        self,
        closure_queue: CoordinatedClosureQueue,
        membership: Membership,
        *,
        interrupt_on_close: bool,
    ) -> None:
        self._queue = closure_queue
        self._membership = membership
        self._interrupt_on_close = interrupt_on_close
        self._closures: dict[Closure, None] = {}  # a set that keeps its order
        self._settled: queue.SimpleQueue[Closure] = queue.SimpleQueue()
        self.outstanding = 0  # closures that were added, and that `wait` has not yet returned

    def __enter__(self) -> ClosureWindow:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: Any) -> None:
        if self._closures:
            interrupt = self._interrupt_on_close or error_type is not GeneratorExit
            self._queue.cancel(list(self._closures), interrupt=interrupt)

    @property
    def workers(self) -> int:
        """How many workers there are, or 1 if there are none."""
        return max(1, len(self._membership.per_worker_registry.stores))

    def has_room(self, per_worker: int) -> bool:
        """Returns whether fewer than `per_worker` closures are outstanding for each worker."""
        return self.outstanding < per_worker * self.workers

    def add(self, closure: Closure) -> None:
        """Starts to watch `closure`. The caller puts it in the queue, before or after this."""
        self._closures[closure] = None
        self.outstanding += 1
        closure.listen(functools.partial(self._settled.put, closure))

    def wait(self, timeout: float | None = None) -> list[Closure]:
        """Waits for a closure to settle, and returns all that have settled since the last call.

        The list is empty if `timeout` seconds pass first.
        """
        try:
            settled = [self._settled.get(timeout=timeout)]
        except queue.Empty:
            return []
        settled += [self._settled.get() for _ in range(self._settled.qsize())]
        self.outstanding -= len(settled)
        return settled

    def remove(self, closure: Closure) -> None:
        """Takes a settled closure out of the window, or raises if it has failed.

        One failure cancels every other closure. So this raises the queue's first error if there is
        one, which is the cause, and otherwise the closure's own.
        """
        if closure.failure:
            self._queue.done()
            closure.failure.throw()
        del self._closures[closure]
