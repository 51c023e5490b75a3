"""Which closures share a call, and what becomes of each when the call stops early."""

import pytest

from psclient.core.closure import FunctionStats
from psclient.core.outcome import CallReport
from psclient.core.scheduler.fusion import CALL_BYTES, CALL_SECONDS, SMALL_CALL_SECONDS
from psclient.tests.core.support import (
    Background,
    Boom,
    finish,
    is_cancelled,
    is_parked,
    make_queue,
    put,
    put_back,
    put_fusable,
    take,
)


@pytest.fixture
def queue():
    queue = make_queue()
    queue.dispatcher.attach(0)
    return queue


def call_lengths(queue):
    return [len(call) for call in iter(lambda: queue.dispatcher.get_call(0, 0), [])]


def test_queued_kin_share_a_call_in_order_and_nothing_waits_for_company(queue):
    for count in (100, 1):
        closures = put_fusable(queue, count)
        assert queue.dispatcher.get_call(0, 0) == closures


@pytest.mark.parametrize(
    ("options", "lengths"),
    [
        pytest.param({"seconds": CALL_SECONDS / 3.5}, [3, 3, 1], id="time"),
        pytest.param({"seconds": CALL_SECONDS * 2}, [1] * 7, id="too_slow"),
        pytest.param({"seconds": 0.0}, [7], id="too_quick_to_measure"),
        pytest.param({"seconds": None}, [1] * 7, id="unmeasured"),
        pytest.param({"size": CALL_BYTES // 4}, [4, 3], id="argument_bytes"),
        pytest.param({"result_bytes": CALL_BYTES // 4}, [4, 3], id="result_bytes"),
        pytest.param(
            {"size": CALL_BYTES // 4, "result_bytes": CALL_BYTES // 4}, [2, 2, 2, 1], id="both"
        ),
        pytest.param({"size": CALL_BYTES * 2}, [1] * 7, id="too_big"),
    ],
)
def test_a_call_is_bounded(queue, options, lengths):
    put_fusable(queue, 7, **options)
    assert call_lengths(queue) == lengths


def test_the_bytes_of_inputs_count(queue):
    source = put(queue)
    put_fusable(queue, 3, inputs=[source], late_size=lambda: CALL_BYTES // 2)
    finish(queue, take(queue, 0))
    assert call_lengths(queue) == [2, 1]


def test_a_call_takes_no_more_than_its_share_among_the_live_workers(queue):
    for worker in (1, 2, 3):
        queue.dispatcher.attach(worker)
    queue.dispatcher.detach(3)
    put_fusable(queue, 12)
    assert call_lengths(queue) == [4, 2, 2, 1, 1, 1, 1]


@pytest.fixture
def crowded(queue):
    """The queue with sixteen workers."""
    for worker in range(1, 16):
        queue.dispatcher.attach(worker)
    return queue


def put_of(queue, stats, count, **options):
    return [put(queue, stats=stats, fusion_key=id(stats), **options) for _ in range(count)]


def run_calls(queue, count, seconds=1e-4):
    """Runs calls that take `seconds` each, until `count` closures have finished."""
    while count > 0:
        call = queue.dispatcher.get_call(0, 0)
        queue.dispatcher.report(call, CallReport([None] * len(call), seconds=seconds))
        count -= len(call)


def test_calls_of_short_closures_grow_beyond_their_share_as_closures_finish(crowded):
    put_of(crowded, FunctionStats(SMALL_CALL_SECONDS / 6.5), 24)
    lengths = []
    while call := crowded.dispatcher.get_call(len(lengths), 0):
        crowded.dispatcher.report(call, CallReport([None] * len(call), seconds=1e-4))
        lengths.append(len(call))
    assert lengths == [1, 1, 2, 4, 6, 6, 4]


def test_longer_closures_spread_over_all_workers_whatever_has_finished(crowded):
    put_of(crowded, FunctionStats(SMALL_CALL_SECONDS), 24)
    run_calls(crowded, 8)
    assert [len(crowded.dispatcher.get_call(worker, 0)) for worker in range(16)] == [1] * 16


def test_short_closures_spread_again_once_the_queue_has_been_empty(crowded):
    put_of(crowded, stats := FunctionStats(1e-6), 100)
    run_calls(crowded, 100)
    put_of(crowded, stats, 16)
    assert call_lengths(crowded) == [1] * 16


@pytest.mark.parametrize("seconds", [3 * CALL_SECONDS, None], ids=["overrun", "unmeasured"])
def test_short_closures_spread_again_after_a_call_that_was_not_on_time(crowded, seconds):
    put_of(crowded, FunctionStats(1e-6), 24)
    run_calls(crowded, 4)
    run_calls(crowded, 4, seconds)
    assert call_lengths(crowded) == [1] * 16


def test_the_streak_of_one_function_does_not_count_for_another(crowded):
    put_of(crowded, FunctionStats(1e-6), 8)
    put_of(crowded, FunctionStats(1e-6), 16)
    run_calls(crowded, 8)
    run_calls(crowded, 1)
    assert call_lengths(crowded) == [1] * 15


def test_a_streak_does_not_lift_the_other_bounds_of_a_call(crowded):
    put_of(crowded, stats := FunctionStats(1e-6), 8)
    put_of(crowded, stats, 5, size=CALL_BYTES // 2, priority=-1)
    run_calls(crowded, 8)
    assert call_lengths(crowded) == [2, 2, 1]


def test_a_function_with_costly_calls_gets_longer_and_larger_ones(crowded):
    stats = FunctionStats(CALL_SECONDS / 1.5, CALL_BYTES // 2, call_scale=4)
    put_of(crowded, stats, 16 * 10)
    assert len(crowded.dispatcher.get_call(0, 0)) == 6


@pytest.mark.parametrize(("seconds", "woken"), [(1e-6, 1), (SMALL_CALL_SECONDS, 15)])
def test_a_streak_of_short_closures_wakes_workers_one_after_another(crowded, seconds, woken):
    put_of(crowded, stats := FunctionStats(seconds), 2)
    assert crowded.dispatcher.get_call(15, 0)  # it never reports, as if its worker were frozen
    run_calls(crowded, 1)
    sleepers = [Background(crowded.dispatcher.get_call, worker).blocked() for worker in range(15)]
    with crowded._lock:  # so that no worker runs meanwhile
        closures = put_of(crowded, stats, 15)
        assert sum(not is_parked(sleeper.thread) for sleeper in sleepers) == woken
    assert {closure for sleeper in sleepers for closure in sleeper.result()} == set(closures)


def test_only_neighbouring_kin_fuse(queue):
    for fusion_key in ["a", "a", "b", "a", None, None, "b", "b"]:
        put(queue, stats=FunctionStats(1e-6), fusion_key=fusion_key)
    assert call_lengths(queue) == [2, 1, 1, 1, 1, 2]


def test_the_closures_of_a_lost_call_run_again_alone(queue):
    closures = put_fusable(queue, 3)
    queue.dispatcher.report(queue.dispatcher.get_call(0, 0), CallReport(lost="it died"))
    assert {(closure.attempts, closure.workers_lost) for closure in closures} == {(1, 1)}
    put_fusable(queue, 2)
    assert call_lengths(queue) == [1, 1, 1, 2]


def test_a_retry_does_not_join_a_fresh_closures_call(queue):
    put_fusable(queue, 1)
    fresh = take(queue, 0)
    put_fusable(queue, 1)
    retry = take(queue, 0)
    queue.dispatcher.report([fresh], CallReport())
    put_back(queue, retry)
    assert call_lengths(queue) == [1, 1]


def test_an_interrupted_call_charges_only_the_closures_that_started(queue):
    closures = put_fusable(queue, 5)
    queue.dispatcher.report(
        queue.dispatcher.get_call(0, 0), CallReport(["a", "b"], interrupted=True)
    )
    assert [closure.result for closure in closures] == ["a", "b", None, None, None]
    assert [closure.attempts for closure in closures] == [1, 1, 1, 0, 0]
    assert [closure.worker for closure in closures] == [0, 0, 0, None, None]
    assert call_lengths(queue) == [1, 2]


def test_an_error_goes_to_the_running_closure_and_the_finished_keep_their_results(queue):
    finished, failed, unstarted = put_fusable(queue, 3)
    queue.dispatcher.report(
        queue.dispatcher.get_call(0, 0), CallReport(["a"], error=(error := Boom()))
    )
    assert finished.get(0) == "a" and failed.failure.error is error
    assert is_cancelled(unstarted, error) and unstarted.attempts == 0
