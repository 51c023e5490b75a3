"""TensorFlow's eager context: the cluster that it is connected to, and its executors."""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, executor


def context_id() -> int:
    """The name under which this process's connection is known on every server."""
    return pywrap_tfe.TFE_GetContextId(context.context()._handle)


def connected_spec() -> dict[str, dict[int, str]]:
    """The tasks that TensorFlow is connected to, this process among them."""
    server_def = context.get_server_def()
    return {job.name: dict(job.tasks) for job in server_def.cluster.job} if server_def else {}


def update_cluster(spec: Mapping[str, Mapping[int, str]]) -> None:
    """Connects to exactly these tasks. Those that stay keep all that they hold."""
    server_def = copy.deepcopy(context.get_server_def())
    server_def.cluster.CopyFrom(
        tf.train.ClusterSpec({job: tasks for job, tasks in spec.items() if tasks}).as_cluster_def()
    )
    server_def.ClearField("cluster_device_filters")
    _lock_the_function_library()
    with _LIBRARY_LOCK:
        context.update_server_def(server_def)


class _Executor(executor.Executor):
    def __del__(self) -> None:
        """Never freed, since a change of the cluster may be looking at any of them."""


_spare_executors: list[_Executor] = []


@contextlib.contextmanager
def own_executor() -> Iterator[None]:
    """Threads share one executor, in which one's failed remote op can fail another's next op.

    Unlike `context.executor_scope`, this waits for nothing, so no frozen task can block it.
    """
    default = _default_executor()
    try:
        ours = _spare_executors.pop()
    except IndexError:
        ours = _Executor(pywrap_tfe.TFE_NewExecutor(False, True, 0))  # synchronous
    context.context().executor = ours
    try:
        yield
    finally:
        context.context().executor = default
        _spare_executors.append(ours)


@functools.cache
def _default_executor() -> _Executor:
    return _Executor(pywrap_tfe.TFE_ContextGetExecutorForThread(context.context()._handle))


_LIBRARY_LOCK = threading.RLock()


@functools.cache
def _lock_the_function_library() -> None:
    """A function that is registered on the tasks while they change fails, in whoever traced it."""

    def locked(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with _LIBRARY_LOCK:
                return method(*args, **kwargs)

        return call

    for name in ("add_c_function", "add_function_def", "remove_function"):
        setattr(context.context(), name, locked(getattr(context.context(), name)))
