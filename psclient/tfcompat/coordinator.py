"""What a `ParameterServerStrategy` expects of its coordinator."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import ps_values
from tensorflow.python.distribute.coordinator import coordinator_context, remote_value, values

from psclient.tfcompat.context import own_executor
from psclient.tfcompat.heap import instances_of


class CoordinatorHooks:
    """The methods by which lookup tables and per-worker variables find their copies."""

    create_per_worker_resource: Callable[..., Any]

    def _create_per_worker_resources(self, fn: Any, args: Any = None, kwargs: Any = None) -> Any:
        return self.create_per_worker_resource(fn, args, kwargs)

    _create_per_worker_variables = _create_per_worker_resources


class PerWorkerHooks(values.PerWorkerValues):
    """Lets TensorFlow index a per-worker value by worker."""

    replicas: Any

    def __init__(self) -> None:
        """The base class would fix the set of workers."""

    @property
    def _values(self) -> Any:
        return self.replicas


class ReplicaHooks(remote_value.RemoteValue):
    """Lets TensorFlow read one worker's copy. `value` raises what there is to raise."""

    value: Callable[[], Any]
    _status = remote_value.RemoteValueStatus.READY

    def _get_error(self) -> None:
        return None

    def _get_values(self) -> Any:
        return self.value()


def attach_coordinator(strategy: Any, client: Any) -> None:
    """Makes `client` the strategy's coordinator, and the heir of any that it had."""
    previous = strategy._cluster_coordinator
    if isinstance(previous, tf.distribute.coordinator.ClusterCoordinator):
        previous.join()
        previous._cluster.stop()
    strategy._cluster_coordinator = client
    strategy.extended._used_with_coordinator = True
    if previous is None:
        return
    for thing in instances_of((ps_values.DistributedTable, ps_values.PerWorkerVariable)):
        if vars(thing).get("_coordinator") is not previous:
            continue
        thing._coordinator = client
        if isinstance(thing, ps_values.DistributedTable):
            thing._distributed_table = None
            thing._maybe_build_distributed_table()
        elif thing._per_worker_vars:
            thing._per_worker_vars = None
            thing._maybe_create_per_worker_vars()


def resolver_of(strategy: Any) -> Any:
    return strategy._cluster_resolver


@contextlib.contextmanager
def tracing_scope(strategy: Any) -> Iterator[None]:
    """The strategy's scope, without its warning that a function is not being scheduled."""
    extended = strategy.extended
    before, extended._being_scheduled = extended._being_scheduled, True
    try:
        with strategy.scope():
            yield
    finally:
        extended._being_scheduled = before


@contextlib.contextmanager
def dispatching_to(worker: Any) -> Iterator[None]:
    """Tells this thread's TensorFlow calls which `worker.worker_index` they are for."""
    local = coordinator_context._dispatch_context
    before = coordinator_context.get_current_dispatch_context()
    local.current = coordinator_context.DispatchContext(worker)
    try:
        with own_executor():
            yield
    finally:
        local.current = before


def dispatch_target() -> Any:
    """The `worker` of the enclosing `dispatching_to`, or `None`."""
    current = coordinator_context.get_current_dispatch_context()
    return current and current.worker
