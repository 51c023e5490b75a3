"""A store refuses what is malformed without harm, and frees what nobody owns."""

import contextlib
import random
import signal
import socket
import struct
import weakref

import numpy as np
import pytest

from psclient.store import frames, server, specs
from psclient.store.frames import Purpose
from psclient.store.link import Link, SocketConnection
from psclient.store.sockets import ACCEPTED, receive
from psclient.store.specs import Access, Kind, RefusedError, UnreachableError
from psclient.store.store import command
from psclient.store.table import Table
from psclient.tests.store import properties
from psclient.tests.store.rigs import Rig, look_up, update
from psclient.tests.support import LIMIT, in_background, until


def head(purpose=Purpose.ASK, arrays=0, text=0, total=64, magic=b"PSC3"):
    return struct.pack("<4sIIIQ", magic, purpose, arrays, text, total)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (head(magic=b"\x80\x04\x95\x00"), "not a frame"),
        (head(purpose=99), "not a frame"),
        (head(text=100), "not a frame"),
        (head(total=frames.MOST_BYTES + 64), "the most is 2,147,483,648"),
        (head(text=frames.MOST_TEXT_BYTES + 1, total=1 << 30), "bytes of text"),
        (head(arrays=frames.MOST_ARRAYS + 1, total=1 << 30), "arrays"),
    ],
)
def test_a_malformed_frame_is_refused_at_once_and_ends_only_its_connection(data, message):
    with Rig(1) as rig, rig.dial(0) as caller:
        table = rig.table(3, 1, fill=5)
        assert caller.recv(1) == ACCEPTED
        caller.sendall(data)
        reply = receive(caller)
        assert reply.purpose is Purpose.REFUSED and message in reply.text.decode()
        assert caller.recv(1) == b"" and rig.read(table).tolist() == [[5]] * 3


@pytest.mark.parametrize("purpose", [Purpose.ASK, Purpose.PULL, Purpose.PUSH])
def test_a_frame_whose_sizes_do_not_add_up_is_refused(purpose):
    frame = next(f for f in properties.sample_frames() if f.purpose is purpose and f.arrays())
    frame.buffer[frames.HEAD_BYTES :].view(np.int64)[0] -= 1 << 62
    assert Purpose.REFUSED in properties.check_frames(properties.frames_in(frame.buffer.tobytes()))


def test_changed_frames_do_no_harm():
    samples, chance = properties.sample_frames(), random.Random(0)
    assert {*properties.check_frames(samples)} == {Purpose.DONE}
    refused = 0
    for _ in range(400):
        data = bytearray(b"".join(each.buffer.tobytes() for each in chance.sample(samples[:-2], 3)))
        for _ in range(chance.randrange(1, 12)):
            data[chance.randrange(len(data))] = chance.choice(b"\0\1\x7f\xff-0129[]")
        refused += Purpose.REFUSED in properties.check_frames(properties.frames_in(data))
    assert refused > 20


def test_a_push_that_is_wrong_anywhere_changes_nothing_and_the_next_reply_says_so():
    with Rig(1, sockets=True) as rig:
        table, small = rig.table(4, 1), rig.table(2, 1)
        claimed = small._replace(shape=(4, 1), sizes=[4])
        program = specs.encode([Access(Kind.ADD, table), Access(Kind.ADD_ROWS, claimed)])
        rig.link.run(program, [np.ones(4, "float32"), np.int64([3]), np.float32([1])])
        update(rig.link, table, [0], [1])
        with pytest.raises(RefusedError, match="ads is out of range"):
            rig.link.sync()
        assert not rig.read(table).any() and not rig.read(small).any()


def test_what_is_past_a_limit_is_refused_by_name(monkeypatch):
    with Rig(1, most_bytes=1000) as rig:
        with pytest.raises(RefusedError, match="ads has 4,000 bytes, and this machine has 1,000"):
            rig.table(1000, 1)
        table = rig.table(100, 1)
        monkeypatch.setattr(frames, "MOST_BYTES", 500)
        with pytest.raises(RefusedError, match="the most is 500. Use smaller batches"):
            look_up(rig.link, table, range(100))
        assert look_up(rig.link, table, [99]) == 0


def test_a_closed_connection_does_not_send_the_rest_of_a_frame():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        caller = SocketConnection(*listener.getsockname(), b"", (LIMIT, LIMIT))
        sending = in_background(caller.send, frames.Frame.of(Purpose.ASK, b"", [np.zeros(1000)]))
        with listener.accept()[0] as store:
            store.sendall(ACCEPTED)
            sending.result(LIMIT)
            caller.close()
            with pytest.raises(ConnectionError):
                receive(store)


def has_table(rig, owner):
    return bool(rig.servers[0].store_of(owner).ask(command("has", number=1), [])[0])


def lease_with_table(rig, owner):
    form = {"name": owner, "dtype": "int64", "rows": 1, "width": 1}
    lease = rig.connect(owner, is_lease=True)
    lease.ask(0, command("create", number=1, **form), [np.int64(1)])
    return lease, weakref.ref(rig.servers[0].store_of(owner)._column(1).table)


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_later_owner_frees_the_tables_of_one_that_has_gone(monkeypatch, overlaps):
    with Rig(1, sockets=True) as rig:
        old, table = lease_with_table(rig, "old")
        worker = rig.connect("old")
        worker.ask(0, command("has", number=1))
        if overlaps:
            lease_with_table(rig, "new")
        old.close()
        until(lambda: not rig.servers[0]._tenancies["old"].is_leased)
        assert has_table(rig, "old")  # it may only have lost its connection
        if overlaps:
            monkeypatch.setattr(server, "OVERTAKEN_SECONDS", 0)
            rig.servers[0].free_abandoned()
        else:
            lease_with_table(rig, "new")
        until(lambda: table() is None)
        with pytest.raises(UnreachableError):
            worker.ask(0, command("get", number=1))
        assert has_table(rig, "new")


def test_a_store_that_nobody_comes_back_to_is_freed_and_one_in_use_never(monkeypatch):
    with Rig(1, sockets=True) as rig:
        (_, kept), (lease, left) = (lease_with_table(rig, owner) for owner in ("kept", "left"))
        rig.connect("left").ask(0, command("has", number=1))  # as a worker stays connected
        monkeypatch.setattr(server, "ABANDONED_SECONDS", 0)
        lease.close()
        until(lambda: rig.servers[0].free_abandoned() or left() is None)
        assert kept()


def test_a_worker_can_run_no_command():
    with Rig(1) as rig:
        rig.ask(0, "open_writer", name="worker")
        with pytest.raises(RefusedError, match="only pull and push"):
            rig.connect(writer="worker").ask(0, command("close_writer", name="worker"))


def test_a_signal_leaves_no_table_locked():
    def interrupt(*_):
        raise KeyboardInterrupt

    table = Table("ads", 1 << 20)
    column, values = table.add_column(np.zeros(4)), np.ones(1 << 22)
    before = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        for _ in range(10):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.005)
                while True:
                    with table.lock:
                        column.values.ravel()[:] = values
            assert not table.state["lock"].any()
    finally:
        signal.signal(signal.SIGVTALRM, before)


def test_a_store_that_has_lost_its_name_is_reached_where_it_was(monkeypatch):
    def resolve(host, *args, **options):
        if host == "ps.test" and not (host := names.pop(host, None)):
            raise socket.gaierror("no such name")
        return lookup(host, *args, **options)

    names, lookup = {"ps.test": "127.0.0.1"}, socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for _ in range(2):
            serving = in_background(lambda: server.StoreServer().serve(listener.accept()[0]))
            connection = SocketConnection("ps.test", listener.getsockname()[1], b"", (LIMIT, LIMIT))
            with contextlib.closing(Link(lambda _, made=connection: made, {"owner": "a"})) as link:
                assert not link.ask(0, command("has", number=1))[0].any()
            serving.result(LIMIT)
    assert not names
