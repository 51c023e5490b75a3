"""Being one worker or ps: a TensorFlow server in this process."""

from __future__ import annotations

import os
import threading
import time
from typing import Any

import portpicker
import tensorflow as tf
from absl import logging

from psclient.clusters import network
from psclient.clusters.process.task_pipe import TaskPipe
from psclient.clusters.spec import Task, join_address, parse_spec, read_tf_config, split_address

FAREWELL_QUEUE = "psclient-farewell"
"""A client that has finished puts a number on the queue of this name, on each server."""

_EXIT_DELAY_SECONDS = 1.0  # for that client to free what it holds
_PORT_TRIES = 3


def start_server(task: Task, address: str) -> tf.distribute.Server:
    """Starts a server that answers on loopback only if `address` is there.

    It needs no other task's address: a client tells it those when it connects.
    """
    server = tf.distribute.Server(
        {task.job: {task.index: address}}, task.job, task.index, protocol="grpc", start=False
    )
    if network.is_loopback(address):
        network.confine_to_loopback(split_address(address)[1])
    server.start()
    return server


def run_server(pipe: TaskPipe, former_address: str | None) -> None:
    """A task of an engine. It takes its predecessor's port if that is free."""
    if pipe.task.job == "ps":
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    port = split_address(former_address)[1] if former_address else None
    for tries_left in reversed(range(_PORT_TRIES)):
        port = port or portpicker.pick_unused_port()
        try:
            server = start_server(pipe.task, join_address(pipe.host, port))
            break
        except tf.errors.OpError:  # somebody else may take a port between picking and binding
            port = None
            if not tries_left:
                raise
    pipe.announce_started(port)
    server.join()


def serve(
    spec: Any = None,
    job: str | None = None,
    index: int | None = None,
    *,
    exit_when_done: bool = False,
) -> None:
    """Makes this process one worker or ps, until it is interrupted.

    Args:
        spec: The cluster, as a dict or a `tf.train.ClusterSpec`. Only this task's entry is used.
        job: `"worker"` or `"ps"`.
        index: The task's index. These three default to what `TF_CONFIG` says.
        exit_when_done: Return when a client that used this server has closed without an error.
    """
    task, address = _own_task_and_address(spec, job, index)
    try:
        server = start_server(task, address)
    except tf.errors.OpError:
        raise OSError(f"{task} cannot listen at {address}. Is that port in use?") from None
    logging.info("%s is serving at %s.", task, address)
    # Unlike TensorFlow's own waits, these can be interrupted by Ctrl-C.
    if not exit_when_done:
        threading.Event().wait()
    waiter = threading.Thread(target=_wait_for_job_done, args=(server,), daemon=True)
    waiter.start()
    waiter.join()


def _own_task_and_address(spec: Any, job: str | None, index: int | None) -> tuple[Task, str]:
    configured, own = (read_tf_config() if None in (spec, job, index) else None) or (None, None)
    if spec is None and configured is None:
        raise ValueError("serve needs the cluster's spec, as an argument or in TF_CONFIG.")
    spec = spec.as_dict() if isinstance(spec, tf.train.ClusterSpec) else spec
    jobs = configured if spec is None else parse_spec(spec, whole=False)
    job = job or (own.job if own else None)
    if job not in ("worker", "ps"):
        raise ValueError(f'serve needs job to be "worker" or "ps", not {job!r}.')
    task = Task(job, (own.index if own and own.job == job else 0) if index is None else index)
    if not jobs or task.index not in jobs.get(job, ()):
        raise ValueError(f"The cluster has no {task}. It has {jobs}.")
    return task, jobs[job][task.index]


def _wait_for_job_done(server: tf.distribute.Server) -> None:
    with tf.Graph().as_default(), tf.compat.v1.Session(server.target) as session:
        with tf.device("CPU:0"):
            session.run(tf.queue.FIFOQueue(-1, tf.int64, shared_name=FAREWELL_QUEUE).dequeue())
    time.sleep(_EXIT_DELAY_SECONDS)
