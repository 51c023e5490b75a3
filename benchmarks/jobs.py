"""Seconds from `run` to a local job's first step, against starting the same servers by hand."""

from __future__ import annotations

import contextlib
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import portpicker

import psclient
from benchmarks.harness import Row, interleave

_SERVER = """
import sys, tensorflow as tf
from psclient.tests.loopback import confine_to_loopback
job, index, port = sys.argv[1], *map(int, sys.argv[2:])
server = tf.distribute.Server({job: {index: f"127.0.0.1:{port}"}}, job, index, "grpc", start=False)
confine_to_loopback(port)
server.start()
print("up", flush=True)
sys.stdin.read()
"""


def by_hand() -> float:
    """Until all three are serving, with no client and no step."""
    with contextlib.ExitStack() as stack:
        began, servers = time.time(), []
        for job, index in ("worker", 0), ("worker", 1), ("ps", 0):
            arguments = job, index, portpicker.pick_unused_port()
            command = [sys.executable, "-c", _SERVER, *map(str, arguments)]
            pipe = subprocess.PIPE
            server = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
            servers.append(stack.enter_context(server))
            stack.callback(server.kill)
        if not all(server.stdout and server.stdout.readline() for server in servers):
            raise RuntimeError("A server did not start.")
        return time.time() - began


def first_step(client: Any) -> float:
    import tensorflow as tf

    with client.strategy.scope():
        steps = tf.Variable(0)
    client.schedule(tf.function(lambda: steps.assign_add(1))).fetch()
    return time.time()


def as_a_job() -> float:
    began = time.time()
    return psclient.run(first_step) - began


def with_a_table(client: Any) -> float:
    """Returns how much longer the first step on a stored table takes than that on a second one."""
    import keras
    import tensorflow as tf

    def seconds(make: Callable[..., Any]) -> float:
        with client.strategy.scope():
            table = make(tf.zeros([100, 4]))
        step = tf.function(lambda: table.assign_add(keras.ops.take(table, tf.range(100), 0)))
        began = time.perf_counter()
        client.schedule(step).fetch()
        return time.perf_counter() - began

    seconds(tf.Variable)  # what any first step costs
    return seconds(keras.Variable) - seconds(keras.Variable)


def run(only: str) -> Iterator[Row]:
    theirs, mine = interleave(by_hand, as_a_job, runs=3)
    yield Row("first step", mine / theirs, "×", f"{mine:.1f} against {theirs:.1f} s", at_most=1.3)
    (loading,) = interleave(lambda: psclient.run(with_a_table), runs=3)
    yield Row("loading the store's kernels", loading, "s", at_most=2)
