"""Which interfaces a TensorFlow server answers on, and the address that others reach it at."""

from __future__ import annotations

import ipaddress
import os
import socket

import psutil

from psclient.clusters.spec import split_address


def is_loopback(address: str) -> bool:
    host, _ = split_address(address)
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def confine_to_loopback(port: int) -> None:
    """Makes this process's listener on `port` deaf to other machines. Linux only.

    TensorFlow listens on every interface whatever address it is given, and has no authentication.
    """
    for connection in psutil.Process().net_connections("tcp"):
        if connection.status == psutil.CONN_LISTEN and connection.laddr.port == port:
            with socket.socket(fileno=os.dup(connection.fd)) as listener:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")


def host_towards(address: str) -> str:
    """This machine's own address on the route to `address`. Nothing is sent."""
    family, kind, _, _, peer = socket.getaddrinfo(*split_address(address), type=socket.SOCK_DGRAM)[
        0
    ]
    with socket.socket(family, kind) as probe:
        probe.connect(peer)
        return probe.getsockname()[0]
