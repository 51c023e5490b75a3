"""The resources by which the client controls the calls on one worker.

TensorFlow's own cancellation is a signal, which is lost if it overtakes its call. These are state
on the servers, so it does not matter which arrives first:

- The **brake** is a variable that a fused call reads between members. It stops cleanly.
- The **tripwire** is a queue that every call waits on, beside its work. The right token fails an
  assertion there, which aborts the call from within.
- The **log** is a table that holds the outputs of each finished member, and survives an abort.
- The **fence** is a lock that the call holds on each other task that it uses. An aborted call
  returns before its parts on those tasks have ended, and they hold the lock until they do.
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
_FENCE_TURNS: defaultdict[Task, threading.Lock] = defaultdict(threading.Lock)
_CLOSING_SECONDS = 1.0
_SURVIVOR_SECONDS = 10.0


class CallControls:
    """The controls of one worker, which runs one numbered call at a time."""

    def __init__(self, channel: EagerChannel) -> None:
        self._channel = channel
        self._locks: dict[EagerChannel, bytes] = {}
        name = f"psclient-{uuid.uuid4().hex}"
        (self.brake,) = channel.run(
            "VarHandleOp", dtype=tf.int64, shape=tf.TensorShape([]), shared_name=f"{name}-brake"
        )
        (self.wire,) = channel.run(
            "FIFOQueueV2", component_types=[tf.int64], shared_name=f"{name}-wire"
        )
        (self.log,) = channel.run(
            "MutableHashTableV2",
            key_dtype=tf.int64,
            value_dtype=tf.string,
            shared_name=f"{name}-log",
        )
        self.apply_brake(0)

    def apply_brake(self, number: int) -> None:
        operands = [self.brake, tensors.encode_int(number)]
        self._channel.run("AssignVariableOp", operands, dtype=tf.int64)

    def trip(self, number: int) -> None:
        operands = [self.wire, tensors.encode_int(wrappers.trip_token(number))]
        self._channel.run("QueueEnqueueV2", operands, Tcomponents=[tf.int64])

    def read_log(self, number: int) -> list[bytes]:
        """What call `number` logged before it was aborted."""
        keys, texts = self._channel.run(
            "LookupTableExportV2", [self.log], Tkeys=tf.int64, Tvalues=tf.string
        )
        log = dict(zip(tensors.decode_array(keys), tensors.decode_strings(texts), strict=True))
        if log.pop(wrappers.LOG_OWNER_KEY, None) != b"%d" % number:
            return []  # it never got as far as clearing the log
        return [log[key] for key in range(len(log))]

    def lock_on(self, owner: EagerChannel) -> bytes:
        if owner not in self._locks:
            (self._locks[owner],) = owner.run("MutexV2", shared_name=ANONYMOUS_NAME)
        return self._locks[owner]

    def fence(self, owners: Sequence[EagerChannel], timeout: float | None = None) -> None:
        """Returns when nothing of an aborted call is left on `owners`."""
        for owner in owners:
            # Never used again: a part that starts after the fence could hold it for good.
            lock = self._locks.pop(owner)
            with _FENCE_TURNS[owner.task]:
                owner.run("MutexLock", [lock], timeout)
            owner.run("DestroyResourceOp", [lock], timeout)

    def fence_survivors(self, channels: Mapping[Task, EagerChannel]) -> None:
        """After a ps has failed: fences the tasks that have not, as far as that can be done."""
        for owner in list(self._locks):
            if channels.get(owner.task) is owner:
                with contextlib.suppress(tf.errors.OpError):
                    self.fence([owner], _SURVIVOR_SECONDS)

    def close(self, channels: Mapping[Task, EagerChannel]) -> None:
        """Aborts any call that an eviction left running, and frees the controls.

        Args:
            channels: The links of today, since those that made the controls may have been closed.
        """
        worker = self._channel.task
        steps = [(worker, "QueueCloseV2", self.wire)]
        steps += [(worker, "DestroyResourceOp", h) for h in (self.brake, self.wire, self.log)]
        # A restarted ps has given the name of our old lock to somebody else's.
        steps += [
            (owner.task, "DestroyResourceOp", lock)
            for owner, lock in self._locks.copy().items()
            if channels.get(owner.task) is owner
        ]
        unreachable = set()
        for task, op, handle in steps:
            try:
                if task in channels and task not in unreachable:
                    channels[task].run(op, [handle], _CLOSING_SECONDS)
            except tf.errors.OpError:
                unreachable.add(task)


class CallCanceller:
    """Stops one call from another thread: by the brake, then the tripwire, then by force.

    Args:
        grace: Seconds that the running member gets to finish.
        spares: Whether the member at a position must finish, however long it takes.
        escalate: Waits for the event that the call has ended, and uses force if that is too long.
    """

    def __init__(
        self,
        controls: CallControls,
        number: int,
        grace: float,
        spares: Callable[[int], bool],
        escalate: Callable[[threading.Event], None],
    ) -> None:
        self.aborted_at: int | None = None  # the position of the member that was running
        self._controls = controls
        self._number = number
        self._grace = grace
        self._spares = spares
        self._escalate = escalate
        self._ended = threading.Event()

    def start(self, running: Callable[[], int]) -> None:
        """`running` gives the position of the member that has not finished yet."""
        name = "psclient-stopper"
        threading.Thread(target=self._stop, args=(running,), name=name, daemon=True).start()

    def call_ended(self) -> None:
        self._ended.set()

    def _stop(self, running: Callable[[], int]) -> None:
        self._insist(lambda: self._controls.apply_brake(self._number))
        if self._ended.wait(self._grace):
            return
        position = self._insist(running) or 0  # no later one can start, now that the brake is on
        while self._spares(position):
            if self._ended.wait(self._grace):
                return
        self.aborted_at = position
        self._insist(lambda: self._controls.trip(self._number))
        self._escalate(self._ended)

    def _insist(self, action: Callable[[], Any]) -> Any:
        """Tries until it works or the call ends, as it does when the worker is given up."""
        while True:
            with contextlib.suppress(tf.errors.OpError):
                return action()
            if self._ended.wait(self._grace):
                return None
