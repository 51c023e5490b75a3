"""`Monitor`, which gathers all that can be told about one client."""

from __future__ import annotations

import time
import traceback
from collections.abc import Callable

from psclient.checkpoints.checkpointer_set import CheckpointerSet
from psclient.core.queue import CoordinatedClosureQueue
from psclient.membership.membership import Membership
from psclient.observe import diagnosis, faults
from psclient.observe.diagnosis import Diagnosis
from psclient.observe.history import History
from psclient.observe.ps_usage import PsUsage, PsUsageReader
from psclient.observe.status import Status, take_status
from psclient.observe.tables import TableCounter
from psclient.observe.training import TrainingRecord
from psclient.program_end import is_clean_exit

_USAGE_SECONDS = 10.0


class Monitor:
    """The source of one client's status, diagnosis, metrics and live page.

    It measures on a thread of its own, from when it is made until `close`.

    Attributes:
        began: When the client had connected, by `time.perf_counter`.
        ending_error: The type and message of the exception that is ending the program, if any.
        got_sigterm: Whether SIGTERM is ending the program.
        exit_listeners: Called when SIGTERM is about to end the process, which closes nothing.
    """

    def __init__(
        self, queue: CoordinatedClosureQueue, membership: Membership, checkpoints: CheckpointerSet
    ) -> None:
        self.began = time.perf_counter()
        self.ending_error: str | None = None
        self.got_sigterm = False
        self.exit_listeners: list[Callable[[], object]] = []
        self.journal = queue.journal
        self.membership = membership
        self.checkpoints = checkpoints
        self.tables = TableCounter(membership)
        self.training = TrainingRecord()
        self._queue = queue
        self.history = History(queue)
        self.ps_usage = PsUsageReader(membership)

    def status(self) -> Status:
        return take_status(self._queue, self.membership, self.tables, self.history)

    def diagnose(self, seconds: float) -> Diagnosis:
        """Returns what has stopped the job, or else what slowed its last `seconds` of work."""
        found = self.faults()
        if found and found[0].bottleneck != "lost workers":
            return found[0]
        slowed = self.idleness(seconds) or self.bottleneck(seconds)
        return found[0] if found and not slowed.bottleneck else slowed

    def faults(self) -> list[Diagnosis]:
        """Returns a diagnosis of any lost ps, of a loss that is not finite, and of lost workers."""
        found = [
            faults.lost_ps(self.membership, self.checkpoint_age()),
            faults.not_finite(self.training.not_finite, self.checkpoints.not_finite),
            faults.lost_workers(self.membership, self._queue.dispatcher.queued),
        ]
        return [each for each in found if each]

    def idleness(self, seconds: float) -> Diagnosis | None:
        """Returns a diagnosis if nothing has run for `seconds`."""
        return diagnosis.idleness(self.journal, self._queue.dispatcher.queued, seconds)

    def bottleneck(self, seconds: float) -> Diagnosis:
        """Returns a diagnosis of the last `seconds` of work. It reads each call of that time."""
        workers = {m.task.index for m in self.membership.of_job("worker") if m.state == "live"}
        ps = len(self.membership.of_job("ps"))
        return diagnosis.bottleneck(self.journal, workers, ps, self.ps_usage, seconds)

    def recent_ps_usage(self) -> dict[int, PsUsage]:
        """Returns the usage over the last 10 s of each live ps for which that is known."""
        usage = self.ps_usage.between(time.perf_counter() - _USAGE_SECONDS)
        live = [m.task.index for m in self.membership.of_job("ps") if m.state == "live"]
        return {index: usage[index] for index in live if index in usage}

    def checkpoint_age(self) -> float | None:
        """Returns the age in seconds of the newest checkpoint that the client saved or restored."""
        latest = self.checkpoints.latest_time
        return max(0.0, time.time() - latest) if latest else None

    def note_ending_error(self, error: BaseException | None) -> None:
        """Records why the client is closing. It keeps only text, since an error holds frames."""
        if error and not is_clean_exit(error):
            self.ending_error = "".join(traceback.format_exception_only(error)).strip()

    def end_after_sigterm(self, save: Callable[[], object]) -> None:
        """Calls `save`, and then the `exit_listeners`."""
        self.got_sigterm = True
        save()
        for listener in self.exit_listeners:
            listener()

    def close(self) -> None:
        self.history.close()
