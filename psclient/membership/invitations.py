"""Having the gates admit the hosts of the cluster's plain servers, which can show no token.

TensorFlow's tasks all call one another and the client. So each gate of a cluster that has plain
servers is sent an invitation for their hosts. A cluster with none gets no invitation.
"""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from absl import logging

from psclient.cluster import network
from psclient.cluster.gate import greeting, tokens
from psclient.cluster.spec import Spec, Task, join_address, server_addresses, split_address
from psclient.rpc.channel import Channel
from psclient.rpc.tensors import CLIENT
from psclient.timings import TIMINGS

_Result = TypeVar("_Result")


class _Server(NamedTuple):
    task: Task
    address: str


class _Findings(NamedTuple):
    """Whether a server has no gate, and the IP addresses of its machine."""

    is_plain: bool
    machine: frozenset[str]


class _Invitation(NamedTuple):
    """The hosts that a gate admits for as long as the connection is open."""

    connection: socket.socket
    hosts: frozenset[str]

    def end(self) -> None:
        with self.connection, contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)  # a fork may have the connection too

    def is_open(self) -> bool:
        try:
            self.connection.recv(1)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False


class Invitations:
    """The invitations for the tasks that TensorFlow is connected to. They outlast a client."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._found: dict[_Server, _Findings] = {}
        self._sent: dict[_Server, _Invitation] = {}
        self._warned = False

    def update(self, spec: Spec) -> None:
        """Invites the plain servers of `spec`, and no others. A silent task is left as it was."""
        servers = [_Server(*each) for each in server_addresses(spec).items()]
        with self._lock:
            # A worker that restarts leaves the spec meanwhile, and a ps does not.
            asked = [each for each in servers if each.task.job == "ps" or each not in self._found]
            answers = zip(asked, _for_each(_examine, asked), strict=True)
            known = {**self._found, **{server: found for server, found in answers if found}}
            self._found = {server: known[server] for server in servers if server in known}
            wanted = self._wanted(spec)
            for server in self._sent.keys() - wanted.keys():
                self._sent.pop(server).end()
            _for_each(lambda gate: self._invite(gate, wanted[gate]), [*wanted])

    def renew_own(self) -> None:
        """Invites again at the client's own gate, if that has been restarted."""
        with self._lock:
            for server, sent in list(self._sent.items()):
                if server.task == CLIENT:
                    self._invite(server, sent.hosts)

    def _wanted(self, spec: Spec) -> dict[_Server, frozenset[str]]:
        """Returns the hosts that each gate is to admit."""
        plain = {server: found.machine for server, found in self._found.items() if found.is_plain}
        if not plain:
            return {}
        gates = {each: found.machine for each, found in self._found.items() if each not in plain}
        if gates and not self._warned:
            self._warned = True
            logging.warning(
                "%s is a plain server, so the other tasks admit its host without the token. Start "
                "every task with psclient.serve to keep out that host's other users.",
                next(iter(plain)).task,
            )
        here = network.own_machine()
        own_address = join_address("127.0.0.1", split_address(spec[CLIENT.job][0])[1])
        gates[_Server(CLIENT, own_address)] = here
        machines = set(plain.values())
        elsewhere = frozenset[str]().union(*machines - {here})

        def hosts_for(gate: _Server, machine: frozenset[str]) -> frozenset[str]:
            hosts = elsewhere | (machine | network.LOOPBACK if machine in machines else set())
            if here in machines and machine != here:
                with contextlib.suppress(OSError):
                    return hosts | {network.own_address_towards(gate.address)}
            return hosts

        return {gate: hosts_for(gate, machine) for gate, machine in gates.items()}

    def _invite(self, gate: _Server, hosts: frozenset[str]) -> None:
        """Sends an invitation unless it is in force. Only then does it end the earlier one."""
        earlier = self._sent.get(gate)
        if earlier and earlier.hosts == hosts and earlier.is_open():
            return
        with contextlib.suppress(OSError), contextlib.ExitStack() as unless_accepted:
            connection = socket.create_connection(split_address(gate.address), 5 * TIMINGS.probe)
            unless_accepted.enter_context(connection)
            connection.sendall(greeting.invitation(tokens.proofs(), hosts))
            if connection.recv(len(greeting.ACCEPTED)) == greeting.ACCEPTED:
                unless_accepted.pop_all()
                connection.setblocking(False)
                self._sent[gate] = _Invitation(connection, hosts)
                if earlier:
                    earlier.end()


def _examine(server: _Server) -> _Findings | None:
    with Channel(*server, token=tokens.new()) as stranger:  # a gate refuses that even from a guest
        is_plain = stranger.admits(TIMINGS.probe)
    return None if is_plain is None else _Findings(is_plain, network.machine(server.address))


def _for_each(action: Callable[[_Server], _Result], servers: list[_Server]) -> list[_Result]:
    # A pool takes no work once the main thread has ended, though another thread may still train.
    with contextlib.suppress(RuntimeError), ThreadPoolExecutor(64) as pool:
        return [*pool.map(action, servers)]
    return [*map(action, servers)]
