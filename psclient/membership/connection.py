"""Connects TensorFlow to a cluster when a client starts, and disconnects it at the end."""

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

from psclient import background
from psclient.cluster import network
from psclient.cluster.gate import tokens, user_agent
from psclient.cluster.spec import Spec, Task, join_address, server_addresses, split_address
from psclient.core.deadline import Deadline
from psclient.errors import ClusterUnavailableError
from psclient.membership.invitations import Invitations
from psclient.membership.own_server import OwnServer
from psclient.process_state import PROCESS
from psclient.rpc.channel import Channel, is_token_refusal
from psclient.rpc.health import DEFAULT_PS_TIMEOUT_SECONDS
from psclient.rpc.tensors import CLIENT, task_of
from psclient.tfcompat import error_texts, patches
from psclient.tfcompat.context import (
    connected_spec,
    failed_connection_forgotten,
    has_functions,
    make_first_constant,
    update_cluster,
)
from psclient.timings import TIMINGS

_RETRY_SECONDS = 0.05
_LONGEST_RETRY_SECONDS = 0.5
_SECONDS_BEFORE_WARNING = 10.0


def connect(
    spec: Spec, variable_partitioner: Any, min_workers: int, timeout: float, ps_timeout: float
) -> tf.distribute.Strategy:
    """Waits for every ps and `min_workers` workers, and connects to the tasks that answer."""
    deadline = Deadline(timeout)
    # Ctrl-C cannot interrupt TensorFlow while it connects, so it must never wait for a task.
    patches.fail_fast()
    while True:
        workers = _await_servers(spec, min_workers, timeout, deadline)
        try:
            # Only the workers that answer, since the name of another may not resolve yet.
            return _connect({**spec, "worker": workers}, variable_partitioner, ps_timeout)
        except tf.errors.UnauthenticatedError as error:
            raise _stale_token_error(error) if is_token_refusal(error) else error from None
        except tf.errors.UnavailableError as error:
            if deadline.passed():
                raise _no_answer_error(" ".join(error.message.split()), timeout) from None
        time.sleep(_LONGEST_RETRY_SECONDS)


def _connect(spec: Spec, variable_partitioner: Any, ps_timeout: float) -> tf.distribute.Strategy:
    """Makes one try at connecting TensorFlow to the workers and ps tasks of `spec`."""
    own_server = PROCESS.part(OwnServer)
    if own_server.disconnecting:
        own_server.disconnecting.join()
    own_server.adopt(connected_spec())  # the user may have made a strategy, and kept it
    own_address = _own_address(spec)
    # Other jobs are left out: TensorFlow would wait for ever for an evaluator to serve.
    jobs = {"worker": spec["worker"], "ps": spec["ps"], CLIENT.job: {0: own_address}}
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(jobs), rpc_layer="grpc"
    )
    pause_seconds = max(ps_timeout, DEFAULT_PS_TIMEOUT_SECONDS)
    with contextlib.ExitStack() as stack:
        stack.enter_context(patches.keepalive(pause_seconds))
        stack.enter_context(user_agent.shown())
        stack.enter_context(failed_connection_forgotten())
        stack.enter_context(patches.servers_without_spinning())
        # Connecting afresh to a second cluster leaks 90 threads, and turns the first one's
        # variables into segfaults. Changing the tasks of the existing connection does neither.
        # See test_with_no_target_the_client_owns_a_cluster.
        if connected_spec().get(CLIENT.job) == jobs[CLIENT.job]:
            kept = connected_spec().get("ps", {}).items() & spec["ps"].items()
            if 0 < len(kept) < len(spec["ps"]):
                # A ps hears of other ps tasks only when a worker is added.
                # See test_each_lookup_moves_only_its_rows_and_trains_as_in_keras.
                update_cluster({**jobs, "worker": {}})
            update_cluster(jobs)
        has_unsent_functions = not connected_spec() and has_functions()
        with own_server.guarded(own_address):
            strategy = tf.distribute.ParameterServerStrategy(resolver, variable_partitioner)
        PROCESS.part(Invitations).update(jobs)
        if has_unsent_functions:
            # TensorFlow sends existing functions only to tasks that are added to a connection.
            # See test_what_was_made_before_the_client_works_or_says_what_to_do.
            update_cluster({CLIENT.job: jobs[CLIENT.job]})
            update_cluster(jobs)
        make_first_constant()  # now, when every task has just answered
    return strategy


def adopt() -> None:
    """Protects the client's own server, when the user has connected TensorFlow."""
    PROCESS.part(OwnServer).adopt(connected_spec())
    PROCESS.part(Invitations).update(connected_spec())


def change_tasks(spec: Spec) -> None:
    """Connects TensorFlow to exactly these tasks, and has the gates admit the plain ones."""
    PROCESS.part(Invitations).update(spec)
    update_cluster(spec)


def disconnect(spec: Spec) -> None:
    """Disconnects TensorFlow from a cluster that is about to end.

    Otherwise TensorFlow would log errors about the missing servers until the process exits.
    """

    def drop() -> None:
        with contextlib.suppress(tf.errors.OpError):
            change_tasks({CLIENT.job: connected_spec()[CLIENT.job]})

    if connected_spec().get("ps") == spec["ps"]:
        # A stuck server blocks the update until it is ended, so do not wait long for that here.
        own_server = PROCESS.part(OwnServer)
        own_server.disconnecting = background.thread("disconnect", drop)
        own_server.disconnecting.start()
        own_server.disconnecting.join(TIMINGS.probe)
        own_server.close_gates()


def identify(address: str, timeout: float, token: str | None) -> Task:
    """Waits for a server at `address`, and returns the task that it was started as."""
    deadline = Deadline(timeout)
    with contextlib.closing(_Probe(Task("worker", -1), address, token)) as probe:
        while not (task := probe.identity(min(timeout, TIMINGS.probe))):
            if deadline.passed():
                raise _no_answer_error(address, timeout)
            time.sleep(_LONGEST_RETRY_SECONDS)
    return task


def _own_address(spec: Spec) -> str:
    """Returns an address at which the servers can reach this process, as `py_function` needs."""
    if spec.get(CLIENT.job):
        return spec[CLIENT.job][0]
    remote = [at for at in server_addresses(spec).values() if not network.is_loopback(at)]
    # A host name may resolve to loopback on its own machine, as on Debian. Skip such a host.
    hosts = (
        host
        for host in map(network.own_address_towards, remote)
        if not ip_address(host).is_loopback
    )
    host = next(hosts, "127.0.0.1")
    current = connected_spec().get(CLIENT.job, {}).get(0)
    if current and split_address(current)[0] in (host, "localhost" if not remote else host):
        return current
    return join_address(host, portpicker.pick_unused_port())


def _await_servers(
    spec: Spec, min_workers: int, timeout: float, deadline: Deadline
) -> dict[int, str]:
    """Waits for every ps and `min_workers` workers, and returns the workers that answer.

    TensorFlow must be given only those: it cannot connect unless every task answers.
    See test_a_worker_that_is_down_at_the_start.
    """
    if min_workers > len(spec["worker"]):
        raise ValueError(f"min_workers is {min_workers}, but the spec has {len(spec['worker'])}.")
    warning_due, pause = Deadline(_SECONDS_BEFORE_WARNING), _RETRY_SECONDS
    with ThreadPoolExecutor(64) as pool, contextlib.ExitStack() as probes:
        silent = [
            probes.enter_context(contextlib.closing(_Probe(task, address)))
            for task, address in server_addresses(spec).items()
        ]
        while True:
            answers = pool.map(lambda probe: probe.answers(min(timeout, TIMINGS.probe)), silent)
            silent = [probe for probe, up in zip(silent, answers, strict=True) if not up]
            absent = {probe.channel.task for probe in silent}
            workers = {i: at for i, at in spec["worker"].items() if Task("worker", i) not in absent}
            names = ", ".join(str(probe.channel) for probe in silent)
            if len(workers) >= min_workers and all(task.job == "worker" for task in absent):
                break
            if deadline.passed():
                raise _no_answer_error(names, timeout)
            if warning_due.passed():
                logging.warning("Still waiting for %s.", names)
                warning_due = Deadline(None)
            time.sleep(pause := min(1.2 * pause, _LONGEST_RETRY_SECONDS))
    if silent:
        logging.warning("Starting without %s. A worker is admitted as soon as it answers.", names)
    return workers


class _Probe:
    """Asks again and again whether one task has started. One thread asks, and any may close it.

    A channel whose name has not resolved waits ever longer before it asks again, up to two
    minutes. So one that has failed is replaced. One that is merely slow is kept.
    """

    def __init__(self, task: Task, address: str, token: str | None = None) -> None:
        self.channel = Channel(task, address, token=token)
        self._closed = False
        self._lock = threading.Lock()

    def answers(self, timeout: float) -> bool:
        """Returns whether the task answers, and raises if another one does."""
        if (task := self.identity(timeout)) and task != self.channel.task:
            text = f"The spec has {self.channel}, but the server there was started as {task}."
            raise ValueError(text)
        return task is not None

    def identity(self, timeout: float) -> Task | None:
        channel, deadline = self.channel, Deadline(timeout)
        task = channel.identity(timeout)
        with self._lock:
            if not task and not deadline.passed() and not self._closed:
                channel.close()
                self.channel = Channel(channel.task, channel.address, token=channel.token)
        return task

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self.channel.close()


def _no_answer_error(names: str, timeout: float) -> ClusterUnavailableError:
    return ClusterUnavailableError(
        f"No TensorFlow server answered within connect_timeout={timeout} s: {names}."
    )


def _stale_token_error(error: tf.errors.OpError) -> PermissionError:
    """Returns the error for a task that admits psclient's connections but not TensorFlow's."""
    task = error_texts.first_task_name(error.message)
    return PermissionError(
        f"{task_of(task) if task else 'A task'} is up, but TensorFlow cannot show it the token: "
        "it keeps the token that this process had when it first connected to any cluster. Set "
        f"{tokens.VARIABLE} before that, or start a new process."
    )
