"""Starting one task's TensorFlow server in this process."""

from __future__ import annotations

import tensorflow as tf

from psclient.clusters import network
from psclient.clusters.spec import Task, split_address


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
