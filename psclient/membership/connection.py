"""Connecting TensorFlow to a cluster."""

from __future__ import annotations

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address
from typing import Any

import portpicker
import tensorflow as tf
from absl import logging

from psclient.clusters import network
from psclient.clusters.spec import Spec, Task, join_address, split_address
from psclient.core.deadline import Deadline
from psclient.errors import ClusterUnavailableError
from psclient.rpc import transport
from psclient.rpc.channel import Channel
from psclient.rpc.health import PROBE_SECONDS
from psclient.rpc.tensors import CLIENT
from psclient.tfcompat.context import connected_spec, update_cluster

_RETRY_SECONDS = 0.05
_SECONDS_BEFORE_WARNING = 10.0
_dropping: threading.Thread | None = None


def connect(
    spec: Spec, variable_partitioner: Any, min_workers: int, timeout: float
) -> tf.distribute.Strategy:
    """Waits for every ps and `min_workers` workers, and connects to those that answer."""
    workers = _await_servers(spec, min_workers, timeout)
    if _dropping:
        _dropping.join()
    # Other jobs are left out: TensorFlow would wait for ever for an evaluator to serve.
    jobs = {"worker": workers, "ps": spec["ps"], CLIENT.job: {0: _own_address(spec)}}
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(jobs), rpc_layer="grpc"
    )
    with transport.keepalive():
        # Connecting afresh to a second cluster leaks 90 threads, and turns the first one's
        # variables into segfaults. Changing the members of the connection does neither.
        if connected_spec().get(CLIENT.job) == jobs[CLIENT.job]:
            update_cluster(jobs)
        strategy = tf.distribute.ParameterServerStrategy(resolver, variable_partitioner)
    if network.is_loopback(jobs[CLIENT.job][0]):
        network.confine_to_loopback(split_address(jobs[CLIENT.job][0])[1])
    return strategy


def disconnect(spec: Spec) -> None:
    """Drops a cluster that is about to end, or TensorFlow would complain of it until exit."""

    def drop() -> None:
        with contextlib.suppress(tf.errors.OpError):
            update_cluster({CLIENT.job: connected_spec()[CLIENT.job]})

    global _dropping
    if connected_spec().get("ps") == spec["ps"]:
        # A server that is stuck holds this up until it ends, which is what comes next.
        _dropping = threading.Thread(target=drop, name="psclient-disconnect", daemon=True)
        _dropping.start()
        _dropping.join(PROBE_SECONDS)


def identify(address: str, timeout: float) -> Task:
    """Waits for a server at `address`, and returns the task that it was started as."""
    deadline = Deadline(timeout)
    with Channel(Task("worker", -1), address) as channel:
        while not (task := channel.identity(min(timeout, PROBE_SECONDS))):
            if deadline.passed():
                raise _unanswered(address, timeout)
            time.sleep(_RETRY_SECONDS)
    return task


def _own_address(spec: Spec) -> str:
    """Where the servers can reach this process, as `py_function` needs them to."""
    if spec.get(CLIENT.job):
        return spec[CLIENT.job][0]
    addresses = [*spec["ps"].values(), *spec["worker"].values()]
    remote = [address for address in addresses if not network.is_loopback(address)]
    # A name may stand for loopback on its own machine, as it does on Debian.
    hosts = (host for host in map(network.host_towards, remote) if not ip_address(host).is_loopback)
    host = next(hosts, "127.0.0.1")
    current = connected_spec().get(CLIENT.job, {}).get(0)
    if current and split_address(current)[0] in (host, "localhost" if not remote else host):
        return current
    return join_address(host, portpicker.pick_unused_port())


def _await_servers(spec: Spec, min_workers: int, timeout: float) -> dict[int, str]:
    """Returns the workers that answer. TensorFlow would wait for the rest, deaf to Ctrl-C."""
    if min_workers > len(spec["worker"]):
        raise ValueError(f"min_workers is {min_workers}, but the spec has {len(spec['worker'])}.")
    deadline, patience = Deadline(timeout), Deadline(_SECONDS_BEFORE_WARNING)
    with ThreadPoolExecutor(64) as pool, contextlib.ExitStack() as channels:
        silent = [
            channels.enter_context(Channel(Task(job, index), address))
            for job in ("ps", "worker")
            for index, address in spec[job].items()
        ]
        while True:
            answers = pool.map(lambda channel: _answers(channel, timeout), silent)
            silent = [channel for channel, up in zip(silent, answers, strict=True) if not up]
            absent = {channel.task for channel in silent}
            workers = {i: at for i, at in spec["worker"].items() if Task("worker", i) not in absent}
            names = ", ".join(map(str, silent))
            if len(workers) >= min_workers and all(task.job == "worker" for task in absent):
                break
            if deadline.passed():
                raise _unanswered(names, timeout)
            if patience.passed():
                logging.warning("Still waiting for %s.", names)
                patience = Deadline(None)
            time.sleep(_RETRY_SECONDS)
    if silent:
        logging.warning("Starting without %s. A worker is admitted as soon as it answers.", names)
    return workers


def _answers(channel: Channel, timeout: float) -> bool:
    task = channel.identity(min(timeout, PROBE_SECONDS))
    if task and task != channel.task:
        raise ValueError(f"The spec has {channel}, but the server there was started as {task}.")
    return task is not None


def _unanswered(names: str, timeout: float) -> ClusterUnavailableError:
    return ClusterUnavailableError(
        f"No TensorFlow server answered within connect_timeout={timeout} s: {names}."
    )
