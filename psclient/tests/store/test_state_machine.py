"""The store against a dict and NumPy, through threads, admission, eviction and fences."""

import collections
import itertools
import random
import threading

import numpy as np
import pytest

from psclient.store import specs
from psclient.store.specs import ADMITS, BEGINS_STEP, Access, Kind, UnreachableError
from psclient.tests.store.rigs import Rig, look_up, update
from psclient.tests.support import LIMIT, in_background

ROWS, WIDTH, WRITERS = 37, 3, 3
ODD_IDS = [0, -1, 2**63 - 1, -(2**63), 2**32]
Row = collections.namedtuple("Row", "step seen value squares")
NO_ROW = Row(0, 0, 0, 0)


class Machine:
    """A fixed and a dynamic table, and what each must hold.

    All values are small whole numbers, so sums are exact in any order. A dynamic row starts at 1.
    Its slot adds up squares, and so shows a row that keeps anything of the id before.
    """

    def __init__(self, rig, seed):
        self.rig, self.random = rig, random.Random(seed)
        self.capacity = self.random.choice([24, 60, 300])
        self.admit_after = self.random.choice([1, 1, 3])
        self.expire_after = self.random.choice([specs.NEVER, specs.NEVER, 6])
        admission = self.admit_after, self.expire_after
        self.fixed, self.array = rig.table(ROWS, WIDTH), np.zeros((ROWS, WIDTH), "float32")
        self.dynamic = rig.table(self.capacity, WIDTH, fill=1, admission=admission)
        self.slot = rig.slot(self.dynamic)
        self.rows, self.step, self.evicted = {}, 0, 0
        self.ids = [*ODD_IDS, *(self.random.getrandbits(63) for _ in range(3 * self.capacity))]
        self._names = map(str, itertools.count())
        self.writers = dict(self._open() for _ in range(WRITERS))

    def _open(self):
        self.rig.ask_all("open_writer", name=(name := next(self._names)))
        return name, self.rig.connect(writer=name)

    def _link(self):
        return self.random.choice([*self.writers.values()])

    def _batch(self):
        among = self.ids[: self.random.choice([8, self.capacity, None])]
        return self.random.choices(among, k=self.random.randrange(7))

    def _change(self):
        ids = self.random.choices(range(ROWS), k=self.random.randrange(6))
        return ids, np.float32(self.random.choices(range(-3, 4), k=len(ids) * WIDTH))

    def _train(self, link, batch):
        """Adds 1 to an id's row for each time that it is in the batch."""
        ones = np.ones((len(batch), WIDTH))
        update(link, self.dynamic, batch, -ones)
        update(link, self.dynamic, batch, ones, specs.ADAGRAD, [self.slot], (0, 0, 0, 1))
        link.sync()

    def _note(self, batch, trains=True):
        for key, count in collections.Counter(batch).items():
            _, seen, value, squares = self.rows.get(key, NO_ROW)
            if (seen := seen + count) >= self.admit_after:
                value, squares = (value or 1) + count * trains, squares + count * trains
            self.rows[key] = Row(self.step, seen, value, squares)

    # The moves.

    def take_a_step(self):
        link, batch = self._link(), self._batch()
        self.step += 1
        look_up(link, self.dynamic, batch, ADMITS | BEGINS_STEP)
        self._train(link, batch)
        self._note(batch)

    def race(self):
        """All writers meet the same new ids, and add to the same rows, at once."""
        self.step += 1
        look_up(self.rig.link, self.dynamic, [], ADMITS | BEGINS_STEP)
        batch, changes = self._batch(), [self._change() for _ in self.writers]
        barrier = threading.Barrier(WRITERS, timeout=LIMIT)

        def run(link, change):
            barrier.wait()
            look_up(link, self.dynamic, batch, ADMITS)
            barrier.wait()
            for _ in range(5):
                update(link, self.fixed, *change)
            self._train(link, batch)

        pairs = zip(self.writers.values(), changes, strict=True)
        for each in [in_background(run, *pair) for pair in pairs]:
            each.result(LIMIT)
        self._note(batch * WRITERS)
        for ids, gradient in changes:
            np.subtract.at(self.array, ids, 5 * gradient.reshape(-1, WIDTH))

    def write(self):
        link, (ids, rows) = self._link(), self._change()
        whole = np.float32(self.random.choices(range(5), k=ROWS * WIDTH)).reshape(ROWS, WIDTH)
        kind = self.random.choice([Kind.SET, Kind.ADD, Kind.MAXIMUM, Kind.ADD_ROWS, Kind.UPDATE])
        if kind is Kind.UPDATE:
            update(link, self.fixed, None, whole)
            self.array -= whole
        else:
            operands = {Kind.ADD_ROWS: [np.int64(ids), rows], Kind.MAXIMUM: [np.float32(-1), whole]}
            link.run(specs.encode([Access(kind, self.fixed)]), operands.get(kind, [whole]))
            if kind is Kind.ADD_ROWS:
                np.add.at(self.array, ids, rows.reshape(-1, WIDTH))
            elif kind is Kind.MAXIMUM:
                self.array = np.maximum(-self.array, whole)
            else:
                self.array = whole + self.array * (kind is Kind.ADD)
        np.testing.assert_equal(look_up(link, self.fixed, range(ROWS)), self.array)

    def fence(self):
        """Closes a writer that is adding to the first row without end."""
        name = self.random.choice([*self.writers])
        link, has_begun, confirmed = self.writers.pop(name), threading.Event(), []

        def add():
            while True:
                for _ in range(3):
                    update(link, self.fixed, [0], -np.ones(WIDTH))
                link.sync()
                confirmed.append(3)
                has_begun.set()

        adding = in_background(add)
        assert has_begun.wait(LIMIT)
        self.rig.ask_all("close_writer", name=name)
        at_fence = self.rig.read(self.fixed)[0]
        assert isinstance(adding.exception(LIMIT), UnreachableError)
        assert 0 <= (at_fence - self.array[0])[0] - sum(confirmed) <= 3
        self.array[0] += (at_fence - self.array[0])[0]
        with pytest.raises(UnreachableError, match="no longer admits"):
            look_up(self.rig.connect(writer=name), self.dynamic, [7], ADMITS)
        self.writers.update([self._open()])

    def check(self):
        rig = self.rig
        np.testing.assert_equal(rig.read(self.fixed), self.array)
        for flags in 0, ADMITS:  # the parts learn of one another, and give up what is too much
            look_up(rig.link, self.dynamic, [], flags)
        self.rows = {k: v for k, v in self.rows.items() if self.step - v.step < self.expire_after}
        held = rig.entries(self.dynamic)[:, 0].tolist()
        gone = [self.rows.pop(key) for key in self.rows.keys() - {*held}]
        assert sorted(held) == sorted(self.rows) and len(held) <= self.capacity
        if gone:
            self.evicted += len(gone)
            assert max(row.step for row in gone) < self.step
            if self.expire_after == specs.NEVER:
                assert len(held) == self.capacity
            if len(rig.servers) == 1:  # each part has an order of its own
                assert max(gone).step <= min(self.rows.values()).step
        expected = [self.rows.get(key, NO_ROW).value for key in self.ids]
        assert look_up(rig.link, self.dynamic, self.ids).T.tolist() == [expected] * WIDTH
        assert rig.read(self.slot)[:, 0].tolist() == [self.rows[key].squares for key in held]


@pytest.mark.parametrize("seed", range(9))
def test_the_store_agrees_with_a_dict_and_numpy(seed):
    with Rig(1 + seed % 3, sockets=True) as rig:
        machine = Machine(rig, seed)
        moves = {machine.take_a_step: 12, machine.race: 3, machine.write: 2, machine.fence: 0.5}
        for move in machine.random.choices([*moves], [*moves.values()], k=150):
            move()
            machine.check()
        assert machine.evicted or machine.capacity > 60 or machine.expire_after < specs.NEVER


@pytest.mark.parametrize("parts", [1, 2, 5])
def test_a_table_keeps_every_id_up_to_its_capacity_and_stays_full(parts):
    with Rig(parts) as rig:
        table = rig.table(20_000, 1, fill=1, admission=(1, specs.NEVER))
        ids = np.random.default_rng(parts).integers(2**62, size=(120, 500))
        for number, batch in enumerate(ids, 1):
            look_up(rig.link, table, batch, ADMITS | BEGINS_STEP)
            if number == 40:
                assert look_up(rig.link, table, ids[:40]).all()
        for flags in 0, ADMITS:
            look_up(rig.link, table, [], flags)
        found = look_up(rig.link, table, ids)
        assert found.sum() == 20_000 and found[-35:].all() and not found[:75].any()


def test_a_step_may_use_nearly_all_of_the_capacity_however_its_ids_spread():
    with Rig(2) as rig:
        table = rig.table(2048, 1, fill=1, admission=(1, specs.NEVER))
        for batch in np.random.default_rng(0).integers(2**62, size=(50, 2040)):
            assert look_up(rig.link, table, batch, ADMITS | BEGINS_STEP).all()
        for flags in 0, ADMITS:
            look_up(rig.link, table, [], flags)
        assert len(rig.entries(table)) == 2048
