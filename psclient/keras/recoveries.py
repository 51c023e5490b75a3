"""`Recoveries`: when a trainer's method recovers from the failure of a ps, and when it gives up."""

from __future__ import annotations

import tensorflow as tf

from psclient.client import Client, internals_of


class Recoveries:
    """The recoveries of one call of a trainer's method."""

    def __init__(self, client: Client) -> None:
        self._client, self._internals = client, internals_of(client)
        self._failures = 0  # since the last progress
        self._count = self._internals.checkpoints.recoveries  # those that the call has allowed for

    def note_progress(self) -> None:
        """Records that some work has been done which no later failure can undo."""
        self._failures = 0

    def recover_from(self, error: tf.errors.OpError) -> None:
        """Recovers from the ps failure that has caused `error`.

        It raises if no ps has failed, if there is no checkpoint, if the ps does not come back in
        time, or if there have been `max_attempts` failures since the last progress.
        """
        checkpoints, failure = self._internals.checkpoints, self._internals.membership.check_ps()
        # With no failure now, another thread may have recovered from it first.
        if not failure and self._count == checkpoints.recoveries:
            raise error
        self._failures += 1
        if self._failures >= self._internals.queue.max_attempts or not checkpoints.by_directory:
            raise failure or error from None
        self._client.recover()
        self._count = checkpoints.recoveries
