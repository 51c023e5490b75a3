"""Turns each kind of `target` that a client accepts into one form, the `Target`."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from psclient.cluster.gate import tokens
from psclient.cluster.spec import (
    Spec,
    Task,
    acts_as_chief,
    parse_spec,
    read_resolver,
    read_tf_config,
    tf_config_is_sparse,
)
from psclient.launch.base import Cluster, ClusterControls, controls_of
from psclient.launch.engines.local import start_own_worker
from psclient.launch.local import LocalCluster
from psclient.launch.slurm import step as slurm
from psclient.membership import connection, dynamic_workers
from psclient.tfcompat import patches
from psclient.tfcompat.context import connected_spec
from psclient.tfcompat.coordinator import resolver_of


@dataclass(frozen=True)
class Target:
    """The cluster that a client is to use, however the user described it.

    Attributes:
        spec: Its tasks at the start.
        lookup: Returns its current tasks. It is set if they can move.
        cluster: Set if psclient started the servers.
        strategy: Set if the user has connected already.
        sparse: Whether there may be more workers than `spec` has, which must be searched for.
    """

    spec: Spec
    lookup: Callable[[], Spec] | None = None
    cluster: ClusterControls | None = None
    strategy: tf.distribute.Strategy | None = None
    sparse: bool = False

    def connect(
        self, partitioner: Any, min_workers: int, timeout: float, ps_timeout: float
    ) -> tf.distribute.Strategy:
        """Connects TensorFlow, unless the user has done so, and returns the strategy."""
        if self.strategy and partitioner is not None:
            raise ValueError("Give variable_partitioner to the strategy's own constructor.")
        patches.check_pause_is_tolerated(ps_timeout)
        for index in range(min_workers) if self.sparse else ():
            if address := dynamic_workers.address_of(index, self.spec["worker"][0]):
                self.spec["worker"].setdefault(index, address)
        tokens.held(store=not self.cluster)  # the servers may start later, and find it
        if self.strategy:
            connection.adopt()
        strategy = self.strategy or connection.connect(
            self.spec, partitioner, min_workers, timeout, ps_timeout
        )
        patches.fail_fast()
        if self.cluster and self.lookup:
            self.cluster.subscribe(functools.partial(_disconnect_at_end, self.lookup))
        if not patches.has_keepalive():
            warnings.warn(
                "TensorFlow was connected before psclient could turn on gRPC keepalive. A frozen "
                "task is still detected, but making a variable or a dataset on it in the seconds "
                "before that blocks this process until the task thaws or dies. To rule that out, "
                "pass the cluster resolver to psclient.Client, and use client.strategy.",
                stacklevel=3,
            )
        return strategy

    def follow(
        self, changed: Callable[[Spec], None], ending: Callable[[], None]
    ) -> Callable[[], None]:
        """Subscribes to changes of the cluster, and returns a function that unsubscribes.

        Args:
            changed: Called with the new spec when the cluster's tasks change.
            ending: Called when the cluster is about to close.
        """
        if self.sparse:
            return dynamic_workers.search(self.spec, changed)
        if not self.cluster:
            return lambda: None
        return self.cluster.subscribe(lambda spec: changed(spec) if spec else ending())


def resolve(target: Any, cleanup: contextlib.ExitStack) -> Target:
    """Returns the `Target` for the user's argument. `cleanup` closes a cluster that it starts."""
    if target is None and (configured := read_tf_config()):
        spec, task = configured
        _take_role(spec, task)
        return Target(spec, sparse=tf_config_is_sparse() and 0 in spec["worker"])
    if target is None:
        slurm.refuse_private_cluster("psclient.Client()", "pass it a psclient.LocalCluster()")
        target = cleanup.enter_context(LocalCluster())
    if isinstance(target, Cluster):
        return Target(target.spec, lambda: target.spec, cluster=controls_of(target))
    if isinstance(target, tf.distribute.ParameterServerStrategy):
        return _target_from_strategy(target)
    if isinstance(target, tf.distribute.cluster_resolver.ClusterResolver):
        spec, task = read_resolver(target)
        _take_role(spec, task)
        return Target(parse_spec(spec), functools.partial(_spec_from, target))
    if isinstance(target, tf.train.ClusterSpec):
        target = target.as_dict()
    if not isinstance(target, Mapping):
        raise ValueError(
            "target must be a psclient cluster, a ParameterServerStrategy, a ClusterResolver, a "
            f"ClusterSpec, a dict or None, not {target!r}."
        )
    return Target(parse_spec(target))


def _target_from_strategy(strategy: tf.distribute.ParameterServerStrategy) -> Target:
    resolver = resolver_of(strategy)
    spec = _spec_from(resolver)
    if spec["ps"] != connected_spec().get("ps"):
        raise ValueError(
            "This strategy is no longer connected: its cluster has closed, or the process has "
            "connected to another. Pass a cluster or a spec instead, and make the variables again."
        )
    return Target(spec, functools.partial(_spec_from, resolver), strategy=strategy)


def _spec_from(resolver: tf.distribute.cluster_resolver.ClusterResolver) -> Spec:
    return parse_spec(resolver.cluster_spec().as_dict())


def _take_role(spec: Spec, task: Task | None) -> None:
    """Checks that `task` may have a client. If it is also a worker, starts that server."""
    if task and task.job in ("worker", "ps") and not acts_as_chief(spec, task):
        raise ValueError(
            f'This process is configured as a "{task.job}" task, which should run a server. Make '
            'the client in the "chief" task or, if there is none, in worker 0.'
        )
    parse_spec(spec)
    if task and task.job == "worker":
        start_own_worker(spec)


def _disconnect_at_end(lookup: Callable[[], Spec], spec: Spec) -> None:
    if not spec:
        with contextlib.suppress(RuntimeError):  # its servers have gone already
            connection.disconnect(lookup())
