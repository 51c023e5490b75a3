"""Saving the last state of a job with automatic saves, when it ends normally."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator

import tensorflow as tf
from absl import logging

from psclient.checkpoints.objects import CheckpointedObjects
from psclient.core.queue import CoordinatedClosureQueue
from psclient.timings import TIMINGS

SAVE_ERRORS = tf.errors.OpError, OSError, RuntimeError, ValueError


def save_last(
    everything: Collection[CheckpointedObjects],
    save_if_changed: Callable[[CheckpointedObjects], object],
    queue: CoordinatedClosureQueue,
    *,
    has_lost_ps: bool,
) -> None:
    """Saves each of `everything`. It raises the first error, unless the user has had it already."""
    errors: list[BaseException] = []
    for objects in everything:
        is_known = has_lost_ps or objects.save_failed
        try:
            save_if_changed(objects)
        except SAVE_ERRORS as error:
            if queue.closed:  # by another thread, which has saved
                return
            logging.error("No last checkpoint could be saved: %s", error)
            errors += _pending_error(queue) if is_known else [error]
    if errors:
        raise errors[0]


@contextlib.contextmanager
def ending_all_calls(queue: CoordinatedClosureQueue) -> Iterator[None]:
    """Cancels the calls that do not end soon, and starts no others until the end of the block."""
    with queue.barrier.limit(0) as limit:
        with contextlib.suppress(RuntimeError):  # another thread has closed the queue
            with contextlib.suppress(TimeoutError):
                queue.barrier.wait_for(limit, TIMINGS.last_calls)
            queue.cancel_all()
        yield


def _pending_error(queue: CoordinatedClosureQueue) -> list[BaseException]:
    try:
        queue.done()
    except Exception as error:
        return [error]
    return []
