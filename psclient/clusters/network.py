"""Socket helpers: keeping a server on loopback, cutting connections, and finding our address."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
from collections.abc import Sequence
from typing import Any

import psutil

from psclient.clusters.spec import split_address


def is_loopback(address: str) -> bool:
    """Returns whether the host of "host:port" is a loopback address or "localhost"."""
    host, _ = split_address(address)
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def confine_to_loopback(port: int) -> None:
    """Makes this process's listener on `port` accept connections from this machine only.

    TensorFlow listens on every interface whatever address it is given, and has no authentication.
    This needs Linux.
    """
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
