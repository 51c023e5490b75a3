"""Carrying on in the same process after a ps has failed."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping

import tensorflow as tf

from psclient.checkpoints.checkpointer import Checkpointer, keepsakes_of, newest, restore_newest
from psclient.core.deadline import Deadline
from psclient.core.errors import closed_error
from psclient.core.queue import CoordinatedClosureQueue
from psclient.errors import ParameterServerFailureError
from psclient.membership.member import Member
from psclient.membership.membership import Membership
from psclient.membership.reconciler import ABORT_SECONDS
from psclient.rpc import health, transport
from psclient.rpc.health import WatchedLink
from psclient.tfcompat import _private
from psclient.variables import recreation

_RETRY_SECONDS = 0.05


class NotBack(Exception):
    """A ps cannot be used yet. The message says which, and why."""


def recover(
    membership: Membership,
    queue: CoordinatedClosureQueue,
    checkpointers: Mapping[str, Checkpointer],
    deadline: Deadline,
) -> None:
    """Raises `NotBack` if the deadline passes. It can then be called again."""
    with queue.hold(0) as hold:
        if membership.check_ps():
            with contextlib.suppress(TimeoutError):
                queue.reach(hold, ABORT_SECONDS)
            with membership.reshaping:
                membership.stand_down()
        queue.reach(hold, deadline.remaining() if membership.ps_failure else None)
        while True:
            try:
                with membership.reshaping:
                    _attempt(membership, checkpointers)
                    if missing := membership.resume():
                        raise NotBack(f"{missing} {missing.problem}")
                return
            except NotBack:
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
                if not transport.touch(member.task) and member not in emptied:
                    raise NotBack(f"{member} is not reachable")
            membership.stand_down()
            _private.update_cluster(membership.wanted())
            emptied = _emptied(servers, checkpointers)
        with contextlib.ExitStack() as unless_done:
            # Before the restore, so that a restart in the middle of it is noticed.
            links = {
                member: unless_done.enter_context(WatchedLink(member.task, member.address))
                for member in servers
                if member in emptied or not member.link
            }
            keepsakes = [*map(keepsakes_of, checkpointers.values())]
            with recreation.revived(
                membership.strategy, [member.task for member in emptied], keepsakes
            ):
                for checkpointer in checkpointers.values():
                    restore_newest(checkpointer)
            unless_done.pop_all()
    except tf.errors.OpError as error:
        if isinstance(error, ParameterServerFailureError) or not health.is_transport_error(error):
            raise
        membership.check_ps()
        raise NotBack(f"a ps failed again: {error.message}") from None
    for member, link in links.items():
        membership.link_ps(member, link)


def _emptied(servers: list[Member], checkpointers: Mapping[str, Checkpointer]) -> list[Member]:
    """The ps tasks that have lost their variables. There is then a checkpoint to restore."""
    emptied = []
    for member in servers:
        if not member.link and not member.answering:
            raise NotBack(f"{member} {member.problem}")
        with WatchedLink(member.task, member.address, member.last_link) as link:
            problem = link.problem()
        if problem == health.RESTARTED:
            emptied.append(member)
        elif problem:
            raise NotBack(f"{member} {problem}")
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
