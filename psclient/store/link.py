"""`Link`: one caller's connections to the stores of all the ps tasks."""

from __future__ import annotations

import json
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from psclient.store import specs
from psclient.store.frames import Frame, MalformedFrameError, Purpose
from psclient.store.server import Session, StoreServer
from psclient.store.sockets import (
    ACCEPTED,
    discard_on_close,
    has_hung_up,
    receive,
    shut,
    watch_peer,
)
from psclient.store.specs import RefusedError, UnreachableError

_MOST_PROGRAMS = 256
_last_reached: dict[tuple[str, int], tuple[str, int]] = {}  # the numbers of each address


class Connection(Protocol):
    """A way to one store, on which replies come in the order of their requests."""

    def send(self, frame: Frame) -> None: ...

    def receive(self) -> Frame: ...

    def has_ended(self) -> bool:
        """Returns whether the store has hung up."""

    def interrupt(self) -> None:
        """Fails what another thread is doing with it, and all that follows."""

    def close(self) -> None: ...


class LocalConnection:
    """A connection to a store in this process."""

    def __init__(self, server: StoreServer) -> None:
        self._session = Session(server)
        self._replies: list[Frame] = []

    def send(self, frame: Frame) -> None:
        if reply := self._session.answer(frame):
            self._replies.append(reply)

    def receive(self) -> Frame:
        return self._replies.pop(0)

    def has_ended(self) -> bool:
        return False

    def interrupt(self) -> None:
        """Does nothing, since no request waits."""

    def close(self) -> None:
        self._session.close()


class SocketConnection:
    """A connection to the store of a ps, which its first frame makes.

    Args:
        greeting: What the ps's gate is sent first.
        timeouts: The most seconds to wait until it is admitted, and then for each reply.
    """

    def __init__(
        self, host: str, port: int, greeting: bytes, timeouts: tuple[float, float | None]
    ) -> None:
        self._address, self._greeting, self._timeouts = (host, port), greeting, timeouts
        self._socket: socket.socket | None = None
        self._is_interrupted = False

    def send(self, frame: Frame) -> None:
        (self._socket or self._connect()).sendall(frame.buffer)

    def receive(self) -> Frame:
        assert self._socket
        return receive(self._socket)

    def has_ended(self) -> bool:
        assert self._socket
        return has_hung_up(self._socket)

    def interrupt(self) -> None:
        self._is_interrupted = True
        if connected := self._socket:
            shut(connected)

    def close(self) -> None:
        if self._socket:
            self._socket.close()

    def _connect(self) -> socket.socket:
        try:
            made = socket.create_connection(self._address, self._timeouts[0])
        except socket.gaierror:  # a ps that is being preempted may lose its name before its save
            if self._address not in _last_reached:
                raise
            made = socket.create_connection(_last_reached[self._address], self._timeouts[0])
        self._socket, _last_reached[self._address] = made, made.getpeername()[:2]
        watch_peer(made, self._timeouts[0])
        discard_on_close(made)
        made.sendall(self._greeting)
        if self._is_interrupted or made.recv(1) != ACCEPTED:
            raise ConnectionError("it has no store, or has another token")
        made.settimeout(self._timeouts[1])
        return made


class Link:
    """Runs pulls, pushes and commands, one at a time. It connects to each ps when it first must.

    A push has no reply: whatever follows it on its connection comes after it. So once a connection
    has failed, nobody knows which pushes have arrived, and the link refuses all further use.

    Args:
        connect: Returns a new connection to the ps of an index.
        hello: Who is calling, as `Session` reads it.
        quotas: The latest quotas of each dynamic table, if other links share them.
    """

    def __init__(
        self,
        connect: Callable[[int], Connection],
        hello: Mapping[str, Any],
        quotas: dict[int, np.ndarray] | None = None,
    ) -> None:
        self.problem: str | None = None
        self._connect = connect
        self._hello = Frame.of(Purpose.HELLO, json.dumps(hello).encode())
        self._quotas = {} if quotas is None else quotas
        self._connections: dict[int, Connection] = {}
        self._unconfirmed: set[int] = set()  # the tasks whose last frame was a push
        self._programs: dict[bytes, Any] = {}
        self._lock = threading.Lock()

    def run(self, text: bytes, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Runs a program from `specs.encode`, and returns the result of each access of a pull."""
        if not (program := self._programs.get(text)):
            from psclient.store.programs import compile_program

            if len(self._programs) >= _MOST_PROGRAMS:
                self._programs = {}
            program = self._programs[text] = compile_program(specs.decode(text), self._quotas)
        results = program.run(self.exchange, operands)
        if program.needs_sync:  # so that a refusal fails this step and no other
            self.sync()
        return results

    def ask(self, task: int, text: bytes, arrays: Sequence[np.ndarray] = ()) -> list[np.ndarray]:
        """Runs a command on one ps, and returns the bytes of each array of its result."""
        return self.exchange({task: Frame.of(Purpose.ASK, text, arrays)})[0].arrays()

    def sync(self) -> None:
        """Waits until every push has been carried out, and raises the error of any that was not."""
        if self._unconfirmed or self.problem:
            self.exchange(dict.fromkeys(self._unconfirmed.copy(), Frame.of(Purpose.SYNC)))

    def exchange(self, frames: Mapping[int, Frame]) -> list[Frame]:
        """Sends each ps its frame, and then returns the replies to those that have one."""
        with self._lock:
            if self.problem:
                raise UnreachableError(self.problem)
            task, replies = -1, []
            try:
                for task, frame in frames.items():
                    (self._connections.get(task) or self._greet(task)).send(frame)
                    self._unconfirmed.add(task)
                for task, frame in frames.items():
                    if frame.purpose is not Purpose.PUSH:
                        replies.append((task, self._connections[task].receive()))
                        self._unconfirmed.remove(task)
            except BaseException as error:  # after Ctrl-C too, a frame may be half sent
                self.problem = self.problem or f"The store of ps {task} cannot be reached: {error}"
                if isinstance(error, OSError | MalformedFrameError):
                    raise UnreachableError(self.problem) from None
                raise
            return [self._checked(*each) for each in replies]

    def is_usable(self) -> bool:
        """Returns whether nothing has failed, and no ps has hung up since the last request."""
        if not self._lock.acquire(blocking=False):
            return not self.problem
        try:
            return not (self.problem or any(c.has_ended() for c in self._connections.values()))
        finally:
            self._lock.release()

    def close(self) -> None:
        """Fails a request that is waiting, and every later one."""
        self.problem = self.problem or "The connections to the ps tasks have been closed."
        for connection in self._connections.copy().values():
            connection.interrupt()
        with self._lock:
            while self._connections:
                self._connections.popitem()[1].close()

    def _greet(self, task: int) -> Connection:
        connection = self._connections[task] = self._connect(task)
        if self.problem:  # `close` may have missed it
            connection.interrupt()
        connection.send(self._hello)
        self._checked(task, connection.receive())
        return connection

    def _checked(self, task: int, reply: Frame) -> Frame:
        if reply.purpose is Purpose.DONE:
            return reply
        text = reply.text.decode(errors="replace")
        if reply.purpose is Purpose.UNREACHABLE:
            raise UnreachableError(f"The store of ps {task} says: {text}")
        raise RefusedError(text)
