"""The gate in front of the client's own TensorFlow server, which its tasks call.

TensorFlow never ends such a server. While it is connected to no task it needs no gate, and nobody
is admitted.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from psclient.cluster import network
from psclient.cluster.gate.port import SharedPort
from psclient.cluster.gate.task_gate import Gate
from psclient.cluster.spec import Spec, server_addresses, split_address
from psclient.rpc.tensors import CLIENT


class OwnServer:
    """The ports and gates of this process's servers. It has one for each address that it has had.

    Attributes:
        disconnecting: The thread that last dropped every task. A new connection waits for it.
    """

    def __init__(self) -> None:
        self.disconnecting: threading.Thread | None = None
        self._ports: dict[int, SharedPort] = {}
        self._gates: dict[int, Gate] = {}

    @contextlib.contextmanager
    def guarded(self, address: str) -> Iterator[None]:
        """Puts a gate before the server that TensorFlow starts in the block, unless there is one.

        If the block fails, TensorFlow keeps listening, and nobody is admitted.
        """
        host, number = split_address(address)
        if number not in self._ports:
            self._ports[number] = network.claim_port("The client", host, number)
        with self._ports[number].offered():
            yield
        self._open_gate(number)

    def adopt(self, connected: Spec) -> None:
        """Puts a gate before the server of a strategy that the user has made, if it has none.

        That server has been open until now, so connections from outside the cluster are cut.
        """
        if CLIENT.job not in connected:
            return
        host, number = split_address(connected[CLIENT.job][0])
        if was_open := number not in self._ports:
            self._ports[number] = network.claim_port("The client", host, number, adopt=True)
        self._open_gate(number)
        if was_open:
            machines = map(network.machine, server_addresses(connected).values())
            network.shut_connections_at(number, unless_from=set().union(*machines))

    def close_gates(self) -> None:
        """Ends the gates, until TensorFlow is next connected."""
        while self._gates:
            self._gates.popitem()[1].close()

    def _open_gate(self, number: int) -> None:
        if number not in self._gates:
            self._gates[number] = Gate(self._ports[number], restart=True)
