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
        """Moves bytes for ever."""
        while True:
            ready = self._epoll.poll()
            with self._lock:
                for descriptor, events in ready:
                    if end := self._ends.get(descriptor):
                        try:
                            self._serve(end, events)
                        except BlockingIOError:
                            pass
                        except OSError:
                            self._close(end)

    def _serve(self, end: _End, events: int) -> None:
        if events & select.EPOLLOUT:
            self._set_unsent(end, end.unsent[end.socket.send(end.unsent) :])
        if events & select.EPOLLIN and not end.other.unsent:
            self._move(end, end.other)
        elif events & _BROKEN:
            raise ConnectionError

    def _move(self, source: _End, sink: _End) -> None:
        """Moves what `source` has, and leaves the pipe empty."""
        if not (left := os.splice(source.descriptor, self._pipe_in, _PIPE_BYTES)):
            raise ConnectionError
        try:
            left -= os.splice(self._pipe_out, sink.descriptor, left)
        finally:
            if left:
                self._set_unsent(sink, memoryview(os.read(self._pipe_out, left)))

    def _set_unsent(self, end: _End, unsent: memoryview) -> None:
        end.unsent = unsent or memoryview(b"")  # an empty view would keep its bytes
        for each in end, end.other:
            self._epoll.modify(each.descriptor, each.events)

    def _close(self, end: _End) -> None:
        for each in end, end.other:
            self._epoll.unregister(each.descriptor)
            del self._ends[each.descriptor]
            each.socket.close()
