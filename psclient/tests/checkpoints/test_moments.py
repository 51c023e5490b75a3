"""Each checkpoint and increment equals the state at its moment, whatever happens meanwhile."""

import random

import numpy as np
import pytest

import psclient
from psclient.checkpoints import tables
from psclient.checkpoints.saver import Want
from psclient.tests.checkpoints.chained_tables import OPTIMIZERS, ROWS, Tables, begin

pytestmark = [pytest.mark.shared_client, pytest.mark.filterwarnings("ignore:.*is full, and evicts")]


class Machine:
    """Trains, evicts, saves and restores at random, and notes the state at some of the moments.

    To read a table has its rows catch up. So most moments are left unread, and the rows that are
    behind in those must come out right in a later one.
    """

    def __init__(self, client, directory, optimizer, seed):
        self.random, self.client, self.directory = random.Random(seed), client, directory
        options = {
            "dtype": self.random.choice(["float32", "float32", "float16", "bfloat16"]),
            "capacity": self.random.choice([150, 2100]),  # on one ps, or on both
            "admit_after": self.random.choice([1, 2]),
            "expire_after": self.random.choice([None, 40]),
        }
        self.tables, self.twin = (Tables(client, optimizer, **options).build() for _ in range(2))
        self.checkpointer = client.checkpoint(directory, keep=None, **self.tables.trackables)
        self.expected, self.finish, self.state = {}, None, None

    def train(self, steps=None):
        for _ in range(steps or self.random.randrange(1, 6)):
            most, size = self.random.choice([(20, 8), (ROWS, 8), (2**40, 8), (2**40, 140)])
            self.tables.train([self.random.randrange(most) for _ in range(size)])

    def train_past_the_history(self):
        for _ in range(300):
            self.tables.train([self.random.randrange(10)])

    def look_up(self):
        self.tables.fixed(np.array(self.random.sample(range(ROWS), 20)))

    def overwrite(self):
        variable = self.tables.fixed.embeddings
        variable.assign(variable.numpy()[::-1])

    def save(self, want=Want.FULL, read=False):
        self.write()
        self.finish = begin(self.client, self.directory, want)
        self.state = self.tables.state() if read or self.random.random() < 0.3 else None

    def increment(self):
        self.save(Want.LEAST)

    def write(self):
        if finish := self.finish:
            self.finish, path = None, finish()
            self.expected.update({path: self.state} if self.state else {})

    def restore(self):
        self.write()
        self.checkpointer.restore()

    def check(self):
        self.save(Want.LEAST, read=True)
        self.write()
        for number, (path, state) in enumerate(self.expected.items()):
            (psclient.restore if number % 2 else self.client.warm_start)(
                path, **self.twin.trackables
            )
            np.testing.assert_equal(self.twin.state(), state, path)
        self.train()
        self.restore()
        np.testing.assert_equal(self.tables.state(), state)


def check_a_run(client, directory, monkeypatch, optimizer, seed):
    monkeypatch.setattr(tables, "PIECE_BYTES", 3000)
    machine = Machine(client, directory, optimizer, seed)
    moves = {machine.train: 20, machine.increment: 9, machine.write: 4, machine.look_up: 3}
    moves |= {machine.save: 1, machine.restore: 1.5, machine.overwrite: 0.4}
    moves |= {machine.train_past_the_history: 0.3}
    for move in (
        machine.train,
        machine.save,
        *machine.random.choices([*moves], [*moves.values()], k=50),
    ):
        move()
    machine.check()
    assert any("increment" in path for path in machine.expected)


@pytest.mark.parametrize(("seed", "optimizer"), [(0, "adagrad"), (1, "adam"), (2, "adamw")])
def test_each_checkpoint_is_the_state_at_its_moment(client, tmp_path, monkeypatch, seed, optimizer):
    check_a_run(client, tmp_path, monkeypatch, optimizer, seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3, 3 + 2 * len(OPTIMIZERS)))
def test_that_holds_for_every_rule(client, tmp_path, monkeypatch, seed):
    check_a_run(client, tmp_path, monkeypatch, [*OPTIMIZERS][seed % len(OPTIMIZERS)], seed)
