"""How the ranks of a Slurm step find one another, with no shared file and no setting.

Rank 0 listens on the first free one of a few ports that follow from the step's name, and greets
each caller with that name. So steps that share a node never mix. Every other rank calls it, and
keeps the connection open: when that closes, the job is over. A message is one line of JSON.
"""

from __future__ import annotations

import contextlib
import ipaddress
import itertools
import json
import socket
import time
import zlib
from collections.abc import Iterator
from typing import Any

from absl import logging

from psclient.clusters import slurm
from psclient.core.deadline import Deadline

_PORTS = range(20_000, 30_000)  # below those that Linux gives to outgoing connections
_PORT_TRIES = 8
_JOIN_SECONDS = 300.0
_ANSWER_SECONDS = 10.0
_REMINDER_SECONDS = 30.0
_RETRY_SECONDS = 0.5
_LONGEST_MESSAGE_BYTES = 4096


class RankConnection:
    """One end of the connection between rank 0 and another rank.

    Attributes:
        own_host: The address of this end's machine.
        other_host: The address of the other end's machine.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self.own_host = connection.getsockname()[0].removeprefix("::ffff:")
        self.other_host = connection.getpeername()[0].removeprefix("::ffff:")
        self._lines = connection.makefile("rb")

    def send(self, **message: Any) -> None:
        """Sends a message, unless the other end has gone."""
        with contextlib.suppress(OSError):
            self._socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self, timeout: float | None) -> dict[str, Any]:
        """Returns the next message. It is empty if the other end has gone, or is too slow."""
        with contextlib.suppress(OSError, ValueError, RecursionError):
            self._socket.settimeout(timeout)
            if isinstance(
                message := json.loads(self._lines.readline(_LONGEST_MESSAGE_BYTES)), dict
            ):
                return message
        return {}

    def stop_receiving(self) -> None:
        """Makes `receive` return at once from now on. A signal handler may call this."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        self._lines.close()
        self._socket.close()


def gather(
    step: slurm.Step, settings: str, cleanup: contextlib.ExitStack
) -> dict[int, RankConnection]:
    """In rank 0, waits for all the other ranks, and returns their connections by rank.

    Args:
        settings: A short text that each rank must have too.
        cleanup: Closes the connections.
    """
    joined: dict[int, RankConnection] = {}
    differing = []
    deadline, reminder = Deadline(_JOIN_SECONDS), Deadline(_REMINDER_SECONDS)
    with _listen(step) as listener:
        listener.settimeout(_RETRY_SECONDS)
        while missing := [rank for rank in range(1, step.size) if rank not in joined]:
            if deadline.passed():
                raise TimeoutError(
                    f"The ranks {missing} did not join within {_JOIN_SECONDS:g} s. Each must run "
                    "`psclient run`, and be able to reach the node of rank 0."
                )
            if reminder.passed():
                logging.warning("Still waiting for the ranks %s.", missing)
                reminder = Deadline(_REMINDER_SECONDS)
            try:
                caller = RankConnection(cleanup.enter_context(listener.accept()[0]))
            except OSError:
                continue
            cleanup.callback(caller.close)
            caller.send(step=step.name)
            answer = caller.receive(_ANSWER_SECONDS)
            if answer.get("step") != step.name or answer.get("rank") not in missing:
                caller.close()
                continue
            joined[answer["rank"]] = caller
            if answer.get("settings") != settings:
                differing.append(answer["rank"])
    if differing:
        raise ValueError(
            f"The ranks {sorted(differing)} were given another function or other flags than rank "
            "0. Only --env may differ."
        )
    return dict(sorted(joined.items()))


def join(step: slurm.Step, settings: str) -> RankConnection:
    """In any other rank, waits for rank 0, and returns the connection to it."""
    nodes = step.possible_nodes_of_rank_0() if len(step.nodes) > 1 else ["127.0.0.1"]
    deadline = Deadline(_JOIN_SECONDS)
    for attempt in itertools.count():
        # Later nodes and ports are seldom needed, so a rank that is a little early tries few.
        hosts = [*map(slurm.host_of, nodes[: attempt * attempt + 1])]
        for port, host in itertools.product(ports_of(step)[: attempt // 2 + 1], hosts):
            with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
                opened = socket.create_connection((host, port), _ANSWER_SECONDS)
                connection = RankConnection(cleanup.enter_context(opened))
                cleanup.callback(connection.close)
                if connection.receive(_ANSWER_SECONDS).get("step") == step.name:
                    connection.send(step=step.name, rank=step.rank, settings=settings)
                    cleanup.pop_all()
                    return connection
        if deadline.passed():
            break
        time.sleep(_RETRY_SECONDS)
    raise TimeoutError(
        f"Rank 0 did not answer within {_JOIN_SECONDS:g} s on {' or '.join(hosts)}, at any of the "
        f"ports {ports_of(step)}. See its output, and check the firewall."
    )


def hosts_of(connections: dict[int, RankConnection]) -> dict[int, str]:
    """In rank 0, returns the address at which the whole step can reach each rank's machine."""
    # A node's name may resolve to loopback on the node itself, as on Debian.
    remote = {rank: each for rank, each in connections.items() if not _is_loopback(each.other_host)}
    own = next((each.own_host for each in remote.values()), "127.0.0.1")
    return {rank: remote[rank].other_host if rank in remote else own for rank in connections}


def ports_of(step: slurm.Step) -> list[int]:
    """Returns the ports on which rank 0 may listen, in the order in which it tries them."""
    names = (f"{step.name} {number}".encode() for number in range(_PORT_TRIES))
    return [_PORTS[zlib.crc32(name) % len(_PORTS)] for name in names]


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """Gives a port that Linux hands to nobody else meanwhile. A server can still listen there."""
    both = socket.has_dualstack_ipv6()
    with socket.socket(socket.AF_INET6 if both else socket.AF_INET) as bound:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if both:
            bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        bound.bind(("", 0))
        yield bound.getsockname()[1]


def _listen(step: slurm.Step) -> socket.socket:
    both = len(step.nodes) > 1 and socket.has_dualstack_ipv6()
    for port in ports_of(step):
        with contextlib.suppress(OSError):
            return socket.create_server(
                ("" if len(step.nodes) > 1 else "127.0.0.1", port),
                family=socket.AF_INET6 if both else socket.AF_INET,
                backlog=step.size,
                dualstack_ipv6=both,
            )
    raise OSError(f"Rank 0 cannot listen on any of the ports {ports_of(step)}.")


def _is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback
