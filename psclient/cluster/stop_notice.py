"""How a server that has got SIGTERM tells its client, and waits until the client is done with it.

They talk through two variables on the server. `rpc/stop_notice.py` is the client's side.
"""

from __future__ import annotations

import enum
import time

import tensorflow as tf
from absl import logging

NOTICE_VARIABLE = "psclient-stop-notice"
"""The server makes this variable when it has been told to stop. Its value means nothing."""

USE_VARIABLE = "psclient-use"
"""The client keeps a `Use` in this variable."""

_POLL_SECONDS = 0.05
_ANSWER_SECONDS = 10.0  # a client looks for the notice every second, unless it has died


class Use(enum.IntEnum):
    """Whether a client still needs a server: not at all, for training, or only to finish."""

    NONE = 0
    ACTIVE = 1
    FINISHING = 2
    """The client has seen the notice. It is waiting for a call, or saving a checkpoint."""


def give_notice(server: tf.distribute.Server) -> None:
    """Tells any client that this server is about to stop, and returns when none needs it."""
    with tf.Graph().as_default(), tf.device("CPU:0"):
        notice, use = (
            tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[], shared_name=name)
            for name in (NOTICE_VARIABLE, USE_VARIABLE)
        )
        post = tf.raw_ops.AssignVariableOp(resource=notice, value=tf.constant(1, tf.int64))
        was_used = tf.raw_ops.VarIsInitializedOp(resource=use)
        read = tf.raw_ops.ReadVariableOp(resource=use, dtype=tf.int64)
        session = tf.compat.v1.Session(server.target)
    session.run(post)
    give_up_at = time.monotonic() + _ANSWER_SECONDS
    while session.run(was_used) and (current := session.run(read)) != Use.NONE:
        if current == Use.ACTIVE and time.monotonic() > give_up_at:
            return logging.warning("The client has not answered in %g s.", _ANSWER_SECONDS)
        time.sleep(_POLL_SECONDS)
