"""What holds of any bytes that an admitted caller sends. `tools/fuzz_store.py` uses this too."""

import contextlib
import io
import json

import numpy as np

from psclient.store import specs
from psclient.store.frames import Frame, MalformedFrameError, Purpose
from psclient.store.server import Session
from psclient.store.specs import ADMITS, BEGINS_STEP, Access, Kind
from psclient.store.store import command
from psclient.tests.store.rigs import Rig, look_up, update

HELLO = Frame.of(Purpose.HELLO, json.dumps({"owner": "owner"}).encode())


def furnished():
    """Returns a rig of one small store, and a fixed and a dynamic table with two slots each."""
    rig = Rig(1, most_bytes=1 << 16)
    tables = rig.table(5, 2, fill=1), rig.table(4, 2, "float16", 1, admission=(1, 9))
    return rig, [(table, [rig.slot(table), rig.slot(table)]) for table in tables]


def sample_frames():
    """Returns a frame for each thing that a caller does."""
    (rig, tables), frames = furnished(), []
    link = rig.recording_link(frames)
    (fixed, _), (dynamic, (slot, _)) = tables
    for table, slots in tables:
        look_up(link, table, [1, 3, 1], (ADMITS | BEGINS_STEP) * table.is_dynamic)
        numbers = 0.1, 0.1, 1, 0.9, 0.99, 1e-7
        update(link, table, [1, 3, 1], np.ones(6), specs.ADAM, slots, numbers, specs.DECAYS)
    update(link, fixed, None, np.ones(10))
    whole, rows = np.ones((5, 2), "float32"), [np.int64([4]), np.float32([1, 2])]
    for kind, operands in {Kind.READ: [], Kind.SWAP: [whole] * 2, Kind.ADD_ROWS: rows}.items():
        link.run(specs.encode([Access(kind, fixed)]), operands)
    link.sync()
    given = [np.int64([9]), np.float16([1, 2])]
    link.ask(0, command("put_rows", numbers=[dynamic.number]), given)
    form = {"name": "new", "dtype": "float32", "rows": 3, "width": 1, "admission": [1, 2]}
    samples = np.ones(specs.SAMPLE_ROWS, "float32")
    for name, arrays, options in [
        ("get", [np.int64([1])], {}),
        ("set", [np.float16([1, 2])], {"start": 0}),
        ("edit", [np.int64([[7, 1 << specs.STEP_SHIFT | specs.ADMITTED]])], {}),
        ("entries", [], {"held": True}),
        ("set_counters", [], {"counters": [3, 2, 1]}),
        ("count_known", [np.int64([7, 8])], {}),
        ("make_way", [np.int64([7, 8])], {"quota": 2}),
        ("clear", [], {}),
        ("create", [np.float32(1), samples], form),
    ]:
        link.ask(0, command(name, number=dynamic.number, **options), arrays)
    numbers = [fixed.number]
    link.ask(0, command("freeze", save="s", tables=[numbers], anchors=True))
    update(link, fixed, [2], np.ones(2))
    link.ask(0, command("select", save="s", tables=[[0, None, []]]))
    link.ask(0, command("take", save="s", readings=[[0, 0, 5, [0, "numbers", "ages"]]]))
    link.ask(0, command("put_rows", numbers=numbers, save="s"), [np.int64([4]), np.float32([1, 2])])
    link.ask(0, command("freeze", save="t", tables=[numbers], firsts=[5]))
    link.ask(0, command("select", save="t", tables=[[0, None, []]]))
    link.ask(0, command("take", save="t", readings=[[0, 0, 5, [0, "ids"]]]))
    link.ask(0, command("end_saves"))
    forms, target = [["int64", [1]], ["float32", [1, 2]]], [fixed.number, 0, 5, [0], numbers]
    link.ask(0, command("put", forms=forms, target=target), rows)
    link.ask(0, command("drop", numbers=[slot.number]))
    return frames[1:]


def frames_in(data):
    """Yields the frames of a stream, until it ends or is malformed."""
    stream = io.BytesIO(data)

    def fill(buffer):
        if stream.readinto(buffer) < len(buffer):
            raise EOFError

    with contextlib.suppress(EOFError, MalformedFrameError):
        while True:
            yield Frame.read(fill)


def check_frames(frames):
    """Returns the purpose of each reply. No frame may raise, or touch another owner's table."""
    rig, tables = furnished()
    other = rig.connect("other")
    form = {"name": "kept", "dtype": "int64", "rows": 3, "width": 1}
    other.ask(0, command("create", number=tables[0][0].number, **form), [np.int64(7)])
    session = Session(rig.servers[0])
    replies = [session.answer(frame) for frame in (HELLO, *frames, Frame.of(Purpose.SYNC))]
    assert session.answer(Frame.of(Purpose.SYNC)).purpose is Purpose.DONE
    assert (
        other.ask(0, command("get", number=tables[0][0].number))[0].view("i8").tolist() == [7] * 3
    )
    for table, _ in tables:  # whatever is left of them still works
        with contextlib.suppress(specs.RefusedError, specs.UnreachableError):
            look_up(rig.link, table, [0, 1, 2], (ADMITS | BEGINS_STEP) * table.is_dynamic)
            assert not table.is_dynamic or len({*(ids := rig.entries(table)[:, 0])}) == len(ids)
    return [reply.purpose for reply in replies if reply]
