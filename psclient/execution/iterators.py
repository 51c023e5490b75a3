"""Finds the iterators that a failed call has broken, so that only those start again.

When a call fails while it is reading an iterator, TensorFlow cancels that iterator's threads for
good. The iterator then gives what it has buffered, and claims to have ended, even if it is endless.
See test_races_of_error_against_dispatch. There is no way to ask it whether that has happened. So an
iterator is *in doubt* after such a failure, and counts as broken if it later ends.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from psclient.values.per_worker import PerWorkerValues, Replica, ReplicaStore

END_ERRORS = tf.errors.OutOfRangeError, tf.errors.CancelledError, StopIteration
"""What the read of an iterator raises at its end, whether that is true or not."""


class IteratorDoubts:
    """Tracks which of a worker's iterators a failure may have broken, and restarts them.

    Only its thread uses it.
    """

    def __init__(self, store: ReplicaStore) -> None:
        self._store = store
        # For each replica that has been through a failure, whether it is in doubt.
        self._in_doubt: weakref.WeakKeyDictionary[Replica, bool] = weakref.WeakKeyDictionary()

    def note_failure(self, arguments: Iterable[Any], *, in_doubt: bool) -> None:
        """Notes that a closure with these arguments has failed, or was aborted."""
        for _, replica in self._iterators_in(arguments):
            self._in_doubt[replica] = in_doubt or self._in_doubt.get(replica, False)

    def restart_in_doubt(self, arguments: Iterable[Any]) -> bool:
        """Restarts the iterators that are in doubt, and returns whether there is any.

        Call it before a closure that might not notice a false end, as a `for` loop would not.
        """
        return self._restart(arguments, lambda replica: self._in_doubt[replica])

    def restart_broken(self, arguments: Iterable[Any]) -> bool:
        """Restarts the iterators whose end cannot be trusted, and returns whether there is any."""
        return self._restart(
            arguments, lambda replica: self._in_doubt[replica] or replica.is_endless()
        )

    def replace_empty_shares(self, arguments: Iterable[Any]) -> bool:
        """Restarts with other data each iterator that has ended because its share is empty.

        Returns whether there is any.
        """
        chosen = [v for v, replica in self._iterators_in(arguments) if replica.give_up_share()]
        if chosen:  # the closure runs again, and its end may have broken its other iterators
            self.note_failure(arguments, in_doubt=True)
        for value in chosen:
            self._store.discard(value)
        return bool(chosen)

    def leave_ended_shares(self, arguments: Iterable[Any]) -> bool:
        """Has each iterator that has ended give way to another share, if the worker holds one.

        Returns whether any has.
        """
        moved = False
        for value, replica in self._iterators_in(arguments):
            replica.has_ended = self._store.holds_several(value) and not replica.is_endless()
            moved |= replica.has_ended and self._store.pass_turn(value)
        if moved:  # the closure runs again, and its end may have broken its endless iterators
            iterators = self._iterators_in(arguments)
            self.note_failure([v for v, r in iterators if r.is_endless()], in_doubt=True)
        return moved

    def _restart(self, arguments: Iterable[Any], wanted: Callable[[Replica], bool]) -> bool:
        """Has the worker build again each `wanted` iterator that has been through a failure."""
        found = self._iterators_in(arguments) if self._in_doubt else []
        chosen = [
            value for value, replica in found if replica in self._in_doubt and wanted(replica)
        ]
        for value in chosen:
            self._store.discard(value)
        return bool(chosen)

    def _iterators_in(self, arguments: Iterable[Any]) -> list[tuple[PerWorkerValues, Replica]]:
        return [
            (argument, replica)
            for argument in arguments
            if isinstance(argument, PerWorkerValues)
            and (replica := self._store.replica(argument)).holds_iterator()
        ]
