"""Checks TensorFlow's own connection to a task.

Closures travel over our channels, but tracing, variables and the building of datasets use
connections that TensorFlow makes. Those can be broken while our channel works.
"""

from __future__ import annotations

import tensorflow as tf

from psclient.cluster.spec import Task
from psclient.rpc import tensors
from psclient.tfcompat.patches import own_executor


def tensorflow_reaches(task: Task) -> bool:
    """Runs an empty op on `task` through TensorFlow, and returns whether the connection works.

    The answer also resets the server's count of keepalive pings. They go on at one a minute during
    a long call, and a server hangs up after too many.
    """
    try:
        with own_executor(), tf.device(tensors.device_of(task)):
            tf.raw_ops.NoOp()
    except tf.errors.OpError as error:
        return not isinstance(error, tf.errors.UnavailableError)
    return True
