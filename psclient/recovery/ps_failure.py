"""Carrying on in the same process after a ps has failed."""

from __future__ import annotations

import contextlib
import time

import tensorflow as tf

from psclient.checkpoints.checkpointer_set import CheckpointerSet
from psclient.core.deadline import Deadline
from psclient.core.errors import closed_error
from psclient.core.queue_parts.barrier import DispatchBarrier
from psclient.errors import ParameterServerFailureError
from psclient.membership import connection
from psclient.membership.member import Member
from psclient.membership.membership import Membership
from psclient.recovery.rollback import roll_back
from psclient.rpc import health
from psclient.rpc.channel import Channel
from psclient.rpc.health import ProbedChannel
from psclient.store.store import command
from psclient.timings import TIMINGS
from psclient.variables.stored.stores import cluster_stores

_RETRY_SECONDS = 0.05


class PsNotBackError(Exception):
    """A ps cannot be used yet. The message says which, and why."""


def recover(
    membership: Membership,
    barrier: DispatchBarrier,
    checkpoints: CheckpointerSet,
    deadline: Deadline,
) -> None:
    """Waits for every ps, and rolls back to the newest checkpoints, once for each failure.

    It raises `PsNotBackError` if the deadline passes, and can then be called again.
    """

    def is_over() -> bool:  # another call has dealt with the failure that this one is for
        return bool(checkpoints.recoveries) and not membership.check_ps()

    if is_over():
        return
    for member in membership.of_job("ps"):
        member.expected.set()
    with barrier.limit(0) as limit:
        if membership.check_ps():
            with contextlib.suppress(TimeoutError):
                barrier.wait_for(limit, TIMINGS.abort)
            with membership.reconnect_lock:
                if membership.ps_failure:
                    membership.evict_all_workers()
        barrier.wait_for(limit, deadline.remaining() if membership.ps_failure else None)
        while True:
            try:
                with checkpoints.saver.idle(), membership.reconnect_lock:
                    if not is_over():
                        _attempt(membership, checkpoints)
                return
            except PsNotBackError:
                if deadline.passed():
                    raise
            time.sleep(_RETRY_SECONDS)


def _attempt(membership: Membership, checkpoints: CheckpointerSet) -> None:
    """Makes one try at recovery, and raises `PsNotBackError` if a ps is away or fails meanwhile."""
    if membership.closed:
        raise closed_error()
    servers = membership.of_job("ps")
    try:
        emptied = _emptied(servers, checkpoints)
        if has_failed := bool(membership.ps_failure):
            # TensorFlow gives a task that it cannot reach a new context, which would empty it.
            for member in servers:
                if not health.tensorflow_reaches(member.task) and member not in emptied:
                    raise PsNotBackError(f"{member} is not reachable")
            membership.evict_all_workers()
            connection.change_tasks(membership.wanted_spec())
            emptied = _emptied(servers, checkpoints)
        with contextlib.ExitStack() as unless_done:
            # Before the restore, so that a restart in the middle of it is noticed.
            channels = {
                member: unless_done.enter_context(
                    ProbedChannel(member.task, member.address, timeout=membership.ps_timeout)
                )
                for member in servers
                if member in emptied or not member.channel
            }
            membership.finish_evictions({member.task: new for member, new in channels.items()})
            for index in cluster_stores().in_use() if has_failed else ():
                cluster_stores().ask(index, command("drop_paces"))
                cluster_stores().ask(index, command("end_saves"))
            roll_back(checkpoints, [member.task for member in emptied])
            unless_done.pop_all()
    except tf.errors.OpError as error:
        if isinstance(error, ParameterServerFailureError) or not health.is_transport_error(error):
            raise
        membership.check_ps()
        raise PsNotBackError(f"a ps failed again: {error.message}") from None
    for member, channel in channels.items():
        membership.attach_ps(member, channel)
    # Counted first, so that whoever sees the failure end also sees that there was a recovery.
    checkpoints.recoveries += has_failed
    if missing := membership.finish_recovery():
        raise PsNotBackError(f"{missing} {missing.problem}")


def _emptied(servers: list[Member], checkpoints: CheckpointerSet) -> list[Member]:
    """Returns the ps tasks that have lost their variables, or raises if nothing was ever saved."""
    emptied = []
    for member in servers:
        if not member.channel and not member.answering:
            if member.is_barred:
                with Channel(member.task, member.address) as probe:
                    probe.identity(TIMINGS.probe)  # it raises if that is still so
            raise PsNotBackError(f"{member} {member.problem}")
        with ProbedChannel(member.task, member.address, member.last_channel) as channel:
            problem = channel.problem()
        if problem == health.RESTARTED:
            emptied.append(member)
        elif problem:
            raise PsNotBackError(f"{member} {problem}")
    directories = checkpoints.by_directory
    if emptied and not any(objects.directory.has_own for objects in directories.values()):
        why = (
            f"this run has saved or restored no checkpoint in {', '.join(directories)} yet"
            if directories
            else "there is no checkpoint, because client.checkpoint() was never called"
        )
        raise ParameterServerFailureError(
            f"Cannot recover: {emptied[0]} has restarted without its variables, and {why}."
        )
    return emptied
