"""Hosts made of network namespaces, each joined to one switch by a link of 1 Gbit/s."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

_LIMIT = "root tbf rate 1gbit burst 1mb latency 100ms"


class NoNamespacesError(RuntimeError):
    """The hosts cannot be made here. The message says which command failed."""


@dataclass(frozen=True)
class Host:
    """An address, and the words to put before a command so that it runs there."""

    address: str = "127.0.0.1"
    prefix: tuple[str, ...] = ()


@contextlib.contextmanager
def limited_hosts(count: int) -> Iterator[list[Host]]:
    """Makes hosts that reach only each other, and removes them at the end of the block."""
    switch, *names = (f"psclient-bench-{os.getpid()}-{i}" for i in range(count + 1))
    with contextlib.ExitStack() as cleanup:
        for name in (switch, *names):
            _run(f"ip netns add {name}")
            cleanup.callback(_run, f"ip netns delete {name}")
        _run(f"ip -n {switch} link add name hub up type bridge")
        hosts = []
        for number, name in enumerate(names, 1):
            host, port = Host(f"10.77.0.{number}", ("ip", "netns", "exec", name)), f"port{number}"
            peer = f"peer name eth0 netns {name}"
            _run(f"ip -n {switch} link add name {port} master hub up type veth {peer}")
            _run(f"ip -n {name} address add {host.address}/24 dev eth0")
            _run(f"ip -n {name} link set eth0 up")
            _run(f"ip -n {name} link set lo up")
            # A limit holds only for what a device sends, so each end of the link has one.
            _run(f"tc -n {name} qdisc add dev eth0 {_LIMIT}")
            _run(f"tc -n {switch} qdisc add dev {port} {_LIMIT}")
            hosts.append(host)
        yield hosts


def _run(command: str) -> None:
    try:
        done = subprocess.run(command.split(), capture_output=True, text=True)
    except OSError as error:
        raise NoNamespacesError(f"`{command}` failed: {error.strerror}") from error
    if done.returncode:
        raise NoNamespacesError(f"`{command}` failed: {done.stderr.strip()}")
