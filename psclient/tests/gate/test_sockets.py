"""The lobby and the relay, on real sockets."""

import contextlib
import random
import socket
import threading

import pytest

from psclient.cluster.gate import greeting, lobby
from psclient.cluster.gate.relay import Relay
from psclient.tests.gate.properties import OWN_SETTINGS, PROOF
from psclient.tests.knocks import PREFACE, grpc_call
from psclient.tests.support import LIMIT, in_background, until


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def listener(cleanup):
    return cleanup.enter_context(socket.create_server(("127.0.0.1", 0), backlog=100))


@pytest.fixture
def call(cleanup, listener):
    def call(data=b""):
        caller = cleanup.enter_context(socket.create_connection(listener.getsockname(), LIMIT))
        caller.sendall(data)
        return caller

    return call


def has_ended(connection):
    connection.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        while connection.recv(1 << 16):
            pass
        return True


def test_silent_callers_hold_up_nobody_and_are_dropped(listener, call, cleanup, monkeypatch):
    monkeypatch.setattr(lobby, "_MOST_CALLERS", 20)
    waiting = lobby.Lobby(listener, lambda _: greeting.Greeting([PROOF], OWN_SETTINGS))
    cleanup.callback(waiting.close)
    monkeypatch.setattr(lobby, "WAIT_SECONDS", 3600)
    silent = [call(PREFACE[:number]) for number in range(50)]
    own = call(grpc_call(PROOF))
    ((admitted, _),) = until(waiting.poll)
    assert cleanup.enter_context(admitted).getpeername() == own.getsockname()
    until(lambda: all(map(has_ended, silent[:30])))
    assert not any(map(has_ended, silent[31:]))

    waiting.close()
    monkeypatch.setattr(lobby, "WAIT_SECONDS", 0.05)
    waiting = lobby.Lobby(listener, lambda _: greeting.Greeting([PROOF], OWN_SETTINGS))
    late = call()
    until(lambda: waiting.poll() or has_ended(late))


def test_a_pause_of_the_gate_does_not_count_against_a_caller(listener, call, cleanup, monkeypatch):
    waiting = lobby.Lobby(listener, lambda _: greeting.Greeting([PROOF], OWN_SETTINGS))
    cleanup.callback(waiting.close)
    caller, now = call(), lobby.time.monotonic
    waiting.wait(), waiting.poll()
    with monkeypatch.context() as patch:
        patch.setattr(lobby.time, "monotonic", lambda: now() + 3600)
        waiting.poll()
    assert not has_ended(caller)


@pytest.fixture(scope="module")
def relay():
    relay = Relay()
    threading.Thread(target=relay.run, daemon=True).start()
    return relay


@pytest.fixture
def joined(relay, listener, call):
    """Returns the far ends of two connections that the relay has joined."""

    def joined(first=b""):
        far, near = zip(*((call(), listener.accept()[0]) for _ in range(2)), strict=True)
        for each in near:
            each.setblocking(False)
        relay.join(*near, first)
        return far

    return joined


def read(connection, count):
    with connection.makefile("rb") as incoming:
        return incoming.read(count)


def test_a_frozen_reader_holds_up_only_its_own_pair_and_then_gets_every_byte(joined):
    (caller, server), (other, other_server) = joined(b"first"), joined()
    data, sent = random.Random(0).randbytes(40 << 20), 0
    caller.settimeout(0.2)
    with pytest.raises(TimeoutError):  # so the relay does not take more than it can pass on
        while sent < len(data):
            sent += caller.send(memoryview(data)[sent:])
    for source, sink in (other, other_server), (other_server, other), (server, caller):
        sink.settimeout(LIMIT)
        sending = in_background(source.sendall, data[: 8 << 20])
        assert read(sink, 8 << 20) == data[: 8 << 20] and not sending.exception(LIMIT)
    in_background(lambda: (caller.sendall(data[sent:]), caller.close()))
    assert read(server, -1) == b"first" + data


def test_a_reset_while_bytes_are_waiting_ends_only_that_pair(joined):
    caller, server = joined()
    caller.settimeout(0.2)
    with pytest.raises(TimeoutError):
        caller.sendall(bytes(40 << 20))
    server.close()
    caller.settimeout(LIMIT)
    with contextlib.suppress(ConnectionResetError):
        assert not caller.recv(1)
    caller, server = joined()
    caller.sendall(b"clean")
    assert read(server, 5) == b"clean"
