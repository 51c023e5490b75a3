"""Reads from the stores how stale the gradients are, without ever waiting long for a ps."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from psclient.membership.membership import Membership
from psclient.observe.background_read import BackgroundRead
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
        self._reading = BackgroundRead("staleness", membership, _WAIT_SECONDS)

    def read(self) -> Staleness | None:
        """Returns the highest of any store, or `None` if none has had a gradient for a minute."""
        if self._membership.ps_failure or self._membership.closed:
            return None
        if cluster_stores().in_use():
            self._reading.run(self._ask)
        return self._latest

    def _ask(self) -> None:
        stores = cluster_stores()
        replies = [stores.ask(index, command("staleness"))[0] for index in stores.in_use()]
        pairs = [reply.view(np.float64).tolist() for reply in replies if len(reply)]
        self._latest = max((Staleness(mean, bool(pace)) for mean, pace in pairs), default=None)
