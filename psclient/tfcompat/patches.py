"""The changes that psclient makes to gRPC's settings and to TensorFlow's eager context.

- `keepalive` sets `TF_GRPC_DEFAULT_OPTIONS` while TensorFlow first connects, and
  `connect_directly` does in a server's process.
- `servers_without_spinning` changes the eager context's config while TensorFlow connects.
- `fail_fast` sets `GRPC_FAIL_FAST`, and leaves it set.
- `function_library_locked` and `function_removal_deferred` replace the three methods by which
  TensorFlow's eager context adds and removes functions.
- `own_executor` replaces the calling thread's executor for the length of a block.

The other patches are beside the code that they belong to. `docs/architecture.md` lists them all.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, executor

from psclient import environment
from psclient.tfcompat.attributes import attributes_set
from psclient.tfcompat.tracing import function_library

_KEEPALIVE = (
    "grpc.keepalive_time_ms=1000,grpc.keepalive_timeout_ms={0},grpc.http2.ping_timeout_ms={0},"
    # Servers hang up on a client that keeps pinging. One ping catches a call sent to a frozen task.
    "grpc.http2.max_pings_without_data=1,"
    "grpc.min_reconnect_backoff_ms=1000"  # which is also the time allowed for a handshake
)
_DIRECT = (
    # By default gRPC obeys http_proxy, https_proxy and grpc_proxy, even for loopback.
    "grpc.enable_http_proxy=0,"
    # By default it keeps to the old address of a name for 30 s, though nothing answers there.
    "grpc.dns_min_time_between_resolutions_ms=500"
)
# A server forgets a client, and its variables, when it has heard nothing from it for 600 s.
_LONGEST_PAUSE_SECONDS = 540
_keepalive_seconds: float | None = None  # set once our keepalive has taken effect


@contextlib.contextmanager
def keepalive(pause_seconds: float) -> Iterator[None]:
    """Turns on gRPC's keepalive, if TensorFlow makes its first connection within this block.

    It also does for that connection what `connect_directly` does.

    TensorFlow holds the interpreter lock while it copies a constant to a task, so one frozen task
    would freeze the whole client. Only keepalive can end that wait. TensorFlow reads the setting
    once, and it is removed afterwards so that child processes do not inherit it.
    See `test_keepalive_ends_a_call_to_a_frozen_task`.

    Args:
        pause_seconds: The longest silence of a task that must not end a request.
    """
    global _keepalive_seconds
    if _is_connected():
        yield
        return
    is_ours = not has_keepalive()
    with environment.restored(environment.GRPC_OPTIONS):
        connect_directly()
        if is_ours:
            environment.add_grpc_options(_KEEPALIVE.format(round(1000 * (pause_seconds + 1))))
        try:
            yield
        finally:
            if is_ours and _is_connected():
                _keepalive_seconds = pause_seconds


def connect_directly() -> None:
    """Has TensorFlow's connections to other tasks use no proxy, and follow a name that moves.

    It must precede the first of them. No other traffic of the process is affected.
    See `test_cluster_traffic_stays_off_the_proxy` and `test_names_that_come_late_and_move`.
    """
    environment.add_grpc_options(_DIRECT)


def servers_without_spinning() -> contextlib.AbstractContextManager[None]:
    """Has a connection that is made in this block tell each server to let idle threads sleep.

    By default they spin for a while, which takes CPU from the tasks that have work.
    TensorFlow sends its own config to the servers. See `test_servers_are_told_not_to_spin`.
    """
    config = context.context().config
    config.experimental.disable_thread_spinning = True
    return attributes_set(context.context(), _config=config)


def has_keepalive() -> bool:
    """Returns whether TensorFlow's connections have keepalive, by our setting or the user's."""
    return bool(_keepalive_seconds) or "keepalive_time_ms" in os.environ.get(
        environment.GRPC_OPTIONS, ""
    )


def check_pause_is_tolerated(ps_timeout: float) -> None:
    """Raises `ValueError` if TensorFlow would give up on a ps in under `ps_timeout` seconds."""
    if ps_timeout > _LONGEST_PAUSE_SECONDS:
        raise ValueError(
            f"ps_timeout must be at most {_LONGEST_PAUSE_SECONDS}, not {ps_timeout}. After a pause "
            "of ten minutes, a TensorFlow server drops its variables."
        )
    if _keepalive_seconds and ps_timeout > _keepalive_seconds:
        raise ValueError(
            f"ps_timeout={ps_timeout} cannot be honoured: TensorFlow keeps the limit of the first "
            f"client in this process, which was {_keepalive_seconds} s. Give it to that client too."
        )


def _is_connected() -> bool:
    server_def = context.get_server_def()
    return bool(server_def and server_def.cluster.job)


def fail_fast() -> None:
    """Makes TensorFlow's requests to a task fail at once when nothing listens there.

    By default the first connection, or a change of the cluster, waits
    for ever for a task that dies meanwhile.
    See `test_fail_fast_ends_a_cluster_update_that_names_a_dead_task`.
    """
    os.environ["GRPC_FAIL_FAST"] = "true"


_LIBRARY_LOCK = threading.RLock()
_dropped_functions: collections.deque[str | bytes] = collections.deque()
_deferring_removals = False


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


@contextlib.contextmanager
def function_removal_deferred() -> Iterator[None]:
    """Keeps each function that is dropped in the block until `remove_dropped_functions` is called.

    A removal waits for every task, and the garbage collector can begin one on any thread and under
    any lock. That thread may be the very one that should evict a frozen task.
    See `test_a_function_dropped_while_a_worker_is_frozen_blocks_nobody`.
    """
    global _deferring_removals
    _install_library_lock()
    _deferring_removals = True
    try:
        yield
    finally:
        _deferring_removals = False
        remove_dropped_functions()


def remove_dropped_functions() -> None:
    """Removes the functions that are waiting for that, from this process and from every task."""
    if _dropped_functions:
        with _LIBRARY_LOCK:
            while _dropped_functions:
                with contextlib.suppress(tf.errors.OpError):  # a lost task has lost it anyway
                    function_library.remove_function(_dropped_functions.popleft())


@functools.cache
def _install_library_lock() -> None:
    def locked(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with _LIBRARY_LOCK:
                remove_dropped_functions()  # a new function may have the name of a dropped one
                return method(*args, **kwargs)

        return call

    def remove_now_or_later(name: str | bytes) -> None:
        (_dropped_functions.append if _deferring_removals else remove_now)(name)

    eager_context, remove_now = context.context(), locked(function_library.remove_function)
    eager_context.add_c_function = locked(function_library.add_c_function)
    eager_context.add_function_def = locked(eager_context.add_function_def)
    eager_context.remove_function = remove_now_or_later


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
