"""Waiting for conditions, and functions whose progress a test controls."""

import concurrent.futures
import contextlib
import importlib.metadata
import os
import re
import signal
import subprocess
import sys
import threading
import time

import psutil

from psclient.tests.warm import Popen as WarmPopen
from psclient.timings import TIMINGS

LIMIT = 60


def tensorflow_is_before(*release):
    """Whether TensorFlow is older than a release such as `2, 20`. It does not import TensorFlow."""
    for name in "tensorflow", "tensorflow-cpu":
        for found in importlib.metadata.distributions(name=name):
            return tuple(map(int, found.version.split(".")[:2])) < release
    return False


def until(condition, limit=LIMIT):
    """Polls until `condition()` is true, and returns it."""
    deadline = time.monotonic() + limit
    while not (met := condition()):
        assert time.monotonic() < deadline, f"not true within {limit} s"
        time.sleep(0.005)
    return met


def short_and_default(timer, seconds):
    """Runs a test with a timer at these `seconds`, and among the slow tests at its default."""
    import pytest

    default = pytest.param(getattr(TIMINGS, timer), marks=pytest.mark.slow)
    return pytest.mark.parametrize("seconds", [seconds, default])


def in_background(fn, *args):
    """Returns a future. The thread is a daemon, so a hang fails one test and not the whole run."""
    future = concurrent.futures.Future()

    def run():
        try:
            future.set_result(fn(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def is_waiting(thread):
    """Whether `thread` is blocked in one of `threading`'s or `queue`'s waits."""
    code = sys._current_frames()[thread.ident].f_code
    in_threading = code.co_filename == threading.__file__ and code.co_name == "wait"
    return in_threading or code.co_name == "_yield_as_settled"


def states(client):
    return {index: worker.state for index, worker in client.status().workers.items()}


def until_live(client, *indexes):
    until(lambda: [i for i, state in states(client).items() if state == "live"] == list(indexes))


def python(script, *args, warm=False, **popen):
    """Starts `script` in a new interpreter that can import what this one can.

    A `warm` one has imported TensorFlow and psclient already, and so starts at once.
    """
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **popen.pop("env", {})}
    command = [*popen.pop("prefix", []), sys.executable, "-c", script, *map(str, args)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, **popen}
    return (WarmPopen if warm else subprocess.Popen)(command, env=env, text=True, **pipes)


def run_python(script, *args, limit=280, **popen):
    """Runs `script` to its end, and returns what it printed."""
    with python(script, *args, stderr=subprocess.PIPE, **popen) as process:
        try:
            out, err = process.communicate(timeout=limit)
        finally:
            process.kill()
    assert process.returncode == 0, out + err
    return out


def freeze_process(pid):
    """Stops a process and waits for all its threads, since until then a server may still answer."""
    process = psutil.Process(pid)

    def stopped():
        with contextlib.suppress(psutil.NoSuchProcess):  # a thread that has just ended
            states = {psutil.Process(thread.id).status() for thread in process.threads()}
            return states == {psutil.STATUS_STOPPED}

    process.send_signal(signal.SIGSTOP)
    until(stopped)


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def is_gate_process(process):
    with contextlib.suppress(psutil.Error):
        return "psclient.cluster.gate.process" in " ".join(process.cmdline())
    return False


def loopback_bytes(action):
    """What this process and its servers receive meanwhile. Other tests may be running too."""
    before = _received()
    action()
    return sum(count - before.get(ends, 0) for ends, count in _received().items())


def _received():
    children = psutil.Process().children(recursive=True)
    family = {os.getpid(), *(child.pid for child in children if not is_gate_process(child))}
    listing = subprocess.check_output(["ss", "-tinpHO"], text=True)
    sockets = re.findall(r"(\S+ +\S+) +users:.*?pid=(\d+).*?bytes_received:(\d+)", listing)
    return {ends: int(count) for ends, pid, count in sockets if int(pid) in family}


def counter(client):
    import tensorflow as tf

    with client.strategy.scope():
        return tf.Variable(0, dtype=tf.int64)


def worker_index():
    import tensorflow as tf

    return tf.distribute.coordinator.experimental_get_current_worker_index()


class Latch:
    """`wait` is a function that loops on its worker, writing to the ps, until the latch opens.

    It rests between two writes, unless it is `busy`. A test that looks for a late write needs that.
    """

    def __init__(self, client, *, busy=False):
        import tensorflow as tf

        from psclient.tests.sleeping import sleep

        self._client = client
        self.arrivals, self.spins, self._opened = (counter(client) for _ in range(3))

        @tf.function
        def wait():
            self.arrivals.assign_add(1)
            while self._opened == 0:
                with tf.control_dependencies([] if busy else [sleep(0.01)]):
                    self.spins.assign_add(1)
            return worker_index()

        self.wait = wait

    def occupy(self, workers=1):
        """Returns the values of closures that are now holding so many workers."""
        values = []
        for _ in range(workers):
            before = self.arrivals.numpy()
            values.append(self._client.schedule(self.wait))
            until(lambda before=before: self.arrivals.numpy() > before)
        return values

    def open(self):
        self._opened.assign(1)


@contextlib.contextmanager
def queued_together(client):
    """Dispatches nothing until the end of the block, so that what it schedules can be fused."""
    with client._queue.barrier.paused():
        yield


@contextlib.contextmanager
def call_sizes(client):
    """Collects how many closures each call had."""
    queue, sizes = client._queue, []
    report = queue.dispatcher.report
    queue.dispatcher.report = lambda call, outcome: (sizes.append(len(call)), report(call, outcome))
    try:
        yield sizes
    finally:
        del queue.dispatcher.report


def warm_up(client, fn, args=()):
    """Runs `fn` until it is known to be short enough to fuse. Returns how often that took."""
    from psclient.values.remote_value import closure_of

    for count in range(1, 500):
        value = client.schedule(fn, args)
        value.fetch(LIMIT)
        if closure_of(value).stats.seconds < 0.02:
            return count
    raise AssertionError("it never ran quickly")
