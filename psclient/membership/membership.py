"""Who is in the cluster, and what happens the moment that a task joins, leaves or fails."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterable
from typing import Any

import tensorflow as tf
from absl import logging

from psclient.clusters import network
from psclient.clusters.base import Cluster, replace, resources_of
from psclient.clusters.server import FAREWELL_QUEUE
from psclient.clusters.spec import Spec, Task
from psclient.core.cancellation import CancellationManager
from psclient.core.errors import closed_error
from psclient.core.placement import ResourceAmounts
from psclient.core.queue import CoordinatedClosureQueue
from psclient.errors import ClusterUnavailableError, ParameterServerFailureError
from psclient.execution.session import SessionContext, WorkerSession
from psclient.membership.member import Member
from psclient.rpc.channel import Channel, EagerChannel
from psclient.rpc.health import PROBE_SECONDS, ProbedChannel
from psclient.rpc.operands import OperandCache
from psclient.rpc.tensors import CLIENT, device_of, encode_int
from psclient.tfcompat.context import connected_spec, context_id
from psclient.values.per_worker import PerWorkerRegistry

_CLOSING_SECONDS = 10.0


class Membership:
    """The tasks, and a link to each that is in good standing.

    Any thread may evict a task, which takes effect at once. The `ClusterReconciler` then brings
    TensorFlow's view of the cluster into line.

    Attributes:
        ps_failure: What happened, from when a ps fails until the client has recovered.
        shortage: Which workers are missing, while too few have been live for too long.
        changed: Tells the steward that there is something to do.
        reconnect_lock: Held while TensorFlow's view is being changed.
    """

    def __init__(
        self,
        strategy: tf.distribute.Strategy,
        queue: CoordinatedClosureQueue,
        manager: CancellationManager,
        kill_timeout: float,
        cluster: Cluster | None,
    ) -> None:
        self._kill_timeout = kill_timeout
        self._cluster = cluster
        self.strategy = strategy
        self.per_worker_registry = PerWorkerRegistry(self.check, queue.max_attempts)
        self.members: dict[Task, Member] = {}
        self.channels: dict[Task, EagerChannel] = {}
        self.operands = OperandCache(self.channels)
        self.ps_failure: str | None = None
        self.ps_failed_at = 0.0
        self.shortage: str | None = None
        self.closed = False
        self.changed = threading.Event()
        self.reconnect_lock = threading.RLock()
        self._queue = queue
        self._manager = manager
        self._lock = threading.RLock()

    def start(self, spec: Spec) -> None:
        """TensorFlow must be connected to every ps in `spec`. Other workers join as they answer."""
        connected = connected_spec()
        self.channels[CLIENT] = EagerChannel(CLIENT, connected[CLIENT.job][0], context_id())
        self._workplace = SessionContext(
            self._queue,
            self._manager,
            self.per_worker_registry,
            self.channels,
            self.operands,
            _greeting([Task("ps", index) for index in spec["ps"]]),
            self.check_ps,
            self.evict,
            self._kill_timeout,
            self._restart,
        )
        for index, address in spec["ps"].items():
            member = self.register(Task("ps", index), address)
            try:
                self.attach_ps(member, ProbedChannel(member.task, address))
            except tf.errors.OpError as error:
                raise ParameterServerFailureError(f"{member} has failed: {error.message}") from None
        for index, address in spec["worker"].items():
            member = self.register(Task("worker", index), address)
            if connected.get("worker", {}).get(index) == address:
                self.admit(member)

    def announce(self, worker: Task | None, text: str, level: int = logging.INFO) -> None:
        """The one log line, and the mark in the journal, of a change of state."""
        logging.log(level, "%s", text)
        kind = "change" if level == logging.INFO else "fault"
        self._queue.journal.mark(kind, text, worker.index if worker else None)

    def of_job(self, job: str) -> list[Member]:
        return [member for task, member in sorted(self.members.copy().items()) if task.job == job]

    def check(self) -> None:
        """Raises if closures cannot run, and waiting would not help."""
        if self.closed:
            raise closed_error()
        if self.ps_failure:
            raise ParameterServerFailureError(self.ps_failure)
        if self.shortage:
            raise ClusterUnavailableError(self.shortage)

    def check_ps(self) -> ParameterServerFailureError | None:
        """Asks each ps now, rather than waiting for its watcher to."""
        for member in self.of_job("ps"):
            channel = member.channel
            if channel and not self.ps_failure and (problem := channel.problem()):
                self.evict(channel, problem)
        return ParameterServerFailureError(self.ps_failure) if self.ps_failure else None

    def register(self, task: Task, address: str) -> Member:
        """Makes `task` a member at `address`, which may be new for it. It does not wait."""
        with self._lock:
            if self.closed:
                raise closed_error()
            if task not in self.members:
                self.members[task] = Member(task, address)
                self.members[task].watch(self.evict, self.changed.set)
                if task.job == "worker":
                    self.declare(
                        self.members[task], resources_of(self._cluster) if self._cluster else {}
                    )
            member, old_channel = self.members[task], None
            if member.address != address:
                member.address, member.answering, old_channel = address, False, member.channel
        if old_channel:
            self.evict(old_channel, f"has moved to {address}")
        return member

    def declare(self, member: Member, resources: dict[str, float] | None = None) -> None:
        """Lets closures wait for a worker. `resources` replace those that it was declared with."""
        with self._lock:
            member.declared = member.declared if resources is None else resources
            if not member.leaving:
                self._queue.declare(member.task.index, ResourceAmounts.of(member.resources))

    def stop_waiting_for(self, member: Member, seconds: float) -> None:
        """Fails the closures that need a worker, if that has been lost for so long."""
        with self._lock:
            if (
                not member.channel
                and member.lost_at
                and time.monotonic() > member.lost_at + seconds
            ):
                member.lost_at = None
                why = f"{member} {member.problem}, and worker_timeout={seconds} s has passed."
                self._queue.retire(member.task.index, why)

    def admit(self, member: Member) -> None:
        """Starts a shift on a worker that TensorFlow is connected to."""
        try:
            with Channel(member.task, member.address) as probe:
                devices = probe.devices(5 * PROBE_SECONDS)
            channel = ProbedChannel(member.task, member.address)
        except tf.errors.OpError as error:
            return member.refuse(f"could not be admitted: {error.message}")
        if member.session:
            member.session.free({member.task: channel})
        with self._lock:
            if self.closed or member.leaving or channel.address != member.address:
                return channel.close()
            member.channel = self.channels[member.task] = channel
            member.gpus = sum(device.device_type == "GPU" for device in devices)
            self.declare(member)
            self.announce(member.task, f"{member} {'is back' if member.session else 'has joined'}.")
            member.session = WorkerSession(channel, self._workplace)
            self.per_worker_registry.stores[member.task.index] = member.session.store
            member.session.worker.start()

    def attach_ps(self, member: Member, channel: ProbedChannel) -> None:
        with self._lock:
            stale, member.channel = member.channel, channel
            member.last_channel = self.channels[member.task] = channel
        if stale:
            stale.close()

    def begin_removal(self, member: Member, *, drain: bool) -> None:
        """Has a worker finish its call, or hand it back, and then leave. It does not wait."""
        with self._lock:
            if not member.leaving:
                self.announce(member.task, f"{member} is leaving.")
            member.leaving = True
            if member.channel and member.session:
                member.session.worker.stop(interrupt=not drain)
            self._queue.retire(member.task.index, f"{member} has been removed.")
        self.changed.set()

    def finish_removal(self, member: Member) -> None:
        """Lets go of a worker whose thread has ended, and frees what it holds for us."""
        channel = member.channel
        if channel and member.session and not channel.problem():
            member.session.store.close(ClusterUnavailableError(f"{member} has left."))
            member.session.free(self.channels)
            channel.release_all()
        with self._lock:
            if member.channel:
                self._detach(member, "has left")
            if self.members.pop(member.task, None) and not self.closed:
                self.announce(member.task, f"{member} has left.")
        if channel:
            channel.close()

    def evict(self, channel: ProbedChannel, problem: str) -> None:
        """Gives up on the task behind `channel`, unless that has been done already."""
        with self._lock:
            member = self.members.get(channel.task)
            if not member or member.channel is not channel:
                return
            self._detach(member, problem)
            if channel.task.job == "ps":
                self._fail(f"The parameter server {channel} {problem}.")
            elif not self.ps_failure and not self.closed:
                text = f"{channel} {problem}. Its closures will run elsewhere."
                self.announce(channel.task, text, logging.WARNING)
        channel.close()
        network.sever(channel.address)
        self.changed.set()

    def evict_all_workers(self) -> None:
        """Ends every shift, since their calls and resources depend on a ps that has failed."""
        for member in self.of_job("worker"):
            if channel := member.channel:
                self.evict(channel, "is waiting for recover()")

    def resume(self) -> Member | None:
        """Ends the state of failure, unless a ps has no link. That one is then returned."""
        with self._lock:
            missing = next((member for member in self.of_job("ps") if not member.channel), None)
            if not missing:
                self._queue.forgive(ParameterServerFailureError)
                if self.ps_failure:
                    self.announce(None, "The client has recovered.")
                self.ps_failure = None
                for member in self.of_job("worker"):  # waiting for recover() is not being lost
                    member.lost_at = member.lost_at and time.monotonic()
        self.changed.set()
        return missing

    def wanted(self, joining: Iterable[Member] = ()) -> Spec:
        """What TensorFlow should be connected to: each ps, the linked workers, and `joining`."""
        workers = [member for member in self.of_job("worker") if member.channel]
        spec = {CLIENT.job: connected_spec()[CLIENT.job]}
        for member in (*self.of_job("ps"), *workers, *joining):
            spec.setdefault(member.task.job, {})[member.task.index] = member.address
        return spec

    def notify_job_done(self) -> None:
        """Tells the servers that the job is done. Those that were asked to will exit."""
        for member in [] if self._cluster else self.members.copy().values():
            with contextlib.suppress(tf.errors.OpError):
                if channel := member.channel:
                    options = {"component_types": [tf.int64], "shared_name": FAREWELL_QUEUE}
                    (queue,) = channel.run("FIFOQueueV2", (), PROBE_SECONDS, **options)
                    operands = queue, encode_int(0)
                    channel.run("QueueEnqueueV2", operands, PROBE_SECONDS, Tcomponents=[tf.int64])

    def close(self) -> None:
        with self._lock:
            self.closed = True
        self.changed.set()
        everyone = [*self.of_job("worker"), *self.of_job("ps")]
        try:
            if self.reconnect_lock.acquire(
                timeout=_CLOSING_SECONDS
            ):  # the steward starts nothing more
                self.reconnect_lock.release()
            for member in self.of_job("worker"):
                if (
                    (channel := member.channel)
                    and member.session
                    and not member.session.worker.join(1.0)
                ):
                    self.evict(channel, "did not stop in time")
                self.finish_removal(member)
            for open_channel in self.channels.copy().values():
                open_channel.release_all()
        finally:
            for member in everyone:
                member.gone.set()
            for open_channel in self.channels.copy().values():
                open_channel.close()

    def _restart(self, task: Task) -> None:
        try:
            if self._cluster and not self.closed:
                replace(self._cluster, task)
        except Exception as error:
            logging.warning("Could not restart %s: %s", task, error)

    def _fail(self, what: str) -> None:
        if not self.ps_failure and not self.closed:
            self.ps_failed_at = time.monotonic()
            self.ps_failure = f"{what} Once it is back, call client.recover()."
            self.announce(None, self.ps_failure, logging.ERROR)
            self._queue.abort(ParameterServerFailureError(self.ps_failure))

    def _detach(self, member: Member, problem: str) -> None:
        member.channel, member.problem, member.answering = None, problem, False
        member.lost_at = time.monotonic()
        del self.channels[member.task]
        if session := member.session:
            session.lost = f"{member} {problem}"
            if session.ready:
                member.refusals = 0
            else:
                member.refuse(problem)
            session.worker.stop()
            session.store.close(ClusterUnavailableError(f"{session.lost}."))
            del self.per_worker_registry.stores[member.task.index]


def _greeting(ps_tasks: list[Task]) -> Any:
    def ask_each_the_time() -> tf.Tensor:
        times = []
        for task in ps_tasks:
            with tf.device(device_of(task)):
                times.append(tf.timestamp())
        return tf.as_string(tf.stack(times))

    return tf.compat.v1.wrap_function(ask_each_the_time, [], name="psclient_greeting")
