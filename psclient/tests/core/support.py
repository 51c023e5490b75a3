"""What the tests of the core share: fakes, and ways to wait for a thread without guessing."""

import contextlib
import itertools
import queue as stdlib_queue
import signal
import sys
import threading
import time

from psclient.core.cancellation import CancellationManager
from psclient.core.closure import Closure, FunctionStats, Phase
from psclient.core.outcome import CallReport
from psclient.core.queue import CoordinatedClosureQueue
from psclient.core.worker import Worker

# Seconds that any one wait may take. Only a failing test uses them up.
PATIENCE = 20

_passing_workers = itertools.count(1000)


class Cancelled(Exception):
    """What cancelled closures end with in these tests."""


class Boom(Exception):
    """A closure's own error."""


class RecordingManager:
    def __init__(self):
        self.cancels = 0

    def start_cancel(self, worker=None):
        self.cancels += 1


def make_queue(manager=None, **options):
    return CoordinatedClosureQueue(
        manager or RecordingManager(), cancelled_error=Cancelled, **options
    )


def scheduler_of(queue):
    return queue._scheduler


def put(queue, work=None, **options):
    closure = Closure(work, **options)
    queue.put(closure)
    return closure


def put_fusable(queue, count, seconds=1e-6, result_bytes=0, **options):
    """Puts `count` closures of one measured function, which may share calls."""
    stats = FunctionStats(seconds, result_bytes)
    return [put(queue, n, stats=stats, fusion_key="key", **options) for n in range(count)]


def take(queue, timeout=None):
    """Takes the next closure as a worker does, or returns `None` on timeout and once closed.

    That worker is new, has no resources, and leaves at once, so that a test's own are not affected.
    """
    worker = next(_passing_workers)
    queue.dispatcher.attach(worker)
    try:
        call = queue.dispatcher.get_call(worker, timeout)
    finally:
        queue.dispatcher.detach(worker)
    assert len(call) <= 1
    return call[0] if call else None


def finish(queue, closure, result=None):
    queue.dispatcher.report([closure], CallReport([result]))


def fail(queue, closure, error):
    queue.dispatcher.report([closure], CallReport(error=error))


def put_back(queue, closure):
    queue.dispatcher.report([closure], CallReport(interrupted=True))


def dispatch(queue):
    """Puts a closure on a queue that has nothing queued, and makes it inflight."""
    closure = put(queue)
    assert take(queue, 0) is closure
    return closure


def fail_one(queue):
    """Makes a new error pending, and returns it."""
    error = Boom()
    fail(queue, dispatch(queue), error)
    return error


def is_cancelled(closure, cause=None):
    failure = closure.failure
    return bool(
        failure
        and failure.cancelled
        and isinstance(failure.error, Cancelled)
        and failure.error.__cause__ is cause
    )


def validate(queue):
    """Checks every invariant of the queue's scheduler."""
    scheduler = scheduler_of(queue)
    _validate_ready(scheduler.ready)
    phases = [closure.phase for closure in scheduler.unsettled]
    assert phases.count(Phase.QUEUED) == len(scheduler.ready)
    assert phases.count(Phase.INFLIGHT) == len(scheduler.inflight)
    assert all(closure.phase is Phase.INFLIGHT for closure in scheduler.inflight)
    for closure in scheduler.unsettled:
        assert closure.phase is not Phase.NEW
        assert not closure.settled or (closure.pending_failure and closure in scheduler.inflight)
        assert not any(source.failure for source in closure.inputs)
        assert closure.unsettled_inputs == sum(not source.settled for source in closure.inputs)
        assert (closure.phase is Phase.WAITING) == (closure.unsettled_inputs > 0)
    for join in scheduler.joins:
        assert join.remaining == sum(c.number < join.cutoff for c in scheduler.unsettled)
    if scheduler.error:
        assert not scheduler.queued and all(
            closure.pending_failure for closure in scheduler.inflight
        )


def _validate_ready(ready):
    heaps = [*ready._shared.values(), *ready._pinned.values(), *ready._preferred.values()]
    assert all(heap.count == len([*heap]) for heap in heaps)
    assert ready._count == sum(heap.count for heap in heaps)
    assert all(heap.count and worker in ready.attached for worker, heap in ready._preferred.items())
    assert ready._overdue.keys() <= ready._ticks.keys() <= ready._preferred.keys()
    for worker, cache in ready.attached.items():
        assert cache.cached_bytes == sum(cached.size for cached in cache.cached_values)
        assert all(worker in cached.holders for cached in cache.cached_values)


def assert_usable(queue):
    """Checks that the queue is idle and sound, and carries one more closure through it."""
    validate(queue)
    assert not scheduler_of(queue).joins
    assert queue.done()
    closure = dispatch(queue)
    finish(queue, closure, "result")
    queue.wait(0)
    assert closure.get(0) == "result"


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.0005)


def is_parked(thread):
    """Whether `thread` is waiting on a condition or an event, and has not been notified."""
    frame = sys._current_frames().get(thread.ident)
    if frame is None or frame.f_code is not threading.Condition.wait.__code__:
        return False
    names = dict(frame.f_locals)
    return names.get("gotit") is False and names["waiter"] in names["self"]._waiters


class Background:
    """A call on a thread of its own. End it with `result` or `error`, so nothing goes unseen."""

    def __init__(self, function, *args):
        self._result = self._error = None
        self.thread = threading.Thread(target=self._run, args=(function, args), daemon=True)
        self.thread.start()

    def _run(self, function, args):
        try:
            self._result = function(*args)
        except BaseException as error:
            self._error = error

    def blocked(self):
        """Waits until the call has seen all that happened so far, and has chosen to wait on."""
        wait_until(lambda: is_parked(self.thread) or not self.thread.is_alive())
        assert self.thread.is_alive(), f"The call did not block: {self._error or self._result!r}"
        return self

    def error(self):
        """Waits for the call to end, and returns what it raised, or `None`."""
        self.thread.join(PATIENCE)
        assert not self.thread.is_alive(), "The call never ended."
        return self._error

    def result(self):
        if self.error() is not None:
            raise self._error
        return self._result


class CtrlC:
    """Lets another thread interrupt the main thread, once, with a real SIGINT."""

    def __init__(self):
        self._arrived = threading.Event()

    def __enter__(self):
        self._previous = signal.signal(signal.SIGINT, self._handle)
        return self

    def __exit__(self, *_):
        signal.signal(signal.SIGINT, self._previous)

    def _handle(self, *_):
        if not self._arrived.is_set():
            self._arrived.set()
            raise KeyboardInterrupt

    def send(self):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def press(self, seconds=PATIENCE):
        # CPython overlooks a signal that lands just before the thread sleeps, so repeat it.
        for _ in range(round(seconds / 0.05)):
            self.send()
            if self._arrived.wait(0.05):
                return


class Attempt:
    """One call, held inside a `SteppedRunner` until the test ends it."""

    def __init__(self, call, scope):
        self.call, self.scope = list(call), scope
        self.ending = stdlib_queue.SimpleQueue()

    def end(self, ending):
        """Makes the runner return a `CallReport`, or raise an exception."""
        self.ending.put(ending)


class SteppedRunner:
    """Runs nothing: the test decides how each call ends. A cancelled call is interrupted."""

    def __init__(self):
        self.prepared = 0
        self._attempts = stdlib_queue.SimpleQueue()

    def prepare(self):
        self.prepared += 1

    def run(self, call, scope):
        attempt = Attempt(call, scope)
        scope.on_cancel(lambda: attempt.end(CallReport(interrupted=True)))
        self._attempts.put(attempt)
        ending = attempt.ending.get(timeout=PATIENCE)
        if isinstance(ending, BaseException):
            raise ending
        return ending

    def next_attempt(self):
        return self._attempts.get(timeout=PATIENCE)

    def never_ran(self):
        return self._attempts.empty()


class CallingRunner:
    """Calls each closure's work, until one raises or the scope is cancelled."""

    def prepare(self):
        pass

    def run(self, call, scope):
        results = []
        for closure in call:
            if scope.cancelled:
                break
            try:
                results.append(closure.work())
            except Boom as error:
                return CallReport(results, error=error)
        return CallReport(results)


class QueueWithWorkers:
    """A queue with real workers, which have all ended when the `with` block has."""

    def __init__(self, manager=None, **options):
        self.manager = manager or CancellationManager()
        self.queue = make_queue(self.manager, **options)
        self.workers = []

    def start_worker(self, runner, index=None):
        index = len(self.workers) if index is None else index
        worker = Worker(index, runner, self.queue)
        self.workers.append(worker)
        worker.start()
        return worker

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self.workers:
            worker.stop()
        self.queue.close(PATIENCE)
        assert all(worker.join(PATIENCE) for worker in self.workers)


@contextlib.contextmanager
def eager_switching():
    """Makes threads take turns far more often than usual, to bring races out."""
    previous = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        yield
    finally:
        sys.setswitchinterval(previous)
