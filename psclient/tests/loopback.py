"""Keeping a plain TensorFlow server, which listens on every interface, off the network."""

from __future__ import annotations

import os
import socket

import psutil


def confine_to_loopback(port: int) -> None:
    """Makes this process's listener on `port` accept connections from this machine only."""
    for found in psutil.Process().net_connections("tcp"):
        if found.status == psutil.CONN_LISTEN and found.laddr.port == port:
            with socket.socket(fileno=os.dup(found.fd)) as listener:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
