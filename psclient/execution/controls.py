"""The four controls by which the client stops a call on a worker, and learns how far it got.

TensorFlow's own cancellation is a signal, which is lost if it overtakes its call (see
test_races_of_error_against_dispatch). The controls are state on the servers, so it does not matter
which arrives first. A *step* is one closure of a fused call, or one batch of a shard.

- The **brake** is a variable that a fused call reads between steps. It stops the call cleanly.
- The **tripwire** is a queue that every call waits on, beside its work. The right token fails an
  assertion there, which aborts the call from within.
- The **log** is a table that holds the outputs of each finished step, and survives an abort.
- The **fence** is a lock that the call holds on each other task that it uses. An aborted call
  returns before its ops on those tasks have ended, and they hold the lock until they do.
"""

from __future__ import annotations

import contextlib
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from psclient.clusters.spec import Task
from psclient.graphs import wrappers
from psclient.rpc import tensors
from psclient.rpc.channel import EagerChannel
from psclient.tfcompat.variables import ANONYMOUS_NAME

# Waiting for a lock ties up one of a server's few threads, so only one waits at a time.
_FENCE_WAIT_LOCKS: defaultdict[Task, threading.Lock] = defaultdict(threading.Lock)
_CLOSING_SECONDS = 1.0
_SURVIVOR_SECONDS = 10.0


class CallControls:
    """Creates, operates and frees the controls of one worker.

    The worker runs one call at a time. Each call has a higher number than the one before, so a
    control that is operated too late does nothing to the next call.

    Attributes:
        brake: The brake's encoded handle, which a call takes as an operand.
        tripwire: The tripwire's encoded handle.
        log: The log's encoded handle.
    """

    def __init__(self, channel: EagerChannel) -> None:
        self._channel = channel
        self._locks: dict[EagerChannel, bytes] = {}
        name = f"psclient-{uuid.uuid4().hex}"
        (self.brake,) = channel.run(
            "VarHandleOp", dtype=tf.int64, shape=tf.TensorShape([]), shared_name=f"{name}-brake"
        )
        (self.tripwire,) = channel.run(
            "FIFOQueueV2", component_types=[tf.int64], shared_name=f"{name}-tripwire"
        )
        (self.log,) = channel.run(
            "MutableHashTableV2",
            key_dtype=tf.int64,
            value_dtype=tf.string,
            shared_name=f"{name}-log",
        )
        self.apply_brake(0)

    def apply_brake(self, number: int) -> None:
        """Keeps call `number` from beginning another step."""
        operands = [self.brake, tensors.encode_int(number)]
        self._channel.run("AssignVariableOp", operands, dtype=tf.int64)

    def trip(self, number: int) -> None:
        """Aborts call `number` in the middle of its step."""
        operands = [self.tripwire, tensors.encode_int(wrappers.trip_token(number))]
        self._channel.run("QueueEnqueueV2", operands, Tcomponents=[tf.int64])

    def read_log(self, number: int) -> list[bytes]:
        """Returns the serialized outputs of the steps that call `number` has finished."""
        keys, texts = self._channel.run(
            "LookupTableExportV2", [self.log], Tkeys=tf.int64, Tvalues=tf.string
        )
        log = dict(zip(tensors.decode_array(keys), tensors.decode_strings(texts), strict=True))
        if log.pop(wrappers.LOG_CALL_KEY, None) != b"%d" % number:
            return []  # it never got as far as clearing the log
        return [log[key] for key in range(len(log))]

    def lock_on(self, channel: EagerChannel) -> bytes:
        """Returns the handle of the fence's lock on one task, which it creates if need be."""
        if channel not in self._locks:
            (self._locks[channel],) = channel.run("MutexV2", shared_name=ANONYMOUS_NAME)
        return self._locks[channel]

    def fence(self, channels: Sequence[EagerChannel], timeout: float | None = None) -> None:
        """Waits until no op of an aborted call is running on the tasks of `channels`."""
        for channel in channels:
            # The lock is not used again: an op that starts after the fence could hold it for good.
            lock = self._locks.pop(channel)
            with _FENCE_WAIT_LOCKS[channel.task]:
                channel.run("MutexLock", [lock], timeout)
            channel.run("DestroyResourceOp", [lock], timeout)

    def fence_survivors(self, channels: Mapping[Task, EagerChannel]) -> None:
        """Fences the tasks that still work after a ps has failed, and ignores any error."""
        for channel in list(self._locks):
            if channels.get(channel.task) is channel:
                with contextlib.suppress(tf.errors.OpError):
                    self.fence([channel], _SURVIVOR_SECONDS)

    def close(self, channels: Mapping[Task, EagerChannel]) -> None:
        """Aborts any call that an eviction left running, and frees the controls.

        Args:
            channels: The current channels. Those that created the controls may have been closed.
        """
        worker = self._channel.task
        requests = [(worker, "QueueCloseV2", self.tripwire)]
        requests += [
            (worker, "DestroyResourceOp", h) for h in (self.brake, self.tripwire, self.log)
        ]
        # Skip a ps that has a new channel. TensorFlow numbers anonymous locks afresh after a
        # restart, so the name of our old lock may now belong to another worker's.
        requests += [
            (channel.task, "DestroyResourceOp", lock)
            for channel, lock in self._locks.copy().items()
            if channels.get(channel.task) is channel
        ]
        unreachable = set()
        for task, op, handle in requests:
            try:
                if task in channels and task not in unreachable:
                    channels[task].run(op, [handle], _CLOSING_SECONDS)
            except tf.errors.OpError:
                unreachable.add(task)


class CallCanceller:
    """Stops one call from another thread: by the brake, then the tripwire, then by force.

    Args:
        grace: Seconds that the running step gets to finish.
        spares: Says whether the step with a given index must finish, however long it takes.
        escalate: Waits for the event that the call has ended, and uses force if that is too long.

    Attributes:
        aborted_step: The index of the step that was running. It is set just before the abort.
    """

    def __init__(
        self,
        controls: CallControls,
        number: int,
        grace: float,
        spares: Callable[[int], bool],
        escalate: Callable[[threading.Event], None],
    ) -> None:
        self.aborted_step: int | None = None
        self._controls = controls
        self._number = number
        self._grace = grace
        self._spares = spares
        self._escalate = escalate
        self._ended = threading.Event()

    def start(self, running_step: Callable[[], int]) -> None:
        """Starts the thread that stops the call. `running_step` gives the index of its step."""
        name = "psclient-canceller"
        threading.Thread(target=self._stop, args=(running_step,), name=name, daemon=True).start()

    def call_ended(self) -> None:
        """Tells the thread, if there is one, that nothing is left to stop."""
        self._ended.set()

    def _stop(self, running_step: Callable[[], int]) -> None:
        self._retry(lambda: self._controls.apply_brake(self._number))
        if self._ended.wait(self._grace):
            return
        step = self._retry(running_step) or 0  # no later one can start, as the brake is on
        while self._spares(step):
            if self._ended.wait(self._grace):
                return
        self.aborted_step = step
        self._retry(lambda: self._controls.trip(self._number))
        self._escalate(self._ended)

    def _retry(self, action: Callable[[], Any]) -> Any:
        """Repeats `action` until it works or the call ends. An eviction ends the call too."""
        while True:
            with contextlib.suppress(tf.errors.OpError):
                return action()
            if self._ended.wait(self._grace):
                return None
