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
from psclient.core.placement import Amounts
from psclient.core.queue import CoordinatedClosureQueue
from psclient.errors import ClusterUnavailableError, ParameterServerFailureError
from psclient.execution.session import Shift, Workplace
from psclient.membership.member import Member
from psclient.rpc.channel import Channel, Link
from psclient.rpc.health import PROBE_SECONDS, WatchedLink
from psclient.rpc.operands import Operands
from psclient.rpc.tensors import CLIENT, device_of, encode_int
from psclient.tfcompat import _private
from psclient.values.per_worker import Resources

_CLOSING_SECONDS = 10.0


class Membership:
    """The tasks, and a link to each that is in good standing.

    Any thread may evict a task, which takes effect at once. The `Steward` then brings TensorFlow's
    view of the cluster into line.

    Attributes:
        ps_failure: What happened, from when a ps fails until the client has recovered.
        shortage: Which workers are missing, while too few have been live for too long.
        changed: Tells the steward that there is something to do.
        reshaping: Held while TensorFlow's view is being changed.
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
        self.resources = Resources(self.check, queue.max_attempts)
        self.members: dict[Task, Member] = {}
        self.links: dict[Task, Link] = {}
        self.operands = Operands(self.links)
        self.ps_failure: str | None = None
        self.ps_failed_at = 0.0
        self.shortage: str | None = None
        self.closed = False
        self.changed = threading.Event()
        self.reshaping = threading.RLock()
        self._queue = queue
        self._manager = manager
        self._lock = threading.RLock()

    def start(self, spec: Spec) -> None:
        """TensorFlow must be connected to every ps in `spec`. Other workers join as they answer."""
        connected = _private.connected_spec()
        self.links[CLIENT] = Link(CLIENT, connected[CLIENT.job][0], _private.context_id())
        self._workplace = Workplace(
            self._queue,
            self._manager,
            self.resources,
            self.links,
            self.operands,
            _greeting([Task("ps", index) for index in spec["ps"]]),
            self.check_ps,
            self.evict,
            self._kill_timeout,
            self._restart,
        )
        for index, address in spec["ps"].items():
            member = self.enrol(Task("ps", index), address)
            try:
                self.link_ps(member, WatchedLink(member.task, address))
            except tf.errors.OpError as error:
                raise ParameterServerFailureError(f"{member} has failed: {error.message}") from None
        for index, address in spec["worker"].items():
            member = self.enrol(Task("worker", index), address)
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
            link = member.link
            if link and not self.ps_failure and (problem := link.problem()):
                self.evict(link, problem)
        return ParameterServerFailureError(self.ps_failure) if self.ps_failure else None

    def enrol(self, task: Task, address: str) -> Member:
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
            member, old_link = self.members[task], None
            if member.address != address:
                member.address, member.answering, old_link = address, False, member.link
        if old_link:
            self.evict(old_link, f"has moved to {address}")
        return member

    def declare(self, member: Member, resources: dict[str, float] | None = None) -> None:
        """Lets closures wait for a worker. `resources` replace those that it was declared with."""
        with self._lock:
            member.declared = member.declared if resources is None else resources
            if not member.leaving:
                self._queue.declare(member.task.index, Amounts.of(member.resources))

    def stop_waiting_for(self, member: Member, seconds: float) -> None:
        """Fails the closures that need a worker, if that has been lost for so long."""
        with self._lock:
            if not member.link and member.lost_at and time.monotonic() > member.lost_at + seconds:
                member.lost_at = None
                why = f"{member} {member.problem}, and worker_timeout={seconds} s has passed."
                self._queue.retire(member.task.index, why)

    def admit(self, member: Member) -> None:
        """Starts a shift on a worker that TensorFlow is connected to."""
        try:
            with Channel(member.task, member.address) as channel:
                devices = channel.devices(5 * PROBE_SECONDS)
            link = WatchedLink(member.task, member.address)
        except tf.errors.OpError as error:
            return member.refuse(f"could not be admitted: {error.message}")
        if member.shift:
            member.shift.free({member.task: link})
        with self._lock:
            if self.closed or member.leaving or link.address != member.address:
                return link.close()
            member.link = self.links[member.task] = link
            member.gpus = sum(device.device_type == "GPU" for device in devices)
            self.declare(member)
            self.announce(member.task, f"{member} {'is back' if member.shift else 'has joined'}.")
            member.shift = Shift(link, self._workplace)
            self.resources.stores[member.task.index] = member.shift.store
            member.shift.worker.start()

    def link_ps(self, member: Member, link: WatchedLink) -> None:
        with self._lock:
            stale, member.link = member.link, link
            member.last_link = self.links[member.task] = link
        if stale:
            stale.close()

    def dismiss(self, member: Member, *, drain: bool) -> None:
        """Has a worker finish its call, or hand it back, and then leave. It does not wait."""
        with self._lock:
            if not member.leaving:
                self.announce(member.task, f"{member} is leaving.")
            member.leaving = True
            if member.link and member.shift:
                member.shift.worker.stop(interrupt=not drain)
            self._queue.retire(member.task.index, f"{member} has been removed.")
        self.changed.set()

    def see_off(self, member: Member) -> None:
        """Lets go of a worker whose thread has ended, and frees what it holds for us."""
        link = member.link
        if link and member.shift and not link.problem():
            member.shift.store.close(ClusterUnavailableError(f"{member} has left."))
            member.shift.free(self.links)
            link.release_all()
        with self._lock:
            if member.link:
                self._unlink(member, "has left")
            if self.members.pop(member.task, None) and not self.closed:
                self.announce(member.task, f"{member} has left.")
        if link:
            link.close()

    def evict(self, link: WatchedLink, problem: str) -> None:
        """Gives up on the task behind `link`, unless that has been done already."""
        with self._lock:
            member = self.members.get(link.task)
            if not member or member.link is not link:
                return
            self._unlink(member, problem)
            if link.task.job == "ps":
                self._fail(f"The parameter server {link} {problem}.")
            elif not self.ps_failure and not self.closed:
                text = f"{link} {problem}. Its closures will run elsewhere."
                self.announce(link.task, text, logging.WARNING)
        link.close()
        network.sever(link.address)
        self.changed.set()

    def stand_down(self) -> None:
        """Ends every shift, since their calls and resources depend on a ps that has failed."""
        for member in self.of_job("worker"):
            if link := member.link:
                self.evict(link, "is waiting for recover()")

    def resume(self) -> Member | None:
        """Ends the state of failure, unless a ps has no link. That one is then returned."""
        with self._lock:
            missing = next((member for member in self.of_job("ps") if not member.link), None)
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
        workers = [member for member in self.of_job("worker") if member.link]
        spec = {CLIENT.job: _private.connected_spec()[CLIENT.job]}
        for member in (*self.of_job("ps"), *workers, *joining):
            spec.setdefault(member.task.job, {})[member.task.index] = member.address
        return spec

    def say_farewell(self) -> None:
        """Tells the servers that the job is done. Those that were asked to will exit."""
        for member in [] if self._cluster else self.members.copy().values():
            with contextlib.suppress(tf.errors.OpError):
                if link := member.link:
                    options = {"component_types": [tf.int64], "shared_name": FAREWELL_QUEUE}
                    (queue,) = link.run("FIFOQueueV2", (), PROBE_SECONDS, **options)
                    operands = queue, encode_int(0)
                    link.run("QueueEnqueueV2", operands, PROBE_SECONDS, Tcomponents=[tf.int64])

    def close(self) -> None:
        with self._lock:
            self.closed = True
        self.changed.set()
        everyone = [*self.of_job("worker"), *self.of_job("ps")]
        try:
            if self.reshaping.acquire(timeout=_CLOSING_SECONDS):  # the steward starts nothing more
                self.reshaping.release()
            for member in self.of_job("worker"):
                if (link := member.link) and member.shift and not member.shift.worker.join(1.0):
                    self.evict(link, "did not stop in time")
                self.see_off(member)
            for open_link in self.links.copy().values():
                open_link.release_all()
        finally:
            for member in everyone:
                member.gone.set()
            for open_link in self.links.copy().values():
                open_link.close()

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

    def _unlink(self, member: Member, problem: str) -> None:
        member.link, member.problem, member.answering = None, problem, False
        member.lost_at = time.monotonic()
        del self.links[member.task]
        if shift := member.shift:
            shift.lost = f"{member} {problem}"
            if shift.ready:
                member.refusals = 0
            else:
                member.refuse(problem)
            shift.worker.stop()
            shift.store.close(ClusterUnavailableError(f"{shift.lost}."))
            del self.resources.stores[member.task.index]


def _greeting(ps_tasks: list[Task]) -> Any:
    def ask_each_the_time() -> tf.Tensor:
        times = []
        for task in ps_tasks:
            with tf.device(device_of(task)):
                times.append(tf.timestamp())
        return tf.as_string(tf.stack(times))

    return tf.compat.v1.wrap_function(ask_each_the_time, [], name="psclient_greeting")
