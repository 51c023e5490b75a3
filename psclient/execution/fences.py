"""Ends the parts of a call that run on other tasks than its worker, without that worker's help.

TensorFlow runs a call as one graph on the worker, and one on each ps that it uses. A graph on a ps
goes on after its call has been aborted, and waits with no limit for a worker that is frozen. So
each worker has a *fence* on each other task that it uses, which is a tripwire and a lock.

A call's graph on that task takes the lock, checks that the tripwire is open, and then waits on the
tripwire beside its work. No work begins anywhere until every task has made that check. To *pass*
the fence, the client closes the tripwire and then takes the lock. A graph that had begun has then
ended, and one that arrives later fails its check. A fence is never used again after that.
"""

from __future__ import annotations

import concurrent.futures
import threading
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import tensorflow as tf

from psclient.cluster import store_ops
from psclient.cluster.spec import Task
from psclient.process_state import PROCESS
from psclient.rpc import tensors
from psclient.rpc.channel import EagerChannel
from psclient.store.store import command
from psclient.tfcompat import error_texts
from psclient.tfcompat.variables import ANONYMOUS_NAME
from psclient.variables.stored.stores import cluster_stores


class Fence:
    """One worker's tripwire and lock on one other task.

    Any thread may use it, through any channel to that task. A method that fails may be repeated.

    Attributes:
        tripwire: The tripwire's encoded handle, which a call takes as an operand.
        lock: The lock's encoded handle.
        passed: Set once no call can use it, and nothing of it is left on the task.
    """

    def __init__(self, channel: EagerChannel) -> None:
        self.task = channel.task
        self.passed = False
        self._freeing: concurrent.futures.Future[None] | None = None  # unset again if it fails
        self._freeing_lock = threading.Lock()
        name = f"psclient-{uuid.uuid4().hex}-fence"
        # This makes only a handle. The lock itself is made when it is first taken.
        (self.lock,) = channel.run("MutexV2", shared_name=ANONYMOUS_NAME)
        (self.tripwire,) = channel.run("FIFOQueueV2", component_types=[tf.int64], shared_name=name)

    def trip(self, channel: EagerChannel, timeout: float | None) -> None:
        """Aborts the graph that is using the fence, if there is one, and refuses any later one."""
        try:
            # Without this option, TensorFlow refuses to close a queue twice. See
            # test_a_fence_stays_shut_after_a_wait_for_it_has_timed_out.
            if not self.passed:
                channel.run("QueueCloseV2", [self.tripwire], timeout, cancel_pending_enqueues=True)
        except tf.errors.NotFoundError:
            # The task has restarted. TensorFlow then numbers anonymous locks afresh, so the name
            # of this lock may now belong to another worker's, and must not be used.
            self.passed = True

    def wait_and_free(self, channel: EagerChannel, timeout: float | None) -> None:
        """Waits until the graph that `trip` aborted has ended, and then frees the fence."""
        if self.passed:
            return
        # TensorFlow frees a lock, whoever holds it, when a request that waits for it is cancelled.
        # So the request has no time limit, and has a thread of its own. See
        # test_a_fence_stays_shut_after_a_wait_for_it_has_timed_out.
        with self._freeing_lock:
            if not (freeing := self._freeing):
                freeing = self._freeing = concurrent.futures.Future()
                threading.Thread(
                    target=self._free, args=(channel, freeing), name="psclient-fence", daemon=True
                ).start()
        try:
            freeing.result(timeout)
        except concurrent.futures.TimeoutError:
            raise tf.errors.DeadlineExceededError(None, None, "An op is still running.") from None

    def _free(self, channel: EagerChannel, outcome: concurrent.futures.Future[None]) -> None:
        try:
            with PROCESS.part(RetiredFences).wait_locks[self.task]:
                channel.run("MutexLock", [self.lock])
            # The tripwire goes last, because `trip` takes its absence to mean that all is gone.
            for handle in (self.lock, self.tripwire):
                channel.run("DestroyResourceOp", [handle])
        except Exception as error:
            self._freeing = None
            outcome.set_exception(error)
        else:
            self.passed = True
            outcome.set_result(None)


class StoreFence:
    """One session's *writer* in the store of one ps, which refuses that session once it is closed.

    It has the methods of a `Fence`. A store admits only the writers that it has been told to open,
    so one that has restarted refuses every earlier session too.
    """

    def __init__(self, task: Task, writer: str) -> None:
        self.task = task
        self.passed = False
        self._writer = writer

    def open(self, channel: EagerChannel) -> None:
        self._ask(channel, "open_writer", None)

    def trip(self, channel: EagerChannel, timeout: float | None) -> None:
        """Does nothing, since a request to a store never waits for its worker."""

    def wait_and_free(self, channel: EagerChannel, timeout: float | None) -> None:
        """Closes the writer, and waits for the request that it is making."""
        try:
            if not self.passed:
                self._ask(channel, "close_writer", timeout)
        except tf.errors.OpError as error:  # a plain server may have taken the ps's place
            if not error_texts.says_no_python_function(error.message, store_ops.ASK):
                raise
        self.passed = True

    def _ask(self, channel: EagerChannel, name: str, timeout: float | None) -> None:
        texts = cluster_stores().owner.encode(), command(name, name=self._writer)
        run_store_op(channel, store_ops.ASK, texts, timeout)


def run_store_op(
    channel: EagerChannel, token: str, texts: Sequence[bytes], timeout: float | None
) -> None:
    """Runs one of `store_ops` that takes only texts, and has no result."""
    operands = [tensors.encode_strings([text], ()) for text in texts]
    channel.run("PyFunc", operands, timeout, token=token, Tin=[tf.string] * len(texts), Tout=[])


AnyFence = Fence | StoreFence


class RetiredFences:
    """The fences that no new call will use, and that have yet to be passed. It is thread-safe.

    The process has one, so that a client passes those which the one before could not.

    Attributes:
        wait_locks: Waiting for a fence ties up one of a task's few threads, so one waits at a time.
    """

    def __init__(self) -> None:
        self.wait_locks: defaultdict[Task, threading.Lock] = defaultdict(threading.Lock)
        self._fences: dict[AnyFence, None] = {}  # an ordered set
        self._lock = threading.Lock()

    def add(self, fences: Iterable[AnyFence]) -> None:
        """Adds fences. It contacts no server, so it may be called under any lock."""
        with self._lock:
            self._fences.update(dict.fromkeys(fences))

    def unpassed(self) -> list[AnyFence]:
        """Returns the fences, newest first so that one which is stuck delays no later one."""
        with self._lock:
            self._fences = {fence: None for fence in self._fences if not fence.passed}
            return list(reversed(self._fences))


def pass_fences(
    fences: Collection[AnyFence],
    channels: Mapping[Task, EagerChannel],
    trip_timeout: float | None,
    wait_timeout: float | None,
) -> dict[Task, tf.errors.OpError]:
    """Passes the fences whose tasks are in `channels`, and returns the error of each that fails.

    Args:
        trip_timeout: The most seconds to wait for a task to answer. `None` waits until the task
            answers or is evicted.
        wait_timeout: The most seconds to wait for an op that is running to end.
    """
    errors: dict[Task, tf.errors.OpError] = {}
    reachable = [(fence, channel) for fence in fences if (channel := channels.get(fence.task))]

    def for_each(step: str, timeout: float | None) -> None:
        for fence, channel in reachable:
            try:
                if fence.task not in errors:
                    getattr(fence, step)(channel, timeout)
            except tf.errors.OpError as error:
                errors[fence.task] = error

    for_each("trip", trip_timeout)
    for_each("wait_and_free", wait_timeout)
    return errors
