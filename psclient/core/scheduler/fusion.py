"""Decides how many closures are fused, which means that they share one remote call."""

from __future__ import annotations

from psclient.core.closure import Closure

# Long enough to make a round trip's cost vanish, and short enough that workers end together and
# that losing one repeats little.
CALL_SECONDS = 0.05
# Beyond this, copying outweighs the round trip that fusing saves.
CALL_BYTES = 1 << 20


def call_size(closure: Closure) -> int:
    """Returns how many closures like this one fill a call."""
    seconds, size = closure.stats.seconds, closure.size + closure.stats.result_bytes
    if closure.fusion_key is None or seconds is None or closure.timeout:
        return 1
    return max(1, min(int(CALL_SECONDS / max(seconds, 1e-6)), CALL_BYTES // max(size, 1)))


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
        self._bytes_left = CALL_BYTES - first.size - self._result_bytes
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
