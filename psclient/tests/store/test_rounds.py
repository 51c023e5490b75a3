"""A store's rounds, slow start and measure of staleness."""

import numpy as np
import pytest

from psclient.observe.staleness import Staleness
from psclient.store import specs
from psclient.store.specs import Access, Kind
from psclient.tests.store.rigs import Rig, look_up, update


@pytest.fixture
def rig():
    with Rig(count=1) as rig:
        yield rig


def workers(rig, count):
    for index in range(count):
        rig.ask(0, "open_writer", name=str(index))
    return [rig.connect(writer=str(index)) for index in range(count)]


def train(rig, table, count, batches=0, planned=None):
    """Gives a table the pace of "auto", and returns the links of workers that have begun a step."""
    links = workers(rig, count)
    rig.ask(0, "set_pace", numbers=[table.number], pace=[False, batches, planned])
    for link in links:
        look_up(link, table, [0])
    return links


def with_momentum(rig):
    """Returns a variable that three workers train, and a function by which the first pushes."""
    slots = [rig.slot(weight := rig.table(1, 1))]
    link, *_ = train(rig, weight, 3)
    return weight, lambda value: update(link, weight, None, [[value]], specs.MOMENTUM, slots)


def test_held_gradients_are_applied_when_workers_leave(rig):
    weight, push = with_momentum(rig)
    push(1), push(3)
    assert rig.read(weight) == 0
    rig.ask(0, "close_writer", name="2")
    push(10)
    assert rig.read(weight) == -12


def test_a_worker_that_sends_nothing_stops_counting(rig):
    weight, push = with_momentum(rig)
    for _ in range(40):
        push(0)
    push(1), push(2)
    assert rig.read(weight) == -3


def test_a_write_before_an_update_in_one_push_comes_first(rig):
    slot = rig.slot(weight := rig.table(1, 1))
    accesses = [Access(Kind.SET, weight), Access(Kind.NUMBERS, weight)]
    accesses.append(Access(Kind.UPDATE, weight, 0, specs.MOMENTUM, [slot.number]))
    for gradient, link in enumerate(train(rig, weight, 3), 1):
        numbers = np.eye(specs.NUMBER_COUNT)[specs.RATE]
        link.run(specs.encode(accesses), [np.float32([[5]]), numbers, np.float32([[gradient]])])
    assert rig.read(weight) == 5 - 2


def test_adam_is_corrected_rightly_after_its_state_has_gone_back(rig):
    weight = rig.table(1, 1)
    slots = [rig.slot(weight), rig.slot(weight)]
    rig.ask(0, "set_pace", numbers=[weight.number], pace=[True, 0, None])
    for _ in range(2):
        for count in range(1, 7):
            update(rig.link, weight, None, [[-1]], specs.ADAM, slots, (1, 0, count, 0.9, 0.999))
            if count % 3 == 0:
                rig.ask(0, "end_round", numbers=[weight.number])
        assert rig.read(weight)[0] == pytest.approx(2, abs=1e-4)  # each corrected step is 1
        for each in weight, *slots:
            rig.ask(0, "set", np.float32([0]), number=each.number)


@pytest.mark.parametrize(
    "count, batches, planned, share",
    [(2, 0, None, 1), (4, 0, None, 1 / 48), (4, 0, 20, 1 / 10), (4, 500, None, 1)],
)
def test_a_rule_without_momentum_starts_slowly(rig, count, batches, planned, share):
    train(rig, table := rig.table(2, 1), count, batches, planned)
    update(rig.link, table, [0], [[1]])
    assert rig.read(table)[0] == pytest.approx(-share)


@pytest.mark.parametrize("count, share", [(8, 1), (32, 1 / 4)])
def test_many_workers_lower_the_rate_of_dense_gradients_alone(rig, count, share):
    train(rig, table := rig.table(1, 1), count, batches=10_000)
    update(rig.link, table, None, [[1]])
    update(rig.link, table, [0], [[1]])
    assert rig.read(table)[0] == pytest.approx(-share - 1)


def test_staleness_counts_the_pushes_between_a_pull_and_its_push(rig):
    links, table = workers(rig, 11), rig.table(2, 1)
    assert not len(rig.ask(0, "staleness")[0])
    for link in links:
        look_up(link, table, [0])
    for link in links:
        update(link, table, [0], [[1]])
    found = Staleness(*rig.ask(0, "staleness")[0].view(np.float64))
    assert found.mean == pytest.approx(5)
    assert found.diagnosis().bottleneck == "stale gradients"
    assert not found._replace(has_pace=True).diagnosis()
