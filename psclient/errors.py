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
    """The closure was cancelled, and may be scheduled again.

    `__cause__` is the error that led to the cancellation, if there was one.
    """

    def __init__(self) -> None:
        message = "The corresponding function is cancelled. Please reschedule the function."
        super().__init__(None, None, message)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


class ParameterServerFailureError(tf.errors.UnavailableError):
    """A ps task died, froze or restarted. The message names it. See `Client.recover`."""

    def __init__(self, message: str) -> None:
        super().__init__(None, None, message)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self.message,)


class ClusterUnavailableError(RuntimeError):
    """Too few tasks could be reached for too long. The message names those that could not."""
