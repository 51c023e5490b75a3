"""One task of the cluster, as the rest of the client sees it."""

from __future__ import annotations

import threading

from psclient.execution.session import WorkerSession
from psclient.membership.state import TaskRecord, TaskState
from psclient.rpc.health import ProbedChannel

_STATUS_WORDS = {
    TaskState.SETTING_UP: "live",
    TaskState.LIVE: "live",
    TaskState.STOPPING: "draining",
    TaskState.DRAINING: "draining",
}


class Member:
    """A worker or a ps that belongs to the cluster: its channel, its session and its state.

    Any thread may read it without a lock. Only `Membership` writes to it.

    Attributes:
        record: What `MembershipState` knows about it. The properties below read that.
        channel: Set from its admission until it is evicted or removed.
        last_channel: A ps's latest channel, kept after an eviction. Recovery uses it to tell
            whether the ps has restarted.
        session: A worker's latest session, kept after an eviction so that what it left on the
            servers can be freed.
        turned_away: The incarnation of its server, if that is of another version. It is not tried
            again, since TensorFlow leaks threads at each try.
        expected: Set when there is reason to expect it back, so that it is probed at once.
        gone: Set when it is no longer a member, and TensorFlow has been told so if possible.
    """

    def __init__(self, record: TaskRecord) -> None:
        self.record = record
        self.task = record.task
        self.channel: ProbedChannel | None = None
        self.last_channel: ProbedChannel | None = None
        self.session: WorkerSession | None = None
        self.turned_away: int | None = None
        self.expected = threading.Event()
        self.gone = threading.Event()

    def __str__(self) -> str:
        return str(self.record)

    @property
    def address(self) -> str:
        return self.record.address

    @property
    def state(self) -> str:
        """The word that `Client.status` shows: "live", "draining" or "lost"."""
        return _STATUS_WORDS.get(self.record.state, "lost")

    @property
    def problem(self) -> str:
        """Why it last had no channel, in words that follow its name."""
        return self.record.problem

    @property
    def answering(self) -> bool:
        """Whether it has no channel, but the right server is at its address."""
        return self.record.state is TaskState.ANSWERING

    @property
    def leaving(self) -> bool:
        """Whether its removal has begun, or is over."""
        return self.record.leaving

    @property
    def resources(self) -> dict[str, float]:
        """The amounts that it offers to closures, such as GPUs and memory."""
        return self.record.resources
