"""The components of a client that other psclient code, such as the Keras trainer, works with."""

from __future__ import annotations

from dataclasses import dataclass

from psclient.checkpoints.checkpointer_set import CheckpointerSet
from psclient.core.errors import closed_error
from psclient.core.queue import CoordinatedClosureQueue
from psclient.data.epochs.epoch_runner import EpochRunner
from psclient.membership.membership import Membership
from psclient.observe.monitor import Monitor
from psclient.submit.tracing import Tracer
from psclient.variables.registry import VariableRegistry


@dataclass(frozen=True)
class ClientInternals:
    """The components of one `Client`. `psclient.client.internals_of` gives them; users never do."""

    queue: CoordinatedClosureQueue
    membership: Membership
    variables: VariableRegistry
    tracer: Tracer
    epochs: EpochRunner
    checkpoints: CheckpointerSet
    monitor: Monitor

    def check_usable(self) -> None:
        """Raises if the client is closed, a ps has failed, or too few workers are live."""
        if self.queue.closed:
            raise closed_error()
        if self.membership.ps_failure or self.membership.shortage:
            self.queue.done()  # if the same error is pending, this is its one raising
            self.membership.raise_if_unusable()
