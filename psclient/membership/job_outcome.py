"""Telling the servers that the job is done, when the chief is known to have succeeded."""

from __future__ import annotations

import atexit
import contextlib
import enum

import tensorflow as tf
from absl import logging

from psclient.cluster.exchange import Need, need_path
from psclient.cluster.spec import Task
from psclient.membership.membership import Membership
from psclient.process_state import PROCESS
from psclient.program_end import ProgramEnd
from psclient.rpc.channel import EagerChannel
from psclient.rpc.exchange import send_need
from psclient.tfcompat.context import context_id
from psclient.timings import TIMINGS


class Ending(enum.Enum):
    """Whether the job has succeeded, has failed or is undecided when its client closes."""

    SUCCEEDED = enum.auto()
    FAILED = enum.auto()

    UNDECIDED = enum.auto()
    """`close` was called while an exception was being handled. The exit status will decide."""

    AT_EXIT = enum.auto()
    """The client closes after the main thread has ended. The exit status decides."""


class JobOutcome:
    """Lets servers with `exit_when_done` exit after a success, and only then.

    After a failure they keep their variables for the chief's next try.
    """

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._servers: dict[Task, str] = {}
        self._dropped_servers: dict[Task, str] = {}  # they answer, but are not connected
        self._program = ProgramEnd()

    @staticmethod
    def forget_undecided() -> None:
        """Leaves the decision about an earlier client's job to the client that is starting."""
        if earlier := PROCESS.undecided_outcome:
            PROCESS.undecided_outcome = None
            atexit.unregister(earlier._decide_at_exit)
            earlier._program.close()

    def report(self, ending: Ending) -> None:
        """Acts on the client's closing. Call it before the membership closes."""
        members = self._membership.members.copy().values()
        self._servers = {member.task: member.address for member in members if member.channel}
        self._dropped_servers = {each.task: each.address for each in members if each.answering}
        if ending is Ending.UNDECIDED:
            PROCESS.undecided_outcome = self
            self._program.follow_closely()
            atexit.register(self._decide_at_exit)
            return
        if ending is Ending.AT_EXIT:
            self._decide_at_exit()
        elif ending is Ending.SUCCEEDED:
            self._notify_servers()
        self._program.close()

    def _decide_at_exit(self) -> None:
        if self._program.succeeded():
            self._notify_servers()
        else:
            logging.info("The servers stay up, since this program is not known to have succeeded.")

    def _notify_servers(self) -> None:
        for notify, servers in (_notify, self._servers), (_notify_dropped, self._dropped_servers):
            for task, address in servers.items():
                with contextlib.suppress(tf.errors.OpError):
                    notify(task, address)


def _notify(task: Task, address: str) -> None:
    with EagerChannel(task, address, context_id()) as channel:
        send_need(channel, Need.DONE, 2 * TIMINGS.probe)


def _notify_dropped(task: Task, address: str) -> None:
    """Tells a server that has no eager context of this client. A session is slower."""
    config = tf.compat.v1.ConfigProto(
        device_filters=[str(task)], operation_timeout_in_ms=int(2000 * TIMINGS.probe)
    )
    with (
        tf.Graph().as_default(),
        tf.compat.v1.Session(f"grpc://{address}", config=config) as session,
        tf.device(f"{task}/device:CPU:0"),
    ):
        session.run(tf.io.write_file(need_path(task, Need.DONE), ""))
