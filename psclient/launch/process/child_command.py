"""Running the `psclient` command in a child process, which never outlives its parent."""

from __future__ import annotations

import ctypes
import json
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence

from absl import logging

from psclient import background
from psclient.cluster.spec import Task
from psclient.launch.process.fork_client import TASK_ENVIRONMENT
from psclient.launch.process.python_path import hide_own_python_from_children
from psclient.termination import describe_exit

_PR_SET_PDEATHSIG = 1
_LONGEST_PAUSE_SECONDS = 30.0
_STEADY_SECONDS = 60.0  # a process that has lasted this long is replaced with no pause


class ChildCommand:
    """The process of one task. It starts at once, and finds the modules that this process finds.

    Args:
        arguments: What follows `psclient` on its command line.
        env: Environment variables to set, in addition to those of this process.
        restart: Whether a process that ends by itself is replaced.
    """

    def __init__(
        self, task: Task, arguments: Sequence[str], env: Mapping[str, str], *, restart: bool
    ) -> None:
        self._task = task
        self._command = [sys.executable, "-m", __name__, str(os.getpid()), *arguments]
        self._env = {**TASK_ENVIRONMENT, **os.environ, **env}
        path = [*map(os.path.abspath, sys.path), env.get("PYTHONPATH")]
        self._env["PYTHONPATH"] = os.pathsep.join(filter(None, path))
        self._restart = restart
        self._process: subprocess.Popen[bytes] | None = None
        self._last_signal: int | None = None
        self._status = 1
        self._ended = threading.Event()
        # Linux ends the child with the thread that started it, so one thread starts them all.
        background.thread("child", self._run).start()

    def send_signal(self, number: int) -> None:
        """Signals the process, which is then not replaced. A signal handler may call this."""
        self._last_signal = number
        if process := self._process:
            process.send_signal(number)

    def wait(self) -> int:
        """Waits until the last process has ended, and returns its status as a shell would."""
        self._ended.wait()
        return self._status if self._status >= 0 else 128 - self._status

    def kill(self) -> None:
        """Ends the process, and waits until it has gone."""
        self.send_signal(signal.SIGKILL)
        self.wait()

    def _run(self) -> None:
        pause = 0.0
        try:
            while not self._last_signal:
                began = time.monotonic()
                self._process = subprocess.Popen(self._command, env=self._env)
                if self._last_signal:  # it came while the process was being made
                    self._process.send_signal(self._last_signal)
                self._status = self._process.wait()
                if self._last_signal or not self._restart:
                    return
                logging.warning(
                    "%s %s, and is started again.", self._task, describe_exit(self._status)
                )
                pause = 0.0 if time.monotonic() > began + _STEADY_SECONDS else pause
                due = time.monotonic() + pause
                while time.monotonic() < due and not self._last_signal:
                    time.sleep(0.1)
                pause = min(2 * pause + 0.5, _LONGEST_PAUSE_SECONDS)
        finally:
            self._ended.set()


def start_server(task: Task, address: str, env: Mapping[str, str]) -> ChildCommand:
    """Starts a worker or ps, which is replaced at the same address whenever it dies."""
    cluster = json.dumps({task.job: {task.index: address}})
    arguments = "serve", "--cluster", cluster, "--job", task.job, "--index", str(task.index)
    return ChildCommand(task, arguments, env, restart=True)


if __name__ == "__main__":
    if prctl := getattr(ctypes.CDLL(None), "prctl", None):
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != int(sys.argv.pop(1)):
        sys.exit("The parent of this task has ended.")
    hide_own_python_from_children()
    runpy.run_module("psclient", run_name="__main__")
