"""The errors that psclient raises."""

from __future__ import annotations

import tensorflow as tf

from psclient.core.errors import InputError, NoMatchingWorkerError, WorkerLostError

__all__ = [
    "ClusterUnavailableError",
    "FunctionRetryableError",
    "InputError",
    "NoMatchingWorkerError",
    "ParameterServerFailureError",
    "WorkerLostError",
]


class FunctionRetryableError(tf.errors.CancelledError):
    """A function was cancelled before it gave a result, and may be scheduled again.

    Fetching its value raises this after you cancel it, after the client closes, or after another
    function's error has cancelled all the rest. In the last case `__cause__` is that error: deal
    with it first. A function that was running may already have changed variables.
    """

    def __init__(self) -> None:
        message = "The corresponding function is cancelled. Please reschedule the function."
        super().__init__(None, None, message)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


class ParameterServerFailureError(tf.errors.UnavailableError):
    """A ps task died, froze or restarted, so the variables on it can no longer be used.

    The client raises it from `schedule`, `join` and `done`, and the message names the task. Call
    `Client.recover` to wait for the task and restore a checkpoint, or exit and restart the program.
    """

    def __init__(self, message: str) -> None:
        super().__init__(None, None, message)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self.message,)


class ClusterUnavailableError(RuntimeError):
    """Too few of the cluster's tasks could be reached for too long.

    It is raised when servers do not answer within the `Client`'s `connect_timeout`, or when there
    are fewer than `min_workers` for `worker_timeout` seconds. The message names the tasks that
    could not be reached. Check their addresses and their logs, or raise that timeout.
    """


class VersionMismatchError(RuntimeError):
    """A server is of another release of psclient. Users catch it as a `RuntimeError`."""
