"""`SharedPort`, a port on which TensorFlow listens and yet gets only the gate's connections.

TensorFlow listens on every interface as soon as a server is made, and has no way to be handed a
socket. But it can be told to share its port (`SO_REUSEPORT`), and Linux lets the first listener of
a port attach a program that picks the listener for each connection. So the gate's listener is there
first, and there is no moment at which a stranger gets to TensorFlow. None of this needs root.

The program knows the gate by its source port, which the task keeps bound. Linux lets only the same
user bind that port too, or listen on the shared one. A filter on TensorFlow's own socket would come
too late, and recent kernels let only root attach one.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import os
import select
import socket
import struct
import time
from collections.abc import Iterator

import psutil

from psclient import environment

_REUSE_VARIABLE = "TF_GRPC_REUSE_PORT"
_BACKLOG = 4096
_BUSY_SECONDS = 1.0  # the gate of a task that has just died may hold the port for a moment
_TRIAL_CONNECTIONS = 32
_SO_ATTACH_REUSEPORT_CBPF = 51

# Classic BPF, as in Linux's Documentation/networking/filter.rst. An instruction is an operation,
# how far to jump if a test is true and if it is false, and a constant. A program returns the number
# of a listener, and those are numbered as they come.
_Program = list[tuple[int, int, int, int]]
_LOAD_WORD, _LOAD_HALF, _LOAD_BYTE, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x28, 0x30, 0x15, 0x06
_IP_HEADER = 2**32 - 0x100000
_PICK_THE_FIRST = [(_RETURN, 0, 0, 0)]


class SharedPort:
    """The sockets that guard one task's port, until the process ends.

    They are plain descriptors that nothing closes, since TensorFlow would then get every caller.

    Args:
        number: The port, or 0 for any that is free.
        loopback_only: Whether other machines get no connection at all. That needs Linux 5.7.
        adopt: Whether TensorFlow listens there already.

    Attributes:
        source_port: The port of 127.0.0.1 from which the gate connects to TensorFlow.
        listener: The descriptor of the gate's listener, from `route` on.

    Raises:
        OSError: The port is in use, or this system cannot share it in this way.
    """

    def __init__(self, number: int, *, loopback_only: bool, adopt: bool = False) -> None:
        check_system()
        self.number = number
        self.listener: int | None = None
        self._loopback_only = loopback_only
        self._adopted = adopt
        self._listeners: list[int] = []
        if adopt:
            self._listeners.append(self._join_server().detach())
        else:
            # It is not known in advance whether gRPC will take IPv6 or IPv4, so both are covered.
            for family in [socket.AF_INET6] * socket.has_dualstack_ipv6() + [socket.AF_INET]:
                listener = _listen(family, self.number, joins=bool(self._listeners))
                self.number = listener.getsockname()[1]
                if self._listeners:
                    _keep_callers_waiting(listener)
                self._listeners.append(listener.detach())
        with socket.socket() as source:
            source.bind(("127.0.0.1", 0))
            source.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            self.source_port: int = source.getsockname()[1]
            source.detach()

    @contextlib.contextmanager
    def offered(self) -> Iterator[None]:
        """Has a TensorFlow server that is made in this block share the port, if none has it yet."""
        with environment.restored(_REUSE_VARIABLE):
            os.environ[_REUSE_VARIABLE] = "true" if self.listener is None else "false"
            yield

    def route(self) -> int:
        """Sends the gate's connections to TensorFlow's newest listener, and returns `listener`."""
        if self.listener is not None:
            return self.listener
        with contextlib.ExitStack() as copies:
            servers = [copies.enter_context(each) for each in self._servers()]
            ours = {fd: copies.enter_context(_copy(fd)) for fd in self._listeners}
            (kept,) = (fd for fd, each in ours.items() if each.family == servers[0].family)
            server, gate = (0, len(servers)) if self._adopted else (len(servers), 0)
            _attach(ours[kept], _pick_by_source(self.source_port, server, gate))
            ours[kept].listen(_BACKLOG)
            for descriptor in ours.keys() - {kept}:
                os.close(descriptor)
            for each in [*servers, ours[kept]] if self._loopback_only else []:
                with contextlib.suppress(PermissionError):  # the token is still needed
                    each.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
        self.listener = kept
        return kept

    def _join_server(self) -> socket.socket:
        """Returns a new listener that shares the port with those which TensorFlow has."""
        for server in self._servers():
            with server:
                server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
                family = server.family
                device = server.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16)
        return _listen(family, self.number, joins=True, device=device)

    def _servers(self) -> list[socket.socket]:
        """Returns a copy of each of TensorFlow's listeners on the port."""
        found = [
            _copy(each.fd)
            for each in psutil.Process().net_connections("tcp")
            if each.status == psutil.CONN_LISTEN and each.laddr.port == self.number
            if each.fd not in self._listeners
        ]
        if not found:
            raise OSError(f"TensorFlow does not listen on port {self.number}.")
        return found


@functools.cache
def check_system() -> None:
    """Raises unless a port's program is obeyed here. A sandbox may take one and ignore it."""
    try:
        with (
            _listen(socket.AF_INET, 0, joins=False, host="127.0.0.1") as first,
            socket.create_server(first.getsockname(), reuse_port=True) as second,
        ):
            for _ in range(_TRIAL_CONNECTIONS):
                socket.create_connection(first.getsockname(), 10).close()
            (poll := select.poll()).register(second, select.POLLIN)
            problem = "it is ignored" if poll.poll(0) else None
    except OSError as error:
        problem = str(error)
    if problem:
        raise PermissionError(
            "psclient cannot check the job's token here, so it starts no server. It needs Linux's "
            f"SO_ATTACH_REUSEPORT_CBPF, which does not work on this system: {problem}."
        )


def _listen(
    family: int, port: int, *, joins: bool, host: str = "", device: bytes = b""
) -> socket.socket:
    """Returns a listener that others may join. The port's first one then gets every connection.

    Unless it `joins` a listener of ours, it must not join a server of this user's. Linux refuses
    that as it binds, since it does not share yet, and as it listens, since it has its own program.
    """
    with contextlib.ExitStack() as unless_done:
        listener = unless_done.enter_context(socket.socket(family))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, joins)
        if family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        if device:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device)
        _bind(listener, host, port)
        if not joins:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            _attach(listener, _PICK_THE_FIRST)
        listener.listen(_BACKLOG)
        _attach(listener, _PICK_THE_FIRST)
        unless_done.pop_all()
    return listener


def _keep_callers_waiting(listener: socket.socket) -> None:
    """Fills the queue of a listener that may be closed, which would reset those that are in it.

    Linux then ignores a caller, which tries again a second later.
    """
    listener.listen(0)
    with socket.socket() as filler:
        filler.settimeout(0.1)
        filler.connect_ex(("127.0.0.1", listener.getsockname()[1]))


def _bind(listener: socket.socket, host: str, port: int) -> None:
    give_up_at = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            return listener.bind((host, port))
        except OSError as error:
            if error.errno != errno.EADDRINUSE or time.monotonic() > give_up_at:
                raise
        time.sleep(0.01)


def _copy(descriptor: int) -> socket.socket:
    return socket.socket(fileno=os.dup(descriptor))


def _pick_by_source(source_port: int, then: int, otherwise: int) -> _Program:
    """Returns the program that picks `then` for a connection from that port of 127.0.0.1."""
    return [
        (_LOAD_BYTE, 0, 0, _IP_HEADER),
        (_JUMP_IF_EQUAL, 0, 5, 0x45),  # IPv4 with no options, so that the offsets hold
        (_LOAD_WORD, 0, 0, _IP_HEADER + 12),
        (_JUMP_IF_EQUAL, 0, 3, 0x7F000001),
        (_LOAD_HALF, 0, 0, _IP_HEADER + 20),
        (_JUMP_IF_EQUAL, 0, 1, source_port),
        (_RETURN, 0, 0, then),
        (_RETURN, 0, 0, otherwise),
    ]


def _attach(listener: socket.socket, program: _Program) -> None:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    description = struct.pack("HP", len(program), ctypes.addressof(code))
    listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, description)
