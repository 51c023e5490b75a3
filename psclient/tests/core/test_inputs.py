"""Closures whose arguments are made by other closures."""

import pytest

from psclient.core.errors import InputError
from psclient.tests.core.support import (
    Background,
    Boom,
    assert_usable,
    dispatch,
    fail,
    finish,
    is_cancelled,
    make_queue,
    put,
    take,
)


def chain(queue, root, length):
    closures = [root]
    for _ in range(length):
        closures.append(put(queue, inputs=[closures[-1]]))
    return closures[1:]


def test_a_closure_holds_no_worker_until_all_its_inputs_have_settled():
    queue = make_queue()
    left, right = dispatch(queue), dispatch(queue)
    dependant = put(queue, inputs=[left, right, left])
    dispatch(queue)  # overtakes it
    worker = Background(take, queue).blocked()
    finish(queue, left)
    worker.blocked()
    finish(queue, right)
    assert worker.result() is dependant


def test_a_released_closure_keeps_its_place_in_the_order():
    queue = make_queue()
    source = dispatch(queue)
    dependant, later = put(queue, inputs=[source]), put(queue)
    finish(queue, source)
    last = put(queue, inputs=[source])
    assert [take(queue, 0) for _ in range(3)] == [dependant, later, last]


@pytest.mark.parametrize("length", [1, 10_000])
def test_a_failed_input_gives_an_input_error_chained_to_the_root(length):
    queue = make_queue()
    root = dispatch(queue)
    dependants = chain(queue, root, length)
    fail(queue, root, error := Boom("bad batch"))
    assert {(type(h.failure.error), h.failure.error.__cause__) for h in dependants} == {
        (InputError, error)
    }
    assert "Boom: bad batch" in str(dependants[-1].failure.error)
    assert Background(queue.wait).error() is error
    assert_usable(queue)


def test_a_long_chain_runs_in_order():
    queue = make_queue()
    root = put(queue)
    for closure in [root, *chain(queue, root, 10_000)]:
        assert (take(queue, 0), take(queue, 0)) == (closure, None)
        finish(queue, closure)
    assert_usable(queue)


def test_a_long_chain_is_cancelled():
    queue = make_queue()
    dependants = chain(queue, put(queue), 10_000)
    queue.cancel_all()
    assert all(is_cancelled(dependant) for dependant in dependants)
    assert_usable(queue)


def test_an_input_that_failed_long_ago_is_a_new_error_with_the_same_root():
    queue = make_queue()
    source = dispatch(queue)
    fail(queue, source, error := Boom())
    assert Background(queue.done).error() is error
    for _ in range(2):
        source = put(queue, inputs=[source])
        with pytest.raises(InputError) as caught:
            queue.done()
        assert caught.value is source.failure.error and caught.value.__cause__ is error


def test_a_cancelled_input_cancels_its_dependant_and_nothing_else():
    queue = make_queue()
    source = put(queue)
    queue.cancel_all()
    bystander, dependant = put(queue), put(queue, inputs=[source])
    assert is_cancelled(dependant)
    assert not queue.done() and take(queue, 0) is bystander


def test_a_failed_input_counts_for_more_than_a_cancelled_one():
    queue = make_queue()
    failed, cancelled = dispatch(queue), put(queue)
    fail(queue, failed, error := Boom())
    queue.clear_error(Boom)
    failure = put(queue, inputs=[cancelled, failed]).failure
    assert isinstance(failure.error, InputError) and failure.error.__cause__ is error


def test_a_settled_closure_lets_go_of_its_work_and_its_inputs():
    queue = make_queue()
    source = dispatch(queue)
    dependant = put(queue, "arguments", inputs=[source])
    finish(queue, source)
    finish(queue, take(queue, 0))
    assert dependant.work is None and not dependant.inputs and not source.dependants
