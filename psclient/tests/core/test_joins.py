"""What `wait` waits for, and what each of several callers is told."""

import math

import pytest

from psclient.tests.core.support import (
    Background,
    Boom,
    Cancelled,
    assert_usable,
    dispatch,
    fail,
    fail_one,
    finish,
    make_queue,
    put,
    put_back,
    take,
)


def test_each_join_waits_for_the_closures_put_before_it():
    queue = make_queue()
    first = dispatch(queue)
    early = Background(queue.wait).blocked()
    second = dispatch(queue)
    late = Background(queue.wait).blocked()
    third, fourth = dispatch(queue), dispatch(queue)
    finish(queue, third)
    early.blocked()
    finish(queue, first)
    early.result()
    late.blocked()
    finish(queue, second)
    late.result()
    assert not fourth.settled


def test_a_retry_is_still_waited_for():
    queue = make_queue()
    closure = dispatch(queue)
    join = Background(queue.wait).blocked()
    put_back(queue, closure)
    join.blocked()
    finish(queue, take(queue, 0))
    assert join.error() is None


@pytest.mark.parametrize("timeout", [-1, 0, 0.001])
def test_a_timeout_changes_nothing(timeout):
    queue = make_queue()
    running, _, _ = dispatch(queue), put(queue), put(queue)
    with pytest.raises(TimeoutError, match="2 closures queued and 1 inflight"):
        queue.wait(timeout)
    for closure in (running, take(queue, 0), take(queue, 0)):
        finish(queue, closure)
    assert_usable(queue)


def test_a_timeout_while_draining_leaves_the_error_pending():
    queue = make_queue()
    running = dispatch(queue)
    error = fail_one(queue)
    with pytest.raises(TimeoutError):
        queue.wait(0.001)
    put_back(queue, running)
    assert Background(queue.wait).error() is error


def test_an_infinite_timeout_is_no_timeout():
    queue = make_queue()
    closure = dispatch(queue)
    join = Background(queue.wait, math.inf).blocked()
    finish(queue, closure)
    assert join.error() is None


def test_a_join_drains_later_closures_too_before_it_raises():
    queue = make_queue()
    earlier = dispatch(queue)
    join = Background(queue.wait).blocked()
    later = dispatch(queue)
    fail(queue, earlier, error := Boom())
    join.blocked()
    put_back(queue, later)
    assert join.error() is error


@pytest.mark.parametrize("others", [2, 0], ids=["others_are_cancelled", "it_is_the_last_closure"])
def test_of_two_joins_one_gets_the_error_and_the_other_a_cancellation(others):
    queue = make_queue()
    failing = dispatch(queue)
    for _ in range(others):
        put(queue)
    joins = [Background(queue.wait).blocked() for _ in range(2)]
    fail(queue, failing, error := Boom())
    (other,) = [join.error() for join in joins if join.error() is not error]
    assert isinstance(other, Cancelled) and other.__cause__ is error
    assert_usable(queue)


def test_of_two_joins_begun_after_the_error_neither_reports_success():
    queue = make_queue()
    running = dispatch(queue)
    fail_one(queue)
    joins = [Background(queue.wait).blocked() for _ in range(2)]
    put_back(queue, running)
    assert {type(join.error()) for join in joins} == {Boom, Cancelled}
