"""What psclient changes in the client's process.

For the whole process, in this module:

- `keepalive` sets `TF_GRPC_DEFAULT_OPTIONS` while TensorFlow first connects.
- `fail_fast` sets `GRPC_FAIL_FAST`, and leaves it set.
- `function_library_locked` puts a lock round three methods of TensorFlow's eager context.
- `own_executor` replaces the calling thread's executor for the length of a block.

Beside the code that they belong to:

- `coordinator.attach_coordinator` makes the client the coordinator of its strategy.
- `partitioning` replaces two methods of that strategy, and wraps
  `TrackableSaveable.restore` for the whole process.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, executor

KEEPALIVE = (
    "grpc.keepalive_time_ms=1000,grpc.keepalive_timeout_ms=3000,grpc.http2.ping_timeout_ms=3000,"
    # Servers hang up on a client that keeps pinging. One ping catches a call sent to a frozen task.
    "grpc.http2.max_pings_without_data=1,"
    "grpc.min_reconnect_backoff_ms=1000"  # which is also the time allowed for a handshake
)
_GRPC_OPTIONS = "TF_GRPC_DEFAULT_OPTIONS"
_keepalive_applied = False


@contextlib.contextmanager
def keepalive() -> Iterator[None]:
    """Turns on gRPC's keepalive, if TensorFlow makes its first connection within this block.

    Tracing registers each new function on every task while it holds the GIL, so one frozen task
    would freeze the whole client. Only keepalive can end that wait. TensorFlow reads the setting
    once, and it is removed afterwards so that child processes do not inherit it.
    See `test_keepalive_ends_a_call_to_a_frozen_task`.
    """
    global _keepalive_applied
    users_options = os.environ.get(_GRPC_OPTIONS)
    if _is_connected() or has_keepalive():
        yield
        return
    os.environ[_GRPC_OPTIONS] = ",".join(filter(None, [KEEPALIVE, users_options]))
    try:
        yield
    finally:
        _keepalive_applied = _is_connected()
        if users_options is None:
            del os.environ[_GRPC_OPTIONS]
        else:
            os.environ[_GRPC_OPTIONS] = users_options


def has_keepalive() -> bool:
    """Returns whether TensorFlow's connections have keepalive, by our setting or the user's."""
    return _keepalive_applied or "keepalive_time_ms" in os.environ.get(_GRPC_OPTIONS, "")


def _is_connected() -> bool:
    server_def = context.get_server_def()
    return bool(server_def and server_def.cluster.job)


def fail_fast() -> None:
    """Makes TensorFlow's requests to a task fail at once when nothing listens there.

    By default a change of the cluster waits for ever for a task that dies meanwhile.
    See `test_fail_fast_ends_a_cluster_update_that_names_a_dead_task`.
    """
    os.environ["GRPC_FAIL_FAST"] = "true"


_LIBRARY_LOCK = threading.RLock()


@contextlib.contextmanager
def function_library_locked() -> Iterator[None]:
    """Makes other threads wait until the block ends before they add or remove a traced function.

    TensorFlow registers each new function on every task. If the set of tasks changes meanwhile,
    the thread that traced gets an error. The first use of this installs the lock for good.
    See `test_adding_and_removing_a_function_take_the_library_lock`.
    """
    _install_library_lock()
    with _LIBRARY_LOCK:
        yield


@functools.cache
def _install_library_lock() -> None:
    def locked(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with _LIBRARY_LOCK:
                return method(*args, **kwargs)

        return call

    for name in ("add_c_function", "add_function_def", "remove_function"):
        setattr(context.context(), name, locked(getattr(context.context(), name)))


class _PermanentExecutor(executor.Executor):
    """An executor of eager ops that is never freed."""

    def __del__(self) -> None:
        """Frees nothing, because a change of the cluster may be waiting on any executor."""


_spare_executors: list[_PermanentExecutor] = []


@contextlib.contextmanager
def own_executor() -> Iterator[None]:
    """Runs this thread's eager ops on an executor that no other thread is using.

    By default all threads share one, in which a failed remote op of one thread can fail the next
    op of another. Unlike TensorFlow's `executor_scope`, this does not wait for pending ops at its
    end, so a frozen task cannot block it. See `test_an_executor_can_be_set_for_one_thread`.
    """
    default = _default_executor()
    try:
        private = _spare_executors.pop()
    except IndexError:
        private = _PermanentExecutor(pywrap_tfe.TFE_NewExecutor(False, True, 0))  # synchronous
    context.context().executor = private
    try:
        yield
    finally:
        context.context().executor = default
        _spare_executors.append(private)


@functools.cache
def _default_executor() -> _PermanentExecutor:
    return _PermanentExecutor(pywrap_tfe.TFE_ContextGetExecutorForThread(context.context()._handle))
