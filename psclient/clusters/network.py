"""Socket helpers: keeping a server on loopback, cutting connections, and finding our address."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import psutil

from psclient.clusters.spec import split_address

_OPEN_VARIABLE = "PSCLIENT_LISTEN_OPENLY"


def is_loopback(address: str) -> bool:
    """Returns whether the host of "host:port" is a loopback address or "localhost"."""
    host, _ = split_address(address)
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_can_confine(env: Mapping[str, str] = os.environ) -> None:
    """Raises unless a listener can be kept on loopback, or the user allows an open one.

    Call it before a server is made, because TensorFlow opens the port at once.
    """
    if (problem := _why_unconfined()) and env.get(_OPEN_VARIABLE) != "1":
        raise PermissionError(
            f"psclient cannot keep a server on this machine's loopback address, because {problem}. "
            "A TensorFlow server listens on every interface, and runs anyone's code. "
            "Use Linux 5.7 or later, or give the process CAP_NET_RAW. If a firewall or a private "
            f"network protects this machine, set {_OPEN_VARIABLE}=1 to accept an open port."
        )


def _why_unconfined() -> str | None:
    """Returns why this process cannot bind a socket to the loopback interface, if it cannot."""
    if sys.platform != "linux":
        return "only Linux has SO_BINDTODEVICE"
    with socket.socket() as trial:
        try:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
        except PermissionError:
            return "before Linux 5.7 an ordinary user may not use SO_BINDTODEVICE"
        except OSError as error:
            return f"this system refuses SO_BINDTODEVICE ({error.strerror})"
    return None


def confine_to_loopback(port: int) -> None:
    """Makes this process's listener on `port` accept connections from this machine only.

    TensorFlow listens on every interface whatever address it is given, and has no authentication.
    This does nothing where that cannot be changed and the user accepts it.
    """
    if _why_unconfined():
        return check_can_confine()
    for connection in psutil.Process().net_connections("tcp"):
        if connection.status == psutil.CONN_LISTEN and connection.laddr.port == port:
            with socket.socket(fileno=os.dup(connection.fd)) as listener:
                # Only root may bind it a second time, even to the same interface.
                if not listener.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16):
                    listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")


def shut_connections_to(address: str) -> None:
    """Shuts down this process's connections to `address`, so that calls that wait on them fail."""
    with contextlib.suppress(OSError):  # a name that no longer resolves
        found = socket.getaddrinfo(*split_address(address), type=socket.SOCK_STREAM)
        peers = {_endpoint(peer) for *_, peer in found}
        for connection in psutil.Process().net_connections("tcp"):
            if connection.raddr and _endpoint(connection.raddr) in peers:
                _shut_if_connected(connection.fd, peers)


def _shut_if_connected(descriptor: int, peers: set[tuple[str, int]]) -> None:
    # The descriptor may have been closed, and its number reused, since it was listed.
    with contextlib.suppress(OSError), socket.fromfd(descriptor, socket.AF_INET6, 0) as duplicate:
        if _endpoint(duplicate.getpeername()) in peers:
            duplicate.shutdown(socket.SHUT_RDWR)


def _endpoint(peer: Sequence[Any]) -> tuple[str, int]:
    return str(peer[0]).removeprefix("::ffff:"), peer[1]


def own_address_towards(address: str) -> str:
    """Returns this machine's own address on the route to `address`. It sends no packet."""
    family, kind, _, _, peer = socket.getaddrinfo(*split_address(address), type=socket.SOCK_DGRAM)[
        0
    ]
    with socket.socket(family, kind) as probe:
        probe.connect(peer)
        return probe.getsockname()[0]
