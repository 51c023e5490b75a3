"""Limits on how many batches one run through a dataset's shards may have.

Nobody knows a shard's length before it has been read, and a call may end early or be lost. So a
call *reserves* some batches before it starts, and afterwards *settles* how many of them have run.

Workers' threads call `is_reached`, `reserve` and `settle`. The thread that runs the epoch calls the
other methods.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable

# A call that finds every batch reserved waits this long for one, and then goes back to the queue.
# So it holds up a cancellation or a checkpoint no longer than an ordinary call does.
_WAIT_SECONDS = 0.05


class BatchLimit:
    """The base of the limits, which lets every batch run."""

    def wants_shard(self) -> bool:
        """Returns whether to queue another shard now."""
        return True

    def note_shard(self) -> None:
        """Records that the next shard is being queued."""

    def share_among(self, calls: int) -> None:
        """Records how many calls can run at once."""

    def is_reached(self, shard: int) -> bool:
        """Returns whether `shard` is to run no more batches. Once true, it stays true."""
        return False

    def reserve(self, shard: int, most: int, expected: int) -> int:
        """Returns how many batches the next call of `shard` may run, which may be none.

        Args:
            most: The most that the call may run for other reasons.
            expected: About the most that the call will have time for.
        """
        return most

    def settle(self, shard: int, reserved: int, ran: int, *, finished: bool) -> None:
        """Ends a reservation. `ran` batches were acknowledged, and the shard may be `finished`."""


class BatchBudget(BatchLimit):
    """A limit of exactly `size` batches, from whichever shards the workers are reading.

    What a call has reserved and not run goes back to the others, as does all of a lost call's.

    Attributes:
        size: How many batches may run in all.
        used: How many have been acknowledged.
    """

    def __init__(self, size: int, used: int = 0) -> None:
        self.size = size
        self.used = used
        self._reserved = 0  # by the calls that are running. With `used`, it is at most `size`.
        self._calls = 1
        self._changed = threading.Condition()

    @property
    def is_spent(self) -> bool:
        """Whether all the batches have run."""
        return self.used == self.size

    def wants_shard(self) -> bool:
        return not self.is_spent

    def share_among(self, calls: int) -> None:
        self._calls = max(1, calls)

    def is_reached(self, shard: int) -> bool:
        return self.is_spent

    def reserve(self, shard: int, most: int, expected: int) -> int:
        """Gives an even share of what is left, and no more than is `expected` to be used.

        Thus all workers end together, and a slow one keeps few batches from the others.
        """
        with self._changed:
            self._changed.wait_for(
                lambda: self.is_spent or self.used + self._reserved < self.size, _WAIT_SECONDS
            )
            left = self.size - self.used
            count = min(most, expected, math.ceil(left / self._calls), left - self._reserved)
            self._reserved += count
            return count

    def settle(self, shard: int, reserved: int, ran: int, *, finished: bool) -> None:
        with self._changed:
            self._reserved -= reserved
            self.used += ran
            self._changed.notify_all()


class InRounds(BatchLimit):
    """A limit that runs the batches of another in rounds, each after the one before has ended.

    What a lost call had reserved goes to another. The caller ends the last round, which may be
    short.

    Args:
        size: Returns how many batches a round has now.
        end_round: Is called when they have all run, by the thread that begins the next round.
    """

    def __init__(
        self, limit: BatchLimit, size: Callable[[], int], end_round: Callable[[], object]
    ) -> None:
        self._limit, self._size, self._end_round = limit, size, end_round
        self._ran = self._running = 0
        self._changed = threading.Condition()

    def wants_shard(self) -> bool:
        return self._limit.wants_shard()

    def share_among(self, calls: int) -> None:
        self._limit.share_among(calls)

    def is_reached(self, shard: int) -> bool:
        return self._limit.is_reached(shard)

    def reserve(self, shard: int, most: int, expected: int) -> int:
        with self._changed:
            if not self._changed.wait_for(self._has_room, _WAIT_SECONDS):
                return 0
            if self._ran >= self._size() and not self._running:
                self._end_round()
                self._ran = 0
                self._changed.notify_all()
            self._running += 1
        if not (count := self._limit.reserve(shard, min(most, 1), expected)):
            self._release(0)
        return count

    def settle(self, shard: int, reserved: int, ran: int, *, finished: bool) -> None:
        self._limit.settle(shard, reserved, ran, finished=finished)
        if reserved:
            self._release(ran)

    def _has_room(self) -> bool:
        return not self._running or self._ran + self._running < self._size()

    def _release(self, ran: int) -> None:
        with self._changed:
            self._running -= 1
            self._ran += ran
            self._changed.notify_all()


class FirstBatches(BatchLimit):
    """A limit that lets at least the first `size` batches run, of shards that are not shuffled.

    The first shard runs alone. After that, as many run at once as seem to be needed, judging by the
    lengths of the finished ones. If that was too many, the caller drops the later results.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._counts: list[int] = []  # the batches that have run in each shard that was queued
        self._finished_shards = 0
        self._finished_batches = 0  # in those shards
        self._lock = threading.Lock()

    def wants_shard(self) -> bool:
        with self._lock:
            queued, finished = len(self._counts), self._finished_shards
            if sum(self._counts) >= self._size:
                return False
            return queued == finished or 0 < queued * self._finished_batches < finished * self._size

    def note_shard(self) -> None:
        with self._lock:
            self._counts.append(0)

    def is_reached(self, shard: int) -> bool:
        return not self._room_in(shard)

    def reserve(self, shard: int, most: int, expected: int) -> int:
        return min(most, self._room_in(shard))

    def settle(self, shard: int, reserved: int, ran: int, *, finished: bool) -> None:
        with self._lock:
            self._counts[shard] += ran
            if finished:
                self._finished_shards += 1
                self._finished_batches += self._counts[shard]

    def _room_in(self, shard: int) -> int:
        """Returns how many more batches of `shard` can be among the first."""
        with self._lock:
            return max(0, self._size - sum(self._counts[: shard + 1]))
