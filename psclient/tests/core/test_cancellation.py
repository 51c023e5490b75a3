"""Scopes, and the manager that knows them."""

import pytest

from psclient.core.cancellation import CancellationManager, CancelScope
from psclient.tests.core.support import Boom


@pytest.mark.parametrize("cancel_first", [False, True])
def test_stop_is_called_once_whichever_comes_first(cancel_first):
    scope, stops = CancelScope(), []
    if cancel_first:
        scope.cancel()
    scope.on_cancel(lambda: stops.append(1))
    assert len(stops) == cancel_first
    scope.cancel()
    scope.cancel()
    assert scope.cancelled and stops == [1]


def test_the_manager_cancels_one_workers_scope_or_all():
    manager = CancellationManager()
    with manager.scope(0, bool) as first, manager.scope(1, bool) as second:
        manager.start_cancel(0)
        assert first.cancelled and not second.cancelled
        manager.start_cancel()
        assert second.cancelled


def test_a_cancellation_reaches_neither_past_nor_future_scopes():
    manager = CancellationManager()
    with pytest.raises(Boom), manager.scope(0, bool) as past:
        raise Boom
    manager.start_cancel()
    with manager.scope(0, bool) as future:
        assert not past.cancelled and not future.cancelled
