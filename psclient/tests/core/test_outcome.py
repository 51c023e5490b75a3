"""A result or an error that arrives once."""

import math
import threading
import traceback

import pytest

from psclient.core.outcome import Failure, Outcome
from psclient.tests.core.support import PATIENCE, Background, Boom


def test_only_the_first_settling_counts():
    outcome, heard = Outcome(), []
    outcome.listen(lambda: heard.append("before"))
    assert outcome.settle(1)
    assert not outcome.settle(failure=Failure.of(Boom()))
    outcome.listen(lambda: heard.append("after"))
    assert outcome.get(0) == 1 and heard == ["before", "after"]


def test_a_forgotten_listener_is_not_called():
    outcome, event = Outcome(), threading.Event()
    outcome.listen(event.set)
    outcome.forget(event.set)
    outcome.settle()
    assert not event.is_set()


@pytest.mark.parametrize("timeout", [None, PATIENCE, math.inf])
def test_settling_wakes_every_waiter(timeout):
    outcome = Outcome()
    waiters = [Background(outcome.get, timeout).blocked() for _ in range(3)]
    outcome.settle(7)
    assert [waiter.result() for waiter in waiters] == [7] * 3


def test_a_timeout_leaves_nothing_behind():
    outcome = Outcome()
    with pytest.raises(TimeoutError, match="0.001 s"):
        outcome.get(0.001)
    assert not outcome.settled and not outcome._listeners


def test_an_error_keeps_its_own_traceback_however_often_it_is_raised():
    def origin():
        raise Boom

    outcome = Outcome()
    outcome.settle(failure=Failure.of(Background(origin).error()))
    stacks = [traceback.extract_tb(Background(outcome.get).error().__traceback__) for _ in "abc"]
    assert len(stacks[0]) == len(stacks[2]) and stacks[2][-1].name == "origin"
