"""Carrying on in the same process after a ps has failed."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping

import tensorflow as tf

from psclient.checkpoints.checkpointer import Checkpointer, backup_of, newest, restore_newest
from psclient.core.deadline import Deadline
from psclient.core.errors import closed_error
from psclient.core.queue import CoordinatedClosureQueue
from psclient.errors import ParameterServerFailureError
from psclient.membership.member import Member
from psclient.membership.membership import Membership
from psclient.membership.reconciler import ABORT_SECONDS
from psclient.rpc import health, transport
from psclient.rpc.health import ProbedChannel
from psclient.tfcompat.context import update_cluster
from psclient.variables import recreation

_RETRY_SECONDS = 0.05


class PsNotBackError(Exception):
    """A ps cannot be used yet. The message says which, and why."""


def recover(
    membership: Membership,
    queue: CoordinatedClosureQueue,
    checkpointers: Mapping[str, Checkpointer],
    deadline: Deadline,
) -> None:
    """Raises `PsNotBackError` if the deadline passes. It can then be called again."""
    with queue.barrier.limit(0) as hold:
        if membership.check_ps():
            with contextlib.suppress(TimeoutError):
                queue.barrier.wait_for(hold, ABORT_SECONDS)
            with membership.reconnect_lock:
                membership.evict_all_workers()
        queue.barrier.wait_for(hold, deadline.remaining() if membership.ps_failure else None)
        while True:
            try:
                with membership.reconnect_lock:
                    _attempt(membership, checkpointers)
                    if missing := membership.finish_recovery():
                        raise PsNotBackError(f"{missing} {missing.problem}")
                return
            except PsNotBackError:
                if deadline.passed():
                    raise
            time.sleep(_RETRY_SECONDS)


def _attempt(membership: Membership, checkpointers: Mapping[str, Checkpointer]) -> None:
    if membership.closed:
        raise closed_error()
    servers = membership.of_job("ps")
    try:
        emptied = _emptied(servers, checkpointers)
        if membership.ps_failure:
            # TensorFlow gives a task that it cannot reach a new context, which would empty it.
            for member in servers:
                if not transport.tensorflow_reaches(member.task) and member not in emptied:
                    raise PsNotBackError(f"{member} is not reachable")
            membership.evict_all_workers()
            update_cluster(membership.wanted_spec())
            emptied = _emptied(servers, checkpointers)
        with contextlib.ExitStack() as unless_done:
            # Before the restore, so that a restart in the middle of it is noticed.
            channels = {
                member: unless_done.enter_context(ProbedChannel(member.task, member.address))
                for member in servers
                if member in emptied or not member.channel
            }
            backups = [*map(backup_of, checkpointers.values())]
            with recreation.recreate_handles([member.task for member in emptied], backups):
                for checkpointer in checkpointers.values():
                    restore_newest(checkpointer)
            unless_done.pop_all()
    except tf.errors.OpError as error:
        if isinstance(error, ParameterServerFailureError) or not health.is_transport_error(error):
            raise
        membership.check_ps()
        raise PsNotBackError(f"a ps failed again: {error.message}") from None
    for member, channel in channels.items():
        membership.attach_ps(member, channel)


def _emptied(servers: list[Member], checkpointers: Mapping[str, Checkpointer]) -> list[Member]:
    """The ps tasks that have lost their variables. There is then a checkpoint to restore."""
    emptied = []
    for member in servers:
        if not member.channel and not member.answering:
            raise PsNotBackError(f"{member} {member.problem}")
        with ProbedChannel(member.task, member.address, member.last_channel) as channel:
            problem = channel.problem()
        if problem == health.RESTARTED:
            emptied.append(member)
        elif problem:
            raise PsNotBackError(f"{member} {problem}")
    if emptied and not any(map(newest, checkpointers.values())):
        why = (
            f"there is no checkpoint in {', '.join(checkpointers)} yet"
            if checkpointers
            else "there is no checkpoint, because client.checkpoint() was never called"
        )
        raise ParameterServerFailureError(
            f"Cannot recover: {emptied[0]} has restarted without its variables, and {why}."
        )
    return emptied
