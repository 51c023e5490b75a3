"""`Lobby`, where connections wait until they have shown a token. None of them holds up another."""

from __future__ import annotations

import contextlib
import errno
import resource
import selectors
import socket
import time
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

MOST_BYTES = 64 << 10
"""A caller that has sent so much and is still not admitted is refused."""

WAIT_SECONDS = 10.0
"""A caller that is not admitted within this time is dropped."""

_MOST_CALLERS = 2048  # a further one takes the place of the one that has waited longest
_TICK_SECONDS = 0.5
_ACCEPTS_AT_ONCE = 16


class Refusal(Exception):
    """A caller is not admitted. `answer` is the last that it is sent."""

    def __init__(self, answer: bytes = b"") -> None:
        self.answer = answer


class Check(Protocol):
    """The examination of one caller. It sees only bytes, so it is tested without sockets."""

    @property
    def passed(self) -> bool: ...

    def feed(self, data: bytes) -> bytes:
        """Takes the caller's next bytes, and returns what to send it, or raises `Refusal`."""


_Check = TypeVar("_Check", bound=Check)


class _Caller(Generic[_Check]):
    """A connection's check, which is `None` once it has been refused, and its time limit."""

    def __init__(self, check: _Check, drop_at: float) -> None:
        self.check: _Check | None = check
        self.drop_at = drop_at
        self.received = 0


class Lobby(Generic[_Check]):
    """Accepts a listener's connections, and examines them all in the thread that calls `poll`.

    Args:
        make_check: Returns the check for a new connection.
    """

    def __init__(
        self, listener: socket.socket, make_check: Callable[[socket.socket], _Check]
    ) -> None:
        listener.setblocking(False)
        self._listener = listener
        self._make_check = make_check
        self._callers: dict[socket.socket, _Caller[_Check]] = {}  # the oldest first
        self._capacity = min(_MOST_CALLERS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        self._clock, self._ticked_at = 0.0, time.monotonic()

    def wait(self) -> None:
        """Waits until `poll` has something to do, or for half a second."""
        self._selector.select(_TICK_SECONDS)

    def poll(self) -> list[tuple[socket.socket, _Check]]:
        """Reads what has come, and hands over the connections that have passed their checks."""
        now = time.monotonic()
        # Time for which this process was paused is not the callers' fault.
        self._clock += min(now - self._ticked_at, 2 * _TICK_SECONDS)
        self._ticked_at = now
        ready = [key.fileobj for key, _ in self._selector.select(0)]
        admitted = [
            (connection, check)
            for connection in ready
            if isinstance(connection, socket.socket) and connection in self._callers
            if (check := self._read(connection))
        ]
        if self._listener in ready:
            self._accept()
        while self._callers:
            oldest, caller = next(iter(self._callers.items()))
            if caller.drop_at > self._clock and len(self._callers) <= self._capacity:
                break
            self._release(oldest).close()
        return admitted

    def close(self) -> None:
        """Drops the callers that are still waiting. The listener stays open."""
        for connection in list(self._callers):
            self._release(connection).close()
        self._selector.close()

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_AT_ONCE):
            try:
                connection, _ = self._listener.accept()
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    time.sleep(0.01)  # the listener stays ready
                return
            try:
                connection.setblocking(False)
                check = self._make_check(connection)
                self._selector.register(connection, selectors.EVENT_READ)
            except OSError:  # it has gone already
                connection.close()
            else:
                self._callers[connection] = _Caller(check, self._clock + WAIT_SECONDS)

    def _read(self, connection: socket.socket) -> _Check | None:
        """Reads from one caller, and returns its check if it has passed."""
        caller = self._callers[connection]
        try:
            caller.received += len(data := connection.recv(MOST_BYTES))
            if not data or caller.received > 2 * MOST_BYTES:
                raise ConnectionError
            # What follows a refusal is read too, since closing on unread bytes loses the answer.
            if check := caller.check:
                connection.sendall(check.feed(data))
                if check.passed:
                    self._release(connection)
                    return check
        except Refusal as refusal:
            caller.check = None
            with contextlib.suppress(OSError):
                connection.sendall(refusal.answer)
                connection.shutdown(socket.SHUT_WR)
        except OSError:
            self._release(connection).close()
        return None

    def _release(self, connection: socket.socket) -> socket.socket:
        self._selector.unregister(connection)
        del self._callers[connection]
        return connection
