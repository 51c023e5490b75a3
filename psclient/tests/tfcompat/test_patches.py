"""What psclient changes in the process still has the effect that it is there for."""

import contextlib
import ctypes
import functools
import gc
import os
import sys

import pytest
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context

from psclient.cluster.spec import Task
from psclient.rpc.health import tensorflow_reaches
from psclient.tests.support import LIMIT, in_background, run_python
from psclient.tfcompat import patches
from psclient.tfcompat.context import connected_spec, update_cluster
from psclient.tfcompat.tracing import function_library


@pytest.mark.slow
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


def test_a_functions_address_can_be_read():
    concrete = tf.function(lambda: 1, autograph=False).get_concrete_function()
    name_at = function_library._c_function("TF_FunctionName", ctypes.c_char_p, ctypes.c_void_p)
    function = context.context().get_c_function(concrete.name)
    with function.get() as wrapper:
        assert name_at(function_library.wrapped_pointer(wrapper)) == concrete.name


@pytest.mark.parametrize("offset", [0, 8, 32], ids=["no address", "the type", "another field"])
def test_a_wrong_guess_at_a_pointer_is_noticed_and_not_used(monkeypatch, offset):
    assert function_library.can_read_pointers()
    unknown = functools.cache(function_library.can_read_pointers.__wrapped__)
    monkeypatch.setattr(function_library, "can_read_pointers", unknown)
    monkeypatch.setattr(function_library, "_POINTER_OFFSET", offset)
    monkeypatch.setattr(function_library, "_add", None)
    with patches.function_library_locked(), pytest.warns(RuntimeWarning, match="does not know"):
        assert tf.function(lambda: tf.constant(offset) + 1, autograph=False)() == offset + 1


def test_a_removal_and_a_lookup_of_functions_do_not_deadlock():
    script = """
import gc, threading, tensorflow as tf
from tensorflow.python.eager import context
from psclient.tfcompat import patches
gc.freeze()
with patches.function_removal_deferred():
    for _ in range(50):
        tf.function(lambda: tf.constant(1) + 1, autograph=False).get_concrete_function()
    gc.collect()
    remover = threading.Thread(target=patches.remove_dropped_functions)
    remover.start()
    while remover.is_alive():
        context.context().has_function("absent")
    assert not context.context().list_function_names()
"""
    run_python(script, warm=True)  # in its own process, since the deadlock would stop every thread
