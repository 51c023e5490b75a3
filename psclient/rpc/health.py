"""Telling a busy task from a dead, frozen or restarted one."""

from __future__ import annotations

import tensorflow as tf

from psclient.clusters.spec import Task
from psclient.core.errors import InputError
from psclient.rpc import tensors
from psclient.rpc.channel import ChannelError, EagerChannel, Operand
from psclient.tfcompat.context import context_id

PROBE_SECONDS = 2.0

# How many probes in a row a task may ignore. Evicting a worker costs one call, but giving up on a
# ps costs all the progress since the last checkpoint.
_WORKER_PATIENCE = 2
_PS_PATIENCE = 5
_RELAYED = "Additional GRPC error information"
_OUT_OF_STEP = (
    "Unable to find a context_id",
    "nor a name of a function registered",
)


class ProbedChannel(EagerChannel):
    """A link that can tell whether its task still holds what it held when the link was made.

    It leaves a tensor with the task. Whatever makes a task forget our variables and iterators, be
    it a restart or a new context, makes it forget that tensor too.

    Args:
        predecessor: An earlier link to the task, whose tensor to look for instead.
    """

    def __init__(self, task: Task, address: str, predecessor: ProbedChannel | None = None) -> None:
        super().__init__(task, address, context_id())
        self._patience = _WORKER_PATIENCE if task.job == "worker" else _PS_PATIENCE
        try:
            self._canary: Operand = predecessor._canary if predecessor else self._leave_canary()
        except BaseException:
            self.close()
            raise

    def _leave_canary(self) -> Operand:
        timeout = _PS_PATIENCE * PROBE_SECONDS
        return self.run_and_keep("Identity", [tensors.encode_int(0)], tf.int64, timeout, T=tf.int64)

    def problem(self) -> str | None:
        """What is wrong with the task, in words that follow its name. `None` if nothing is."""
        for _ in range(2):  # a connection that has merely been reset is made again
            try:
                self.run("Identity", [self._canary], PROBE_SECONDS, T=tf.int64)
                return None
            except ChannelError:
                continue
            except tf.errors.DeadlineExceededError:
                return self._problem_unless_busy()
            except tf.errors.OpError:
                return RESTARTED
        return "is not reachable"

    def _problem_unless_busy(self) -> str | None:
        if any(self.answers(PROBE_SECONDS) for _ in range(self._patience - 1)):
            return None
        return f"has not answered for {self._patience * PROBE_SECONDS:.0f} s"


RESTARTED = "has restarted"


def is_transport_error(error: BaseException | None) -> bool:
    """Whether `error` comes from the connections between tasks, and not from the user's ops."""
    if isinstance(error, InputError):
        return is_transport_error(error.__cause__)
    if not isinstance(error, tf.errors.OpError):
        return False
    if isinstance(error, ChannelError) or any(sign in error.message for sign in _OUT_OF_STEP):
        return True
    broken = isinstance(error, tf.errors.UnavailableError | tf.errors.AbortedError)
    return broken and _RELAYED in error.message
