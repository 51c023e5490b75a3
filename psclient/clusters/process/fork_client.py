"""The owner's end of a nursery: the process that forks and watches the tasks on one machine."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Pipe
from typing import Any

from psclient.clusters.process.messages import Report

_CLOSING_SECONDS = 2.0
_DEFAULTS = {
    "PYTHONUNBUFFERED": "1",
    "TF_CPP_MIN_LOG_LEVEL": "3",  # a closure's error reaches the client; once is enough
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",  # tasks on one machine may share its GPUs
}


class Nursery:
    """Starts `parent.py`, and passes on what it reports. It ends with this process, if not before.

    Args:
        host: The name by which other machines reach this one.
        path: Where it finds modules, psclient among them.
    """

    def __init__(
        self,
        deliver: Callable[[Report], None],
        host: str,
        preload: Sequence[str],
        env: Mapping[str, str],
        path: Sequence[str],
        cwd: str | None = None,
        python: str = sys.executable,
    ) -> None:
        self._deliver = deliver
        self._sending = threading.Lock()
        self._line, far_end = Pipe()
        inherited = {name: text for name, text in os.environ.items() if name != "TF_CONFIG"}
        env = {**_DEFAULTS, **inherited, **env}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [*path, env.get("PYTHONPATH")]))
        arguments = far_end.fileno(), os.getpid(), host, *preload
        with far_end:
            self._process = subprocess.Popen(
                [python, "-m", "psclient.clusters.process.fork_server", *map(str, arguments)],
                pass_fds=[far_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                cwd=cwd,
                env=env,
                start_new_session=True,  # Ctrl-C is for the program, which may want to carry on
            )
        self._echo = _thread(self._pass_on_output)
        self._listener = _thread(self._pass_on_reports)

    def send(self, command: str, ticket: int, *args: Any) -> None:
        """Calls a method of `Parent`, and does not wait for it."""
        with self._sending, contextlib.suppress(OSError):  # its death is reported
            self._line.send((command, ticket, *args))

    def close(self) -> None:
        """Returns when every process is gone."""
        # Unlike closing, this reaches the nursery even if a fork of this process shares the line.
        with socket.socket(fileno=os.dup(self._line.fileno())) as line:
            line.shutdown(socket.SHUT_WR)
        self._listener.join(_CLOSING_SECONDS)
        self._process.kill()  # it may still be importing, and deaf to us. Its tasks die with it.
        self._listener.join()
        self._line.close()

    def _pass_on_output(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            for line in output:
                self._deliver(Report(None, "boot", line.rstrip("\n")))

    def _pass_on_reports(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._deliver(self._line.recv())
        status = self._process.wait()
        self._echo.join(1)
        self._deliver(Report(None, "exit", f"lost its parent process, which {ending(status)}"))


def ending(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


def _thread(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name="psclient-nursery", daemon=True)
    thread.start()
    return thread
