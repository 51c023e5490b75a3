"""What psclient changes in the process still has the effect that it is there for."""

import contextlib
import gc
import os
import sys

import pytest
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context

from psclient.clusters.spec import Task
from psclient.rpc.transport import tensorflow_reaches
from psclient.tests.support import LIMIT, in_background
from psclient.tfcompat import patches
from psclient.tfcompat.context import connected_spec, update_cluster


def test_keepalive_ends_a_call_to_a_frozen_task(connect, servers):
    connect(servers.cluster(workers=1)).close()
    assert patches.has_keepalive() and "TF_GRPC_DEFAULT_OPTIONS" not in os.environ
    assert tensorflow_reaches(Task("worker", 0))
    servers.freeze("worker", 0)
    assert not in_background(tensorflow_reaches, Task("worker", 0)).result(LIMIT)


def test_fail_fast_ends_a_cluster_update_that_names_a_dead_task(connect, servers):
    spec = servers.cluster(workers=2, down=[1])
    connect({"worker": [spec["worker"][0]], "ps": spec["ps"]}).close()
    reachable = connected_spec()
    with pytest.raises(tf.errors.UnavailableError):
        in_background(update_cluster, {**reachable, "worker": spec["worker"]}).result(LIMIT)
    update_cluster(reachable)
    assert tensorflow_reaches(Task("worker", 0))


def test_adding_and_removing_a_function_take_the_library_lock(monkeypatch):
    with patches.function_library_locked():
        lock, methods = patches._LIBRARY_LOCK, set()

    class Recording(contextlib.AbstractContextManager):
        def __enter__(self):
            methods.add(getattr(sys._getframe(1).f_locals.get("method"), "__name__", None))
            lock.acquire()

        def __exit__(self, *exc_info):
            lock.release()

    monkeypatch.setattr(patches, "_LIBRARY_LOCK", Recording())
    concrete = tf.function(lambda: tf.constant(1), autograph=False).get_concrete_function()
    name = concrete.name
    assert "add_c_function" in methods and context.context().has_function(name)
    del concrete
    gc.collect()
    assert "remove_function" in methods and not context.context().has_function(name)


def test_an_executor_can_be_set_for_one_thread(monkeypatch):
    context.ensure_initialized()
    # Python cannot compare executors, but it can tell an asynchronous one from the default.
    marked = patches._PermanentExecutor(pywrap_tfe.TFE_NewExecutor(True, True, 0))
    with patches.own_executor():
        assert not context.is_async()
    monkeypatch.setattr(patches, "_spare_executors", [marked])
    with patches.own_executor():
        assert context.is_async()
        assert not in_background(context.is_async).result(LIMIT)
    assert not context.is_async()
