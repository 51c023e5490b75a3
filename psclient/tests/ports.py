"""The ports on which a job's processes listen, and whether a stranger gets an answer at any."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

from psclient.tests import knocks
from psclient.tests.support import LIMIT

_LISTENING, _ESTABLISHED = "0A", "01"
_LOOPBACK = "0100007F"


def listening(pids):
    """Returns a pid and a gate's source port, or 0, by network and port. It sees every network."""
    found = {}
    for pid in pids:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has ended
            sockets, network = _sockets(pid), os.readlink(f"/proc/{pid}/ns/net")
            for port in {own[1] for state, own, _ in sockets if state == _LISTENING}:
                sources = [
                    peer[1]
                    for state, own, peer in sockets
                    if state == _ESTABLISHED and own[1] == port and not own[0].endswith(_LOOPBACK)
                    if peer[0].endswith(_LOOPBACK)
                ]
                if sources or (network, port) not in found:
                    found[network, port] = pid, max(sources, default=0)
    return found


def open_ports(pids, at_least):
    """Returns the addresses that answer a stranger. The processes must have so many ports."""
    ports = listening(pids)
    assert len(ports) >= at_least, ports
    targets = json.dumps([[pid, port, source] for (_, port), (pid, source) in ports.items()])
    if folder := os.environ.get("PSCLIENT_TEST_KNOCKS"):  # where the test itself is not root
        Path(folder, "ports").write_text(targets)
        return json.loads(Path(folder, "answers").read_text())
    command = [sys.executable, "-S", "-I", knocks.__file__]
    return json.loads(subprocess.check_output(command, input=targets, text=True, timeout=LIMIT))


def _sockets(pid):
    links = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.add(os.readlink(descriptor))
    tables = [Path(f"/proc/{pid}/net/{name}") for name in ("tcp", "tcp6")]
    rows = [
        row.split() for each in tables if each.exists() for row in each.read_text().splitlines()
    ]
    return [
        (row[3], _endpoint(row[1]), _endpoint(row[2]))
        for row in rows
        if f"socket:[{row[9]}]" in links
    ]


def _endpoint(text):
    host, port = text.split(":")
    return host, int(port, 16)
