"""Snapshots, while other threads change the rows."""

import json
import threading

import numpy as np
import pytest

from psclient.store import saves, specs
from psclient.store.specs import ADMITS, BEGINS_STEP, RefusedError
from psclient.tests.store.rigs import Rig, look_up, update
from psclient.tests.support import LIMIT, in_background, until

ROWS, WIDTH = 4000, 4


def freeze(rig, name, table):
    """Begins a save of one table, and returns that table's baseline."""
    (text,) = rig.ask(0, "freeze", save=name, tables=[[table.number]], anchors=False)
    return json.loads(text.tobytes())[0][0]


def select(rig, name, since=None):
    count, removed, _ = rig.ask(0, "select", save=name, tables=[[0, since, []]])
    return count.view(np.int64).item(), removed.view(np.int64).tolist()


def take(rig, name, start, stop, field=0, dtype="float32"):
    return rig.ask(0, "take", save=name, readings=[[0, start, stop, [field]]])[0].view(dtype)


def test_several_snapshots_each_keep_their_moment_while_steps_run():
    with Rig(1, sockets=True) as rig:
        table, stop, between_steps = rig.table(ROWS, WIDTH), threading.Event(), threading.Lock()
        counts = np.zeros(ROWS)

        def train(link, random):
            while not stop.is_set():
                ids = random.integers(ROWS, size=50)
                with between_steps:
                    update(link, table, ids, -np.ones((50, WIDTH)))
                    link.sync()
                    np.add.at(counts, ids, 1)

        training = in_background(train, rig.connect(), np.random.default_rng(0))
        for _ in range(5):
            expected = {}
            for name in "abc":
                total = counts.sum()
                until(lambda total=total: counts.sum() > total)
                with between_steps:
                    freeze(rig, name, table)
                    expected[name] = counts.copy()
                select(rig, name)
            for start in range(0, ROWS, 250):
                for name, values in expected.items():
                    found = take(rig, name, start, start + 250)[::WIDTH]
                    np.testing.assert_equal(found, values[start : start + 250])
            rig.ask(0, "end_saves")
        stop.set()
        training.result(LIMIT)


def test_steps_wait_only_while_too_many_old_values_are_kept(monkeypatch):
    monkeypatch.setattr(saves, "LEAST_KEPT_BYTES", 0)
    monkeypatch.setattr(saves, "_DRIVEN_SECONDS", LIMIT)
    monkeypatch.setattr(saves, "_ROOM_SECONDS", 0)
    with Rig(1, sockets=True) as rig:
        table, link = rig.table(ROWS, WIDTH), rig.connect()
        freeze(rig, "save", table)
        select(rig, "save")
        for ids in (
            range(400),
            range(400, 800),
        ):  # a tenth of the rows is let through, and two are not
            update(link, table, ids, np.ones((400, WIDTH)))
            link.sync()
        step = in_background(look_up, link, table, [0])
        with pytest.raises(TimeoutError):
            step.result(0.1)
        assert not take(rig, "save", 0, 400).any()
        assert step.result(LIMIT).all() and not take(rig, "save", 400, ROWS).any()
        with pytest.raises(RefusedError, match="no longer kept"):
            take(rig, "save", 0, 1)


def test_changes_cannot_be_told_after_a_clear_or_more_removals_than_are_noted():
    with Rig(1) as rig:
        table = rig.table(100, WIDTH, admission=(1, specs.NEVER))
        look_up(rig.link, table, range(100), ADMITS | BEGINS_STEP)
        first = freeze(rig, "first", table)
        look_up(rig.link, table, [100, 101, 5], ADMITS | BEGINS_STEP)
        second = freeze(rig, "second", table)
        assert select(rig, "second", first) == (3, [0, 1])
        assert sorted(take(rig, "second", 0, 3, "entries", "int64")[::2]) == [5, 100, 101]
        for start in range(200, 1300, 100):
            look_up(rig.link, table, range(start, start + 100), ADMITS | BEGINS_STEP)
        third = freeze(rig, "third", table)
        rig.ask(0, "clear", number=table.number)
        freeze(rig, "fourth", table)
        assert select(rig, "third", second)[0] == select(rig, "fourth", third)[0] == -1
        assert select(rig, "third") == (100, [])
        assert sorted(take(rig, "third", 0, 100, "entries", "int64")[::2]) == [*range(1200, 1300)]
