"""One task of the cluster, as the rest of the client sees it."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field

from psclient.execution.session import WorkerSession
from psclient.membership.state import TaskRecord, TaskState
from psclient.rpc.health import ProbedChannel

_STATUS_WORDS = {
    TaskState.SETTING_UP: "live",
    TaskState.LIVE: "live",
    TaskState.STOPPING: "draining",
    TaskState.DRAINING: "draining",
}


@dataclass(eq=False)
class Member(TaskRecord):
    """A worker or a ps that belongs to the cluster: its record, with its channel and its session.

    Any thread may read it without a lock. Only `Membership` writes to it.

    Attributes:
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

    channel: ProbedChannel | None = None
    last_channel: ProbedChannel | None = None
    session: WorkerSession | None = None
    turned_away: int | None = None
    expected: threading.Event = field(default_factory=threading.Event)
    gone: threading.Event = field(default_factory=threading.Event)

    @property
    def state(self) -> str:
        """The word that `Client.status` shows: "live", "draining" or "lost"."""
        return _STATUS_WORDS.get(self.stage, "lost")

    @property
    def answering(self) -> bool:
        """Whether it has no channel, but the right server is at its address."""
        return self.stage is TaskState.ANSWERING
