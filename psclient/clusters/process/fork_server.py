"""The parent process of the tasks on one machine.

It imports TensorFlow once and forks each task, which therefore starts in milliseconds and shares
most of its memory. It ends them all when its owner goes away, however that happens. It has one
thread, so that forking is safe, and needs nothing but the standard library.
"""

from __future__ import annotations

import contextlib
import fcntl
import importlib
import os
import pkgutil
import signal
import sys
import traceback
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NoReturn

from psclient.clusters.process.fork_client import ending
from psclient.clusters.process.messages import Order, Report
from psclient.clusters.process.task_pipe import Post

_POLL_SECONDS = 0.1
_LONGEST_LINE = 1 << 16


class Child:
    """One task's process, its line, the pipes of its output, and the end of its leash."""

    def __init__(self, pid: int, line: Connection, pipes: dict[int, str], leash: int) -> None:
        self._leash = leash
        self.pid = pid
        self.line = line
        self._pipes = pipes
        self._unfinished = dict.fromkeys(pipes, b"")

    @property
    def sources(self) -> list[Any]:
        return [*self._pipes, *([] if self.line.closed else [self.line])]

    def read(self, source: Any) -> list[tuple[str, Any]]:
        if source is self.line:
            try:
                return [self.line.recv()]
            except (EOFError, OSError):
                self.line.close()
                return []
        kind, data = self._pipes[source], os.read(source, _LONGEST_LINE)
        *lines, rest = (self._unfinished[source] + data).split(b"\n")
        if rest and (not data or len(rest) > _LONGEST_LINE):
            lines, rest = [*lines, rest], b""
        self._unfinished[source] = rest
        if not data:
            os.close(source)
            del self._pipes[source]
        return [(kind, line.decode(errors="replace")) for line in lines]

    def close(self) -> None:
        self.line.close()
        for descriptor in (*self._pipes, self._leash):
            os.close(descriptor)

    def has_ended(self) -> bool:
        return bool(os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))

    def kill(self) -> int:
        """Ends it and whatever it started, and returns its status. It may be frozen."""
        os.kill(self.pid, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


class Parent:
    """Obeys the commands that arrive on `line`: a method's name, a ticket, and its arguments."""

    def __init__(self, line: Connection, owner: int, host: str) -> None:
        self._line = line
        self._owner = owner
        self._host = host
        self._children: dict[int, Child] = {}

    def serve(self) -> None:
        try:
            # The line alone would not do: a process forked from the owner keeps it open.
            while os.getppid() == self._owner:
                sources = [s for child in self._children.values() for s in child.sources]
                dying = any(child.line.closed for child in self._children.values())
                ready = wait([self._line, *sources], 0.005 if dying else _POLL_SECONDS)
                for ticket, child in list(self._children.items()):
                    self._pass_on(ticket, child, ready)
                    if child.has_ended():
                        self.release(ticket)
                if self._line in ready:
                    command, *args = self._line.recv()
                    getattr(self, command)(*args)
        except (EOFError, ConnectionError):
            pass
        finally:
            for child in self._children.values():
                child.kill()

    def launch(self, ticket: int, order: Order) -> None:
        (ours, theirs), stdout, stderr, leash = Pipe(), os.pipe(), os.pipe(), os.pipe()
        parent, pid = os.getpid(), os.fork()
        pipes = {stdout[0]: "stdout", stderr[0]: "stderr"}
        self._children[ticket] = Child(pid, ours, pipes, leash[1])
        if pid == 0:
            self._line.close()
            for child in self._children.values():
                child.close()
            os.dup2(stdout[1], 1)
            os.dup2(stderr[1], 2)
            _carry_out(order, Post(order.task, self._host, theirs), parent, leash[0])
        theirs.close()
        for descriptor in stdout[1], stderr[1], leash[0]:
            os.close(descriptor)

    def tell(self, ticket: int, message: Any) -> None:
        with contextlib.suppress(KeyError, OSError):
            self._children[ticket].line.send(message)

    def release(self, ticket: int) -> None:
        if child := self._children.pop(ticket, None):
            status = child.kill()
            while ready := wait(child.sources, 0):
                self._pass_on(ticket, child, ready)
            child.close()
            self._line.send(Report(ticket, "exit", ending(status) if status else None))

    def _pass_on(self, ticket: int, child: Child, ready: list[Any]) -> None:
        for source in child.sources:
            for news in child.read(source) if source in ready else ():
                self._line.send(Report(ticket, *news))


def _carry_out(order: Order, post: Post, parent: int, leash: int) -> NoReturn:
    status = 1
    try:
        os.setsid()
        # When the parent's end of the leash closes, as it does even if the parent is killed, the
        # kernel kills this process and all that it has started.
        fcntl.fcntl(leash, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(leash, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(leash, fcntl.F_SETFL, os.O_ASYNC)
        if os.getppid() == parent:  # else it died before that could take effect
            if numpy := sys.modules.get("numpy"):
                numpy.random.seed()  # or every task would draw the same numbers
            pkgutil.resolve_name(order.main)(post, *order.args)
            status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        os._exit(status)  # unloading TensorFlow takes most of a second


if __name__ == "__main__":
    descriptor, owner, host, *preload = sys.argv[1:]
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]  # the working directory, which would come before the shipped modules
    signal.signal(signal.SIGALRM, lambda *_: os.getppid() == int(owner) or os._exit(1))
    signal.setitimer(signal.ITIMER_REAL, 1, 1)  # an import may hang, and must not outlast the owner
    for module in preload:
        importlib.import_module(module)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    Parent(Connection(int(descriptor)), int(owner), host).serve()
    os._exit(0)
