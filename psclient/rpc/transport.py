"""Keeping TensorFlow's own connections from hanging.

Closures travel over our links, but tracing, variables and dataset builds use TensorFlow's. Tracing
registers each new function on every task while holding the GIL, so one frozen task would freeze
the whole client. Only gRPC's keepalive can end that wait, and it must be set before connecting.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import tensorflow as tf

from psclient.clusters.spec import Task
from psclient.rpc import tensors
from psclient.tfcompat.context import connected_spec, own_executor

KEEPALIVE = (
    "grpc.keepalive_time_ms=1000,grpc.keepalive_timeout_ms=3000,grpc.http2.ping_timeout_ms=3000,"
    # Servers hang up on a client that keeps pinging. One ping catches a call sent to a frozen task.
    "grpc.http2.max_pings_without_data=1,"
    "grpc.min_reconnect_backoff_ms=1000"  # which is also the time allowed for a handshake
)
_OPTIONS = "TF_GRPC_DEFAULT_OPTIONS"
_applied = False


@contextlib.contextmanager
def keepalive() -> Iterator[None]:
    """Connect within this. TensorFlow reads the setting once, and child processes should not."""
    global _applied
    theirs = os.environ.get(_OPTIONS)
    if connected_spec() or has_keepalive():
        yield
        return
    os.environ[_OPTIONS] = ",".join(filter(None, [KEEPALIVE, theirs]))
    try:
        yield
    finally:
        _applied = bool(connected_spec())
        if theirs is None:
            del os.environ[_OPTIONS]
        else:
            os.environ[_OPTIONS] = theirs


def has_keepalive() -> bool:
    return _applied or "keepalive_time_ms" in os.environ.get(_OPTIONS, "")


def fail_fast() -> None:
    """Without this, a change of membership waits for ever for a task that dies meanwhile."""
    os.environ["GRPC_FAIL_FAST"] = "true"


def touch(task: Task) -> bool:
    """Returns whether TensorFlow's connection to `task` works.

    An answer also makes the server forgive our pings, which go on at one a minute in a long call.
    """
    try:
        with own_executor(), tf.device(tensors.device_of(task)):
            tf.raw_ops.NoOp()
    except tf.errors.OpError as error:
        return not isinstance(error, tf.errors.UnavailableError)
    return True
