"""A pause of a ps fails nothing, a frozen task blocks no thread, and no thread dies silently."""

import concurrent.futures
import gc
import threading
import time

import pytest
import tensorflow as tf
from tensorflow.python.eager import context

import psclient
from psclient.cluster.spec import Task
from psclient.execution.controls import CallControls
from psclient.launch.supervisor import TaskSupervisor
from psclient.membership import watcher
from psclient.rpc.health import ProbedChannel
from psclient.tests.support import LIMIT, Latch, counter, in_background, states, until, until_live


def fail_once(monkeypatch, owner, name):
    def fail(*args, **kwargs):
        monkeypatch.undo()
        raise ZeroDivisionError(name)

    monkeypatch.setattr(owner, name, fail)


def expect_error(client, text):
    with pytest.raises(ZeroDivisionError, match=text):
        until(lambda: client.done() is None)


def test_a_pause_of_a_ps_within_the_limit_fails_nothing(connect, servers):
    client = connect(servers.cluster(workers=1))
    count = counter(client)
    servers.freeze("ps", 0)
    thaw = threading.Timer(6, servers.thaw, ("ps", 0))
    thaw.start()
    read = in_background(count.numpy)
    value = client.schedule(tf.function(lambda: count + 1))
    assert (read.result(LIMIT), value.fetch(LIMIT), value.attempts) == (0, 1, 1)
    thaw.join()


def test_ps_timeout_is_honoured_or_refused(connect, servers):
    spec = servers.cluster(workers=1)
    client = connect(spec, ps_timeout=0.5)
    servers.freeze("ps", 0)
    with pytest.raises(psclient.ParameterServerFailureError, match=r"not answered for 0\.5 s"):
        until(lambda: client.done() is None)
    servers.thaw("ps", 0)
    client.close()
    with pytest.raises(ValueError, match="ps_timeout must be at most 540"):
        connect(spec, ps_timeout=600)
    with pytest.raises(ValueError, match="ps_timeout=60 cannot be honoured"):
        connect(spec, ps_timeout=60)


def test_other_threads_run_while_a_function_is_sent_to_a_frozen_task(connect, servers):
    connect(servers.cluster(workers=1)).close()
    servers.freeze("worker", 0)
    tracing = in_background(tf.function(lambda: 1, autograph=False).get_concrete_function)
    with pytest.raises(concurrent.futures.TimeoutError):
        tracing.result(0.5)
    servers.thaw("worker", 0)
    assert tracing.result(LIMIT)() == 1


def test_a_function_dropped_while_a_worker_is_frozen_blocks_nobody(connect, servers):
    client = connect(servers.cluster(workers=1))
    concrete = tf.function(lambda: 1, autograph=False).get_concrete_function()
    servers.freeze("worker", 0)
    del concrete
    gc.collect(1)
    assert states(client) == {0: "live"}
    servers.thaw("worker", 0)


@pytest.mark.slow
def test_dropped_functions_are_removed_with_the_functions_inside_them(client):
    def registered():
        gc.collect()
        return context.context().list_function_names()

    def add_up():
        total = tf.data.Dataset.range(4).reduce(tf.constant(0, tf.int64), tf.add)
        return tf.while_loop(lambda n: n < 10, lambda n: [n + 1], [total])[0]

    other = tf.function(lambda: 0)  # a worker's thread may remember the last function it ran
    client.fetch([client.schedule(other, worker=index) for index in (0, 1)])
    before = registered()
    assert client.schedule(tf.function(add_up, autograph=False)).fetch(LIMIT) == 10
    assert [client.schedule(other, worker=index).fetch(LIMIT) for index in (0, 1)] == [0, 0]
    until(lambda: registered() <= before)


def test_a_watchers_error_reaches_the_user_and_it_goes_on_watching(connect, servers, monkeypatch):
    client = connect(servers.cluster(workers=1))
    until_live(client, 0)
    fail_once(monkeypatch, ProbedChannel, "problem")
    expect_error(client, "problem")
    servers.kill("worker", 0)
    until(lambda: states(client) == {0: "lost"})


def test_the_supervisors_error_reaches_the_user_and_it_goes_on(client, cluster, monkeypatch):
    supervisor = cluster._supervisor
    fail_once(monkeypatch, TaskSupervisor, "_route_event")
    supervisor._events.put((-1, "stdout", ""))
    expect_error(client, "_route_event")
    assert supervisor._thread.is_alive()


def test_a_cancellers_error_reaches_the_user_and_the_call_ends(connect, servers, monkeypatch):
    client = connect(servers.cluster(workers=1), kill_timeout=0.2)
    (value,) = Latch(client).occupy()
    fail_once(monkeypatch, CallControls, "apply_brake")
    value.cancel()
    expect_error(client, "apply_brake")


def test_a_lost_task_is_probed_less_and_less_often(connect, servers):
    client = connect(servers.cluster(workers=2, down=[1]))
    member, now = client._membership.members[Task("worker", 1)], time.monotonic()
    task_watcher, pauses = watcher.TaskWatcher(member, print, print, print, print), []
    for seconds_lost in (0, 10, 1000):
        task_watcher._lost_at, task_watcher._next_probe = now - seconds_lost, watcher.Deadline(0)
        member.expected.clear()
        assert task_watcher._probe_is_due()
        pauses.append(round(task_watcher._next_probe.remaining()))
    assert pauses == [0, 1, 5] and not task_watcher._probe_is_due()
    assert client.add_worker(servers.start("worker", 1)) == 1
