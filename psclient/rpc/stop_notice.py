"""Learning that a server has got SIGTERM, and telling it how long it is needed."""

from __future__ import annotations

import contextlib
import threading

import tensorflow as tf

from psclient.cluster.stop_notice import NOTICE_VARIABLE, USE_VARIABLE, Use
from psclient.rpc import tensors
from psclient.rpc.channel import EagerChannel

_REQUEST_SECONDS = 2.0


class StopNotice:
    """The client's side of `clusters/stop_notice.py`, for one channel.

    No method raises: a task that does not answer is a matter for the probes. A plain TensorFlow
    server never gives notice.

    Attributes:
        seen: Whether `is_given` has returned `True`.
    """

    def __init__(self, channel: EagerChannel) -> None:
        self.seen = False
        self._channel = channel
        self._handles: dict[str, bytes] = {}
        self._let_go = False
        self._report_lock = threading.Lock()  # so that reports arrive in the order they are made

    def is_given(self) -> bool:
        """Returns whether the server has been told to stop."""
        with contextlib.suppress(tf.errors.OpError):
            operands = [self._handle(NOTICE_VARIABLE)]
            (exists,) = self._channel.run("VarIsInitializedOp", operands, _REQUEST_SECONDS)
            self.seen = bool(tensors.decode_array(exists))
        return self.seen

    def report(self, use: Use) -> None:
        """Tells the server what the client needs of it. After a notice, `NONE` lets it exit.

        `NONE` is final. A client that is exiting would never take back a later report.
        """
        with self._report_lock, contextlib.suppress(tf.errors.OpError):
            if self._let_go and use != Use.NONE:
                return
            self._let_go = use == Use.NONE
            operands = self._handle(USE_VARIABLE), tensors.encode_int(use)
            self._channel.run("AssignVariableOp", operands, _REQUEST_SECONDS, dtype=tf.int64)

    def let_go_if_waiting(self) -> None:
        """Lets the server exit if it was asked to wait, and sees to it that it is not asked later.

        Any other server is sent nothing, since it may be frozen.
        """
        with self._report_lock:
            self._let_go = True
        if self.seen:
            self.report(Use.NONE)

    def _handle(self, name: str) -> bytes:
        if name not in self._handles:
            attrs = {"dtype": tf.int64, "shape": tf.TensorShape([]), "shared_name": name}
            (self._handles[name],) = self._channel.run("VarHandleOp", (), _REQUEST_SECONDS, **attrs)
        return self._handles[name]
