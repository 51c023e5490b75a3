"""From any kind of `target` to a connected strategy."""

from __future__ import annotations

import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import portpicker
import tensorflow as tf
from absl import logging

from psclient.clusters import network
from psclient.clusters.base import Cluster
from psclient.clusters.spec import Spec, Task, join_address, parse_spec, split_address
from psclient.core.deadline import Deadline
from psclient.errors import ClusterUnavailableError
from psclient.runtime import _private
from psclient.runtime.tensors import CLIENT
from psclient.runtime.wire import Channel

_SECONDS_BEFORE_WARNING = 10.0


def spec_of(target: Any) -> Spec:
    """The checked spec of any target but a strategy."""
    if isinstance(target, Cluster):
        return target.spec
    if isinstance(target, tf.distribute.cluster_resolver.ClusterResolver):
        check_role(target.task_type)
        target = target.cluster_spec()
    if isinstance(target, tf.train.ClusterSpec):
        target = target.as_dict()
    if not isinstance(target, Mapping):
        raise ValueError(
            "target must be a psclient cluster, a ParameterServerStrategy, a ClusterResolver, a "
            f"ClusterSpec, a dict or None, not {target!r}."
        )
    return parse_spec(target)


def check_role(job: str | None) -> None:
    if job in ("worker", "ps"):
        raise ValueError(
            f'This process is configured as a "{job}" task, which should run a server. Make the '
            'client in the "chief" task.'
        )


def check_connected(strategy: tf.distribute.Strategy) -> None:
    ours = parse_spec(_private.strategy_spec(strategy).as_dict())["ps"]
    if ours != _private.connected_spec().get("ps"):
        raise ValueError(
            "This strategy is no longer connected: the process has connected to another cluster "
            "since. Pass its cluster or spec instead, and make the variables again."
        )


def connect(spec: Spec, variable_partitioner: Any, timeout: float) -> tf.distribute.Strategy:
    """Waits for the servers, and connects TensorFlow to them."""
    _await_servers(spec, timeout)
    # Other jobs are left out: TensorFlow would wait for ever for an evaluator to serve.
    jobs = {"worker": spec["worker"], "ps": spec["ps"], CLIENT.job: {0: _own_address(spec)}}
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(jobs), rpc_layer="grpc"
    )
    strategy = tf.distribute.ParameterServerStrategy(resolver, variable_partitioner)
    if network.is_loopback(jobs[CLIENT.job][0]):
        network.confine_to_loopback(split_address(jobs[CLIENT.job][0])[1])
    return strategy


def _own_address(spec: Spec) -> str:
    """Where the servers can reach this process, as `py_function` needs them to."""
    if spec.get(CLIENT.job):
        return spec[CLIENT.job][0]
    connected = _private.connected_spec()
    if all(connected.get(job) == spec[job] for job in ("worker", "ps")):
        return connected[CLIENT.job][0]  # TensorFlow then keeps its connection, and leaks nothing
    addresses = [*spec["ps"].values(), *spec["worker"].values()]
    remote = [address for address in addresses if not network.is_loopback(address)]
    host = network.host_towards(remote[0]) if remote else "127.0.0.1"
    return join_address(host, portpicker.pick_unused_port())


def _await_servers(spec: Spec, timeout: float) -> None:
    """TensorFlow would wait for ever, and deaf to Ctrl-C, for a server that is not there."""
    deadline, patience = Deadline(timeout), Deadline(_SECONDS_BEFORE_WARNING)
    channels = [
        Channel(Task(job, index), address)
        for job in ("ps", "worker")
        for index, address in spec[job].items()
    ]
    silent = channels
    pool = ThreadPoolExecutor(64)
    try:
        while True:
            answers = pool.map(lambda channel: channel.answers(min(timeout, 2.0)), silent)
            silent = [channel for channel, up in zip(silent, answers, strict=True) if not up]
            if not silent:
                return
            names = ", ".join(map(str, silent))
            if deadline.passed():
                raise ClusterUnavailableError(
                    f"No TensorFlow server answered within connect_timeout={timeout} s: {names}."
                )
            if patience.passed():
                logging.warning("Still waiting for %s.", names)
                patience = Deadline(None)
            time.sleep(0.05)
    finally:
        for channel in channels:
            channel.close()
        pool.shutdown(cancel_futures=True)
