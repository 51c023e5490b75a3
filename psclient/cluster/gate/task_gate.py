"""`Gate`, by which a task starts the process that guards its port."""

from __future__ import annotations

import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from pathlib import Path

from psclient import background
from psclient.cluster.gate import process, tokens
from psclient.cluster.gate.port import SharedPort

# Without `site` and the user's modules, it starts in a moment and stays small.
_PROGRAM = (
    "import sys; sys.path.append(sys.argv[1]); import psclient.cluster.gate.process as p; p.main()"
)
_ROOT = Path(__file__).absolute().parents[3]
_RETRY_SECONDS = 1.0
_LOGGER = logging.getLogger(__name__)


class Gate:
    """The process in front of a TensorFlow server that listens on `port`. It ends with this one.

    The constructor returns when the gate admits callers, or raises `OSError`. While there is no
    gate, nobody is admitted.

    Args:
        restart: Whether a gate that is killed is started again.
        store: Where it sends the connection of each caller of the task's store.

    Attributes:
        ended: Gets the gate's exit status, if that ends and is not started again.
    """

    def __init__(
        self, port: SharedPort, *, restart: bool, store: socket.socket | None = None
    ) -> None:
        self.ended: Future[int] = Future()
        self._port = port
        self._restart = restart
        self._lock = threading.Lock()
        callers = store.detach() if store else None
        self._setup = process.Setup(
            os.getpid(), port.route(), port.source_port, tokens.proofs(), callers
        )
        started: Future[None] = Future()
        # Linux ends the gate with the thread that started it.
        background.thread("gate", self._run, started).start()
        started.result()

    def close(self) -> None:
        """Ends the gate and its connections, and waits until it has gone. The port stays shut."""
        with self._lock:
            self._restart = False
            self._process.kill()
        self.ended.result()

    def _run(self, started: Future[None]) -> None:
        # The gate inherits this. It must outlast a signal to the whole group, as the task does.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._process = self._start()
        except Exception as error:
            return started.set_exception(error)
        started.set_result(None)
        while True:
            status = self._process.wait()
            try:
                with self._lock:
                    if not self._restart:
                        return self.ended.set_result(status)
                    self._process = self._start()
            except OSError as error:  # as when memory is short
                _LOGGER.warning("Could not start this process's gate again: %s", error)
                time.sleep(_RETRY_SECONDS)

    def _start(self) -> subprocess.Popen[str]:
        gate = subprocess.Popen(
            [sys.executable, "-S", "-c", _PROGRAM, _ROOT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[fd for fd in (self._setup.listener, self._setup.store) if fd is not None],
            cwd="/",
            env={name: text for name, text in os.environ.items() if name != "PYTHONPATH"},
            text=True,
        )
        assert gate.stdin and gate.stdout
        with gate.stdin, gate.stdout:
            print(json.dumps(self._setup), file=gate.stdin, flush=True)
            if gate.stdout.readline().strip() == process.READY:
                return gate
        raise OSError(
            f"The gate that checks the token at port {self._port.number} did not start. It has "
            f"exited with status {gate.wait()}."
        )
