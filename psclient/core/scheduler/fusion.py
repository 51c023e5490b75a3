"""Decides how many closures are fused, which means that they share one remote call."""

from __future__ import annotations

from psclient.core.closure import Closure, FunctionStats

# Long enough to make a round trip's cost vanish, and short enough that workers end together and
# that losing one repeats little.
CALL_SECONDS = 0.05
# Beyond this, copying outweighs the round trip that fusing saves.
CALL_BYTES = 1 << 20
# A call costs the client most of a millisecond, and those costs add up under the interpreter lock.
# So dividing less work than this among several workers loses more time than it saves.
SMALL_CALL_SECONDS = 0.005
# No call is planned to take this long, so one that does has a closure that broke its estimate.
_OVERRUN_SECONDS = 2 * CALL_SECONDS


def call_size(closure: Closure) -> int:
    """Returns how many closures like this one fill a call."""
    seconds, size = closure.stats.seconds, closure.size + closure.stats.result_bytes
    if closure.fusion_key is None or seconds is None or closure.timeout:
        return 1
    fitting = min(CALL_SECONDS / max(seconds, 1e-6), CALL_BYTES / max(size, 1))
    return max(1, int(closure.stats.call_scale * fitting))


class Streak:
    """Counts the closures of one function that have just finished, in a row and on time.

    An even share of the queue is tiny when many workers keep up with the caller, and the client
    then spends its time on calls. So a worker may exceed its share to fill a small call. That
    leaves others idle if the closures turn out to be long, so it takes no more than the streak.
    """

    def __init__(self) -> None:
        self.end()

    def end(self) -> None:
        """Forgets the streak, as the next closures may be unlike those before them."""
        self._stats: FunctionStats | None = None
        self._length = 0

    def note_call(self, stats: FunctionStats, finished: int, seconds: float | None) -> None:
        """Records that a call has finished so many closures of one function in `seconds`."""
        if stats is not self._stats:
            self._stats, self._length = stats, 0
        on_time = seconds is not None and seconds < _OVERRUN_SECONDS
        self._length = self._length + finished if on_time else 0

    @property
    def is_short(self) -> bool:
        """Whether there is a streak, and several of its closures fit into a small call."""
        seconds = self._stats.seconds if self._stats and self._length else None
        return seconds is not None and 2 * seconds <= SMALL_CALL_SECONDS

    def least_share(self, closure: Closure) -> int:
        """Returns how many closures like this one a worker may take, however many others idle."""
        seconds = closure.stats.seconds
        if closure.stats is not self._stats or seconds is None:
            return 0
        return min(self._length, int(SMALL_CALL_SECONDS / max(seconds, 1e-6)))


class FusionBudget:
    """Decides which closures may join the call that `first` begins.

    Args:
        first: The closure that is dispatched in any case.
        share: The most closures that this worker may take without starving the others.
        quota: That worker's memory.
    """

    def __init__(self, first: Closure, share: int, quota: float) -> None:
        self._first = first
        self._closures_left = 0 if first.attempts else min(share, call_size(first)) - 1
        self._result_bytes = first.stats.result_bytes
        self._bytes_left = first.stats.call_scale * CALL_BYTES - first.size - self._result_bytes
        self._memory_left = quota - first.size - sum(cached.size for cached in first.cached_values)

    def try_add(self, closure: Closure) -> bool:
        """Charges `closure` to the budget, and returns whether it may join the call."""
        first = self._first
        self._closures_left -= 1
        self._bytes_left -= closure.size + self._result_bytes
        self._memory_left -= closure.size
        return (
            min(self._closures_left, self._bytes_left, self._memory_left) >= 0
            and not (closure.attempts or closure.timeout)
            and closure.fusion_key == first.fusion_key
            and closure.priority == first.priority
            and closure.placement == first.placement
        )
