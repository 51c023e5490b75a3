"""`SharedPort`, a port on which TensorFlow listens and yet gets only the gate's connections.

TensorFlow listens on every interface as soon as a server is made, and has no way to be handed a
socket. But it can be told to share its port (`SO_REUSEPORT`), and Linux lets the first listener of
a port attach a program that picks the listener for each connection. So the gate's listener is there
first, and there is no moment at which a stranger gets to TensorFlow. None of this needs root.

The program knows the gate by its source port, which the task keeps bound. Linux lets only the same
user bind that port too, or listen on the shared one.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import socket
import struct
import time
from collections.abc import Iterator

import psutil

_REUSE_VARIABLE = "TF_GRPC_REUSE_PORT"
_BACKLOG = 4096
_BUSY_SECONDS = 1.0  # the gate of a task that has just died may hold the port for a moment
_SO_ATTACH_FILTER, _SO_ATTACH_REUSEPORT_CBPF = 26, 51

# Classic BPF, as in Linux's Documentation/networking/filter.rst. An instruction is an operation,
# how far to jump if a test is true and if it is false, and a constant.
_Program = list[tuple[int, int, int, int]]
_LOAD_WORD, _LOAD_HALF, _LOAD_BYTE, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x28, 0x30, 0x15, 0x06
_IP_HEADER = 2**32 - 0x100000
_DEVICE_TYPE, _LOOPBACK_TYPE = 2**32 - 0x1000 + 28, 772
_KEEP, _DROP = 2**32 - 1, 0
_PICK_THE_FIRST = [(_RETURN, 0, 0, 0)]


class SharedPort:
    """The listeners of one task's port.

    Args:
        number: The port, or 0 for any that is free.
        loopback_only: Whether other machines get no connection at all.
        adopt: Whether TensorFlow listens there already.

    Attributes:
        source_port: The port of 127.0.0.1 from which the gate connects to TensorFlow.
        listener: The gate's listener.

    Raises:
        OSError: The port is in use, or this system cannot share it in this way.
    """

    def __init__(self, number: int, *, loopback_only: bool, adopt: bool = False) -> None:
        self.number = number
        self._adopted = adopt
        self._listeners: list[socket.socket] = []
        with contextlib.ExitStack() as unless_done:
            self._source = unless_done.enter_context(socket.socket())
            self._source.bind(("127.0.0.1", 0))
            self._source.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            self.source_port: int = self._source.getsockname()[1]
            # It is not known in advance whether gRPC will take IPv6 or IPv4, so both are covered.
            both = [socket.AF_INET6] * socket.has_dualstack_ipv6() + [socket.AF_INET]
            for family in self._restrict_servers()[:1] if adopt else both:
                listener = unless_done.enter_context(socket.socket(family))
                self._listen(listener, loopback_only)
                self._listeners.append(listener)
            unless_done.pop_all()
        self.listener = self._listeners[0]

    @contextlib.contextmanager
    def offered(self) -> Iterator[None]:
        """Has a TensorFlow server that is made in this block share the port."""
        before = os.environ.get(_REUSE_VARIABLE)
        os.environ[_REUSE_VARIABLE] = "true"
        try:
            yield
        finally:
            if before is None:
                del os.environ[_REUSE_VARIABLE]
            else:
                os.environ[_REUSE_VARIABLE] = before
            self._restrict_servers()  # which holds even if the gate's listeners are ever closed

    def route(self) -> None:
        """Sends the gate's connections to the newest of TensorFlow's listeners."""
        if not (families := self._restrict_servers()):
            raise OSError(f"TensorFlow does not listen on port {self.number}.")
        for listener in self._listeners:
            if listener.family == families[-1]:
                self.listener = listener
            else:
                listener.close()
        self._listeners = [self.listener]
        last = families.count(self.listener.family)  # listeners are numbered as they come
        server, gate = (0, last) if self._adopted else (last, 0)
        _attach(self.listener, _SO_ATTACH_REUSEPORT_CBPF, self._if_from_gate(server, gate))

    def close(self) -> None:
        """Frees a port that no server has been made for."""
        for each in self._source, *self._listeners:
            each.close()

    def _listen(self, listener: socket.socket, loopback_only: bool) -> None:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if listener.family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        # The first one must not join another server of this user. Linux refuses that as it binds,
        # since it does not share yet, and as it listens, since it has a program of its own.
        is_first = not (self._listeners or self._adopted)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, not is_first)
        _bind(listener, self.number)
        self.number = listener.getsockname()[1]
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        if is_first:
            _attach(listener, _SO_ATTACH_REUSEPORT_CBPF, _PICK_THE_FIRST)
        if loopback_only:
            tests = [(_LOAD_HALF, _DEVICE_TYPE, _LOOPBACK_TYPE)]
            _attach(listener, _SO_ATTACH_FILTER, _if_all_equal(tests, _KEEP, _DROP))
        listener.listen(_BACKLOG)
        _attach(listener, _SO_ATTACH_REUSEPORT_CBPF, _PICK_THE_FIRST)

    def _restrict_servers(self) -> list[socket.AddressFamily]:
        """Has each of TensorFlow's listeners drop all but the gate. Returns their families."""
        ours, families = {listener.fileno() for listener in self._listeners}, []
        for found in psutil.Process().net_connections("tcp"):
            listens = found.status == psutil.CONN_LISTEN and found.laddr.port == self.number
            if listens and found.fd not in ours:
                with socket.socket(fileno=os.dup(found.fd)) as server:
                    _attach(server, _SO_ATTACH_FILTER, self._if_from_gate(_KEEP, _DROP))
                    server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
                    families.append(server.family)
        return families

    def _if_from_gate(self, then: int, otherwise: int) -> _Program:
        tests = [
            (_LOAD_BYTE, _IP_HEADER, 0x45),  # IPv4 with no options, so that the offsets hold
            (_LOAD_WORD, _IP_HEADER + 12, 0x7F000001),
            (_LOAD_HALF, _IP_HEADER + 20, self.source_port),
        ]
        return _if_all_equal(tests, then, otherwise)


def _bind(listener: socket.socket, port: int) -> None:
    give_up_at = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            return listener.bind(("", port))
        except OSError as error:
            if error.errno != errno.EADDRINUSE or time.monotonic() > give_up_at:
                raise
        time.sleep(0.01)


def _if_all_equal(tests: list[tuple[int, int, int]], then: int, otherwise: int) -> _Program:
    """Returns a program that loads from each offset, and compares what it finds with a value."""
    program: _Program = []
    for number, (load, offset, value) in enumerate(tests, 1):
        to_otherwise = 2 * (len(tests) - number) + 1
        program += [(load, 0, 0, offset), (_JUMP_IF_EQUAL, 0, to_otherwise, value)]
    return [*program, (_RETURN, 0, 0, then), (_RETURN, 0, 0, otherwise)]


def _attach(listener: socket.socket, option: int, program: _Program) -> None:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    try:
        description = struct.pack("HP", len(program), ctypes.addressof(code))
        listener.setsockopt(socket.SOL_SOCKET, option, description)
    except OSError as error:
        raise PermissionError(
            "psclient cannot keep strangers from a TensorFlow server here, so it starts none. This "
            f"system refuses a socket filter ({error.strerror}). Use Linux 4.6 or later, and no "
            "sandbox that lacks such filters."
        ) from None
