"""The parent process of a `LocalCluster`'s servers.

It imports TensorFlow once and forks each server, which therefore starts in milliseconds and shares
most of its memory. It ends them all when its owner goes away, however that happens.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import traceback
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn

import portpicker

from psclient.clusters.server import start_server
from psclient.clusters.spec import Task

_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.1
_PORT_TRIES = 3


class Nursery:
    """Obeys the commands that arrive on `line`: a method's name, and its arguments."""

    def __init__(self, line: Connection, owner: int, restart: bool) -> None:
        self._line = line
        self._owner = owner
        self._restart = restart
        self._addresses: dict[Task, str] = {}
        self._pids: dict[Task, int] = {}  # of those that are running

    def serve(self) -> None:
        try:
            # The line alone would not do: a process forked from the owner keeps it open.
            while os.getppid() == self._owner:
                asked = self._line.poll(_POLL_SECONDS)
                self._tend()
                if asked:
                    self._answer(*self._line.recv())
        except (EOFError, ConnectionError):
            pass
        finally:
            for task in list(self._addresses):
                self.stop(task)

    def _tend(self) -> None:
        """Buries the servers that have died, and restarts them if that is wanted."""
        for task, pid in list(self._pids.items()):
            if os.waitpid(pid, os.WNOHANG)[0]:
                del self._pids[task]
        for task in self._addresses.keys() - self._pids if self._restart else ():
            with contextlib.suppress(OSError, RuntimeError):  # the next round tries again
                self.start(task)

    def _answer(self, ticket: int, command: str, *args: object) -> None:
        try:
            reply = getattr(self, command)(*args)
        except (OSError, RuntimeError) as error:
            reply = error
        self._line.send((ticket, reply))

    def start(self, task: Task) -> None:
        """Returns once the task is serving: at its old address, if it has one that is free."""
        if task in self._pids:
            return
        address = self._addresses.get(task)
        for _ in range(_PORT_TRIES):  # somebody else may take a port between picking and binding
            problem = self._fork(task, address or f"127.0.0.1:{portpicker.pick_unused_port()}")
            if not problem:
                return
            address = None
        raise RuntimeError(f"{task} did not start: {problem}")

    def stop(self, task: Task) -> None:
        del self._addresses[task]
        self._kill(task)

    def replace(self, task: Task) -> None:
        if task in self._addresses:
            self._kill(task)
            self.start(task)

    def _kill(self, task: Task) -> None:
        if pid := self._pids.pop(task, None):
            os.kill(pid, signal.SIGKILL)  # a server holds nothing to save, and may be frozen
            os.waitpid(pid, 0)

    def addresses(self) -> dict[Task, str]:
        return self._addresses

    def pid(self, task: Task) -> int:
        if task not in self._pids:
            raise RuntimeError(f"{task} has died, and has not been restarted.")
        return self._pids[task]

    def _fork(self, task: Task, address: str) -> str | None:
        """Returns what went wrong, if anything did."""
        ours, theirs = Pipe()
        nursery = os.getpid()
        pid = os.fork()
        if pid == 0:
            self._line.close()
            _be_server(task, address, nursery, theirs)
        theirs.close()
        with ours:
            try:
                problem = ours.recv()
            except EOFError:
                problem = "its process died"
        if problem:
            os.waitpid(pid, 0)
        else:
            self._addresses[task], self._pids[task] = address, pid
        return problem


def _be_server(task: Task, address: str, nursery: int, verdict: Connection) -> NoReturn:
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() == nursery:  # else it died before the line above could take effect
            if task.job == "ps":
                os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
            server = start_server(task, address)
            verdict.send(None)
            server.join()
    except Exception:
        verdict.send(traceback.format_exc())
    finally:
        os._exit(1)


if __name__ == "__main__":
    descriptor, owner, restart = map(int, sys.argv[1:])
    Nursery(Connection(descriptor), owner, bool(restart)).serve()
    os._exit(0)  # unloading TensorFlow takes most of a second, and `close` waits for it
