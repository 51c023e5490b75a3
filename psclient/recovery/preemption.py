"""Saving a last checkpoint when the client's process or a ps has got SIGTERM."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

from absl import logging

from psclient import background, termination
from psclient.checkpoints.checkpointer_set import CheckpointerSet
from psclient.cluster.exchange import Need
from psclient.core.deadline import Deadline
from psclient.core.queue import CoordinatedClosureQueue
from psclient.core.scheduler.state import DispatchLimit
from psclient.membership.membership import Membership
from psclient.rpc.health import STOPPED, ProbedChannel
from psclient.tfcompat.patches import own_executor
from psclient.timings import TIMINGS

_CALLS_SHARE = 0.4  # of the time limit. Running calls get that long, and the save gets the rest.
_POLL_SECONDS = 0.02


class PreemptionSaver:
    """Saves what has changed before the client's process or a ps ends."""

    def __init__(
        self, queue: CoordinatedClosureQueue, membership: Membership, checkpoints: CheckpointerSet
    ) -> None:
        self._queue = queue
        self._membership = membership
        self._checkpoints = checkpoints
        self._calls_seconds = _CALLS_SHARE * termination.time_limit()
        self._lock = threading.Lock()  # for one save at a time, when several tasks are stopping

    def before_exit(self) -> None:
        """Saves, and then lets the servers exit, as they may have got SIGTERM too."""
        logging.warning("The client has got SIGTERM.")
        self._checkpoints.announce_leaving()
        with self._saved():
            self._membership.release_servers()

    def ps_is_stopping(self, channel: ProbedChannel) -> None:
        """Starts a thread that saves, lets the ps exit, and then reports it as failed."""
        background.thread("last-save", self._see_ps_out, channel).start()

    def _see_ps_out(self, channel: ProbedChannel) -> None:
        logging.warning("The parameter server %s has got SIGTERM.", channel)
        with self._saved():
            channel.exchange.tell(Need.NONE)
            # If the failure came any earlier, `recover` could restore to the old process.
            deadline = Deadline(2 * TIMINGS.probe)
            while not channel.problem() and not deadline.passed():
                time.sleep(_POLL_SECONDS)
            self._membership.evict(channel, STOPPED)

    @contextlib.contextmanager
    def _saved(self) -> Iterator[None]:
        """Saves if that is possible, and starts no closure until the end of the block.

        It also waits for a file that a Keras callback is writing, which needs the ps tasks.
        """
        with self._queue.barrier.limit(0) as limit:
            try:
                with self._lock, own_executor():
                    if self._checkpoints.by_directory and not self._membership.ps_failure:
                        self._end_calls(limit)
                        self._checkpoints.save_changed()
            except Exception as error:
                if not self._queue.closed:
                    logging.error("No last checkpoint could be saved: %s", error)
            termination.await_writes()
            yield

    def _end_calls(self, limit: DispatchLimit) -> None:
        """Waits for the running calls. Those that take too long are ended, and queued again."""
        try:
            self._queue.barrier.wait_for(limit, self._calls_seconds)
        except TimeoutError:
            for member in self._membership.of_job("worker"):
                if session := member.session:  # an eviction alone lets a plain callable run on
                    session.worker.stop(interrupt=True)
            self._membership.evict_all_workers("is interrupted for a last checkpoint")
