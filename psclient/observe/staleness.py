"""Reads from the stores how stale the gradients are, without ever waiting long for a ps."""

from __future__ import annotations

import contextlib
import threading
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from psclient import background
from psclient.membership.membership import Membership
from psclient.observe.diagnosis import Diagnosis
from psclient.store.store import command
from psclient.variables.stored.stores import cluster_stores

_WAIT_SECONDS = 0.25
_HIGH = 4.0  # which takes more than five workers


class Staleness(NamedTuple):
    """A store's recent mean, and whether a `Trainer`'s `consistency` makes up for it."""

    mean: float
    has_pace: bool

    def diagnosis(self) -> Diagnosis | None:
        if self.has_pace or self.mean < _HIGH:
            return None
        return Diagnosis(
            "stale gradients",
            f"A gradient is applied {self.mean:,.1f} updates after its step read the weights, on "
            "average. That can cost much accuracy, above all with Adam.",
            'Train with psclient.keras.Trainer and consistency="auto". In a loop of your own, use '
            "fewer workers or a lower learning rate, and compare the result with one worker's.",
        )


class StalenessReader:
    """Asks one client's stores for their staleness. If a ps is slow, it gives the last answer."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._latest: Staleness | None = None
        self._reading: threading.Thread | None = None
        self._lock = threading.Lock()

    def read(self) -> Staleness | None:
        """Returns the highest of any store, or `None` if none has had a gradient for a minute."""
        if self._membership.ps_failure or self._membership.closed:
            return None
        with self._lock:
            is_busy = self._reading and self._reading.is_alive()
            if (indexes := cluster_stores().in_use()) and not is_busy:
                self._reading = background.thread("staleness", self._ask, indexes)
                self._reading.start()
                self._reading.join(_WAIT_SECONDS)
        return self._latest

    def _ask(self, indexes: list[int]) -> None:
        with contextlib.suppress(tf.errors.OpError):
            replies = [cluster_stores().ask(index, command("staleness"))[0] for index in indexes]
            pairs = [reply.view(np.float64).tolist() for reply in replies if len(reply)]
            self._latest = max((Staleness(mean, bool(pace)) for mean, pace in pairs), default=None)
