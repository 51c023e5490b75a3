"""What both ends do with the socket between a caller and a store."""

from __future__ import annotations

import contextlib
import select
import socket
import struct

from psclient.store.frames import Frame

ACCEPTED = b"\x06"
"""The first byte from a store. A caller waits for it, so that the gate reads none of its frames."""

# The seconds of silence before the first probe, those between probes, and how many may fail.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 4}


def watch_peer(connection: socket.socket, seconds: float = 0) -> None:
    """Has a connection fail once the other machine has not answered for 30 seconds.

    With `seconds`, it waits that much longer, and also fails if what it sends is not taken.
    """
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        milliseconds = int(min(1000 * (seconds and seconds + 30), 2**31 - 1))
        others = {socket.TCP_NODELAY: 1, socket.TCP_USER_TIMEOUT: milliseconds}
        for option, value in (_KEEPALIVE | others).items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)


def receive(connection: socket.socket) -> Frame:
    """Returns the next frame, or raises `ConnectionError` if the other end has hung up."""

    def fill(buffer: memoryview) -> None:
        while buffer:
            if not (count := connection.recv_into(buffer, 0, socket.MSG_WAITALL)):
                raise ConnectionError("the connection has ended")
            buffer = buffer[count:]

    return Frame.read(fill)


def has_hung_up(connection: socket.socket) -> bool:
    """Returns whether the other end has ended a connection, even if some of its data is unread."""
    (poll := select.poll()).register(connection, select.POLLRDHUP)
    return bool(poll.poll(0))


def discard_on_close(connection: socket.socket) -> None:
    """Keeps the system from sending the rest of a frame after its connection has been closed."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def shut(connection: socket.socket) -> None:
    """Ends a connection that another thread may be waiting on."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
