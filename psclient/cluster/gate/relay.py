"""`Relay`, which moves the bytes of admitted connections to and from TensorFlow's server."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import socket
import threading

# Linux shrinks all new pipes of a user whose pipes hold 64 MiB, so connections share one.
_PIPE_BYTES = 512 << 10
_EVENTS_AT_ONCE = 16  # Python allocates room for them at each wait
_READABLE = select.EPOLLIN
_BROKEN = select.EPOLLERR | select.EPOLLHUP


class _End:
    """One of two joined sockets. `unsent` is what it could not take yet."""

    other: _End

    def __init__(self, connection: socket.socket, unsent: bytes) -> None:
        self.socket = connection
        self.descriptor = connection.fileno()
        self.unsent = memoryview(unsent)

    @property
    def events(self) -> int:
        """What to wait for. It is not read while the other end is behind, which bounds memory."""
        return (0 if self.other.unsent else select.EPOLLIN) | (
            select.EPOLLOUT if self.unsent else 0
        )


class Relay:
    """Joins pairs of sockets. The kernel moves the bytes, in the one thread that calls `run`.

    A socket whose reader is slow or frozen holds up only its own pair.
    """

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._ends: dict[int, _End] = {}
        self._lock = threading.Lock()
        self._pipe_out, self._pipe_in = os.pipe()
        with contextlib.suppress(OSError):  # a smaller one takes more turns
            fcntl.fcntl(self._pipe_in, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def join(self, caller: socket.socket, server: socket.socket, for_server: bytes) -> None:
        """Takes over two non-blocking sockets, and closes both when either ends."""
        first, second = _End(caller, b""), _End(server, for_server)
        first.other, second.other = second, first
        with self._lock:
            for end in first, second:
                self._ends[end.descriptor] = end
                self._epoll.register(end.descriptor, end.events)

    def run(self) -> None:
        """Moves bytes for ever. Each message of a job passes here, so this is kept short."""
        poll, ends, splice = self._epoll.poll, self._ends, os.splice
        pipe_in, pipe_out = self._pipe_in, self._pipe_out
        ended: list[_End] = []
        while True:
            for descriptor, events in poll(-1, _EVENTS_AT_ONCE):
                if not (end := ends.get(descriptor)):
                    continue
                left = 0
                try:
                    if events == _READABLE or self._flush(end, events):
                        if not (left := splice(descriptor, pipe_in, _PIPE_BYTES)):
                            raise ConnectionError
                        left -= splice(pipe_out, end.other.descriptor, left)
                except BlockingIOError:
                    pass
                except OSError:
                    self._forget(end)
                    ended += end, end.other
                if left:  # the next pair needs an empty pipe
                    self._set_unsent(end.other, memoryview(os.read(pipe_out, left)))
            while ended:  # only now, or a new socket could get a descriptor that has an event left
                ended.pop().socket.close()

    def _flush(self, end: _End, events: int) -> bool:
        """Sends what `end` is owed, if it can take that. Returns whether it is to be read."""
        if events & select.EPOLLOUT:
            self._set_unsent(end, end.unsent[end.socket.send(end.unsent) :])
        if events & _BROKEN and not events & _READABLE:
            raise ConnectionError
        return bool(events & _READABLE)

    def _set_unsent(self, end: _End, unsent: memoryview) -> None:
        end.unsent = unsent or memoryview(b"")  # an empty view would keep its bytes
        with self._lock:
            for each in end, end.other:
                if self._ends.get(each.descriptor) is each:
                    self._epoll.modify(each.descriptor, each.events)

    def _forget(self, end: _End) -> None:
        with self._lock:
            for each in end, end.other:
                self._epoll.unregister(each.descriptor)
                del self._ends[each.descriptor]
