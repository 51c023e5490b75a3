"""Seconds from `run` to a local job's first step, against starting the same servers by hand."""

from __future__ import annotations

import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator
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


def run(only: str) -> Iterator[Row]:
    theirs, mine = interleave(by_hand, as_a_job, runs=3)
    yield Row("first step", mine / theirs, "×", f"{mine:.1f} against {theirs:.1f} s", at_most=1.3)
