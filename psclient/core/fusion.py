"""How many closures may share one remote call."""

from __future__ import annotations

from psclient.core.closure import Closure

# Long enough to make a round trip's cost vanish, and short enough that workers end together and
# that losing one repeats little.
CALL_SECONDS = 0.05
# Beyond this, copying outweighs the round trip that fusing saves.
CALL_BYTES = 1 << 20


def call_size(closure: Closure) -> int:
    """How many closures like this one fill a call."""
    seconds, size = closure.meter.seconds, closure.size + closure.meter.result_bytes
    if closure.kin is None or seconds is None:
        return 1
    return max(1, min(int(CALL_SECONDS / max(seconds, 1e-6)), CALL_BYTES // max(size, 1)))


class Allowance:
    """Decides which closures may join the call that `first` begins.

    Args:
        first: The closure that is dispatched in any case.
        share: The most closures that this worker may take without starving the others.
    """

    def __init__(self, first: Closure, share: int) -> None:
        self._places = 0 if first.attempts else min(share, call_size(first)) - 1
        self._kin = first.kin
        self._result_bytes = first.meter.result_bytes
        self._bytes = CALL_BYTES - first.size - self._result_bytes

    def admit(self, closure: Closure) -> bool:
        """Counts `closure` in, and returns whether the call could hold it."""
        self._places -= 1
        self._bytes -= closure.size + self._result_bytes
        fits = self._places >= 0 and self._bytes >= 0
        return fits and not closure.attempts and closure.kin == self._kin
