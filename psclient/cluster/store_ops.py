"""The `PyFunc` ops by which graphs reach the store, and a ps's side of its gate.

On a worker, each op takes a *link's description* first, which says who is calling and where the ps
tasks are. So a worker needs no setting up, and a call that comes late still names its own writer.
On a ps, an op runs one command in that ps's own store. Checkpoints move their values that way.
"""

from __future__ import annotations

import contextlib
import json
import socket
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from psclient import background, paths
from psclient.cluster.gate import greeting, tokens
from psclient.cluster.python_readers import ERROR_END, ERROR_START
from psclient.cluster.spec import split_address
from psclient.process_state import PROCESS
from psclient.store.link import Link, SocketConnection
from psclient.store.server import StoreServer
from psclient.store.specs import RefusedError, UnreachableError
from psclient.store.store import Errand
from psclient.tfcompat.data import py_funcs

RUN = "psclient-store-run"
"""The token of the op that takes a description, a program and its operands."""
RUN_AND_WAIT = "psclient-store-run-and-wait"
WAIT = "psclient-store-wait"
"""That of the op which takes a description, and waits until all its pushes have been applied."""
CUT = "psclient-store-cut"
"""That of the op which takes a description, and fails whatever waits on that link."""
ASK = "psclient-store-ask"
"""That of the op which takes an owner, a command, the shape of its result, and its arrays."""

UNREACHABLE_TEXT = "The parameter store is out of reach."
"""An error that has this text comes from a lost task or connection."""

_KEPT_LINKS = 8  # so many stay although they have failed, so that a late call fails too
_SWEEP_SECONDS = 10.0

_links: dict[bytes, Link] = {}  # by description, the oldest first
_lock = threading.Lock()


def open_file(address: str, mode: str) -> Any:
    """Opens a data file of a checkpoint. Only a URL needs pyarrow, which is large."""
    if not paths.is_url(address):
        return open(address, mode)
    from psclient import file_systems

    return (file_systems.open_to_read if mode == "rb" else file_systems.open_to_write)(address)


def describe_link(owner: str, writer: str, addresses: Mapping[int, str], timeout: float) -> bytes:
    """Returns a link's description. `timeout` is how long a ps may take to admit it."""
    return json.dumps([owner, writer, [*addresses.items()], timeout]).encode()


def connect(address: str, timeouts: tuple[float, float | None]) -> SocketConnection:
    """Returns a connection to the store behind the gate at `address`."""
    return SocketConnection(*split_address(address), greeting.to_store(tokens.proofs()), timeouts)


def enable_steps() -> None:
    """Lets graphs that run in this process pull and push."""
    functions: dict[str, Any] = {RUN: _run, RUN_AND_WAIT: _run_and_wait, WAIT: _wait, CUT: _cut}
    for token, function in functions.items():
        py_funcs.register(token, function)


def enable_commands() -> None:
    """Lets graphs that run in this process use its own stores, and those stores use files."""
    PROCESS.part(StoreServer).opener = open_file
    py_funcs.register(ASK, _ask)


def open_store(errand: Errand) -> socket.socket:
    """Starts to serve this process's stores. Its gate sends callers down the returned socket."""
    enable_commands()
    PROCESS.part(StoreServer).errand = errand
    ours, gates = socket.socketpair(type=socket.SOCK_SEQPACKET)
    background.thread("store", _take_callers, ours).start()
    return gates


def _take_callers(gate: socket.socket) -> None:
    server = PROCESS.part(StoreServer)
    gate.settimeout(_SWEEP_SECONDS)
    while True:
        with background.reporting_errors(), contextlib.suppress(TimeoutError):
            server.free_abandoned()
            message, descriptors, *_ = socket.recv_fds(gate, 1, 1)
            if not message:
                return gate.close()
            for descriptor in descriptors:
                caller = socket.socket(fileno=descriptor)
                background.thread("store-session", server.serve, caller).start()


def _link(description: bytes) -> Link:
    if link := _links.get(description):
        return link
    owner, writer, places, timeout = json.loads(description)
    addresses = dict(places)
    link = Link(
        lambda i: connect(addresses[i], (timeout, None)), {"owner": owner, "writer": writer}
    )
    with _lock:
        link = _links.setdefault(description, link)
        old = [_links.pop(key) for key in [*_links][:-_KEPT_LINKS] if not _links[key].is_usable()]
    for each in old:
        each.close()
    return link


@contextlib.contextmanager
def _for_tensorflow() -> Iterator[None]:
    """Marks the text of an error, so that the client can take it out of TensorFlow's message."""
    try:
        yield
    except UnreachableError as error:
        raise RuntimeError(f"{ERROR_START}{UNREACHABLE_TEXT} {error}{ERROR_END}") from None
    except RefusedError as error:
        raise ValueError(f"{ERROR_START}{error}{ERROR_END}") from None


def _run(description: bytes, program: bytes, *operands: np.ndarray) -> list[np.ndarray]:
    with _for_tensorflow():
        return _link(description).run(program, operands)


def _run_and_wait(description: bytes, program: bytes, *operands: np.ndarray) -> list[np.ndarray]:
    return _run(description, program, *operands) + _wait(description)


def _wait(description: bytes) -> list[np.ndarray]:
    with _for_tensorflow():
        _link(description).sync()
    return []


def _cut(description: bytes) -> list[np.ndarray]:
    _link(description).close()
    return []


def _ask(owner: bytes, text: bytes, shape: Any = (), *arrays: np.ndarray) -> list[np.ndarray]:
    with _for_tensorflow():
        found = PROCESS.part(StoreServer).store_of(owner.decode()).ask(text, arrays)
    return [array.reshape(shape) for array in found]
