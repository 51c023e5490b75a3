"""Waiting for many `RemoteValue`s, in the manner of `concurrent.futures`."""

from __future__ import annotations

import contextlib
import functools
import queue
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, FIRST_EXCEPTION
from typing import NamedTuple

from psclient.core.deadline import Deadline
from psclient.values.remote_value import RemoteValue, closure_of


class DoneAndNotDone(NamedTuple):
    """What `wait` returns: the values that have settled, and those that have not."""

    done: set[RemoteValue]
    not_done: set[RemoteValue]


def as_completed(
    values: Iterable[RemoteValue], timeout: float | None = None
) -> Iterator[RemoteValue]:
    """Yields each value once, in the order in which they settle.

    Args:
        values: The `RemoteValue`s to wait for.
        timeout: The most seconds to wait for all of them, counted from this call.

    Raises:
        TimeoutError: Some values had not settled after `timeout` seconds. They carry on.

    Example:
        ```python
        square = tf.function(lambda x: x * x)
        values = [client.schedule(square, args=(tf.constant(n),)) for n in range(4)]
        for value in psclient.as_completed(values):
            print(value.fetch())
        ```
    """
    return _yield_as_settled(_distinct(values), Deadline(timeout))


def wait(
    values: Iterable[RemoteValue], timeout: float | None = None, return_when: str = ALL_COMPLETED
) -> DoneAndNotDone:
    """Waits for values to settle, and returns the sets `(done, not_done)`.

    Args:
        values: The `RemoteValue`s to wait for.
        timeout: The most seconds to wait. After that it returns, and does not raise.
        return_when: `"ALL_COMPLETED"`, `"FIRST_COMPLETED"` or `"FIRST_EXCEPTION"`, which are the
            constants of `concurrent.futures`. A cancellation is not an exception.

    Example:
        ```python
        step = tf.function(lambda: tf.random.uniform([]))
        values = [client.schedule(step) for _ in range(4)]
        done, not_done = psclient.wait(values, return_when="FIRST_COMPLETED")
        assert done
        ```
    """
    choices = ALL_COMPLETED, FIRST_COMPLETED, FIRST_EXCEPTION
    if return_when not in choices:
        raise ValueError(f"return_when must be one of {choices}, not {return_when!r}.")
    awaited = _distinct(values)
    arrivals = _yield_as_settled(awaited, Deadline(timeout))
    with contextlib.closing(arrivals), contextlib.suppress(TimeoutError):
        for value in arrivals:
            if return_when == FIRST_COMPLETED:
                break
            if return_when == FIRST_EXCEPTION and value.exception() and not value.cancelled():
                break
    done = {value for value in awaited if value.done()}
    return DoneAndNotDone(done, set(awaited) - done)


def _distinct(values: Iterable[RemoteValue]) -> list[RemoteValue]:
    """Checks that `values` are `RemoteValue`s, and returns them without repeats."""
    if isinstance(values, RemoteValue):
        raise ValueError("Pass a list of RemoteValues, and not a single one.")
    listed = list(values)
    for value in listed:
        if not isinstance(value, RemoteValue):
            raise ValueError(f"Only RemoteValues can be waited for, not {value!r}.")
    return list(dict.fromkeys(listed))


def _yield_as_settled(
    values: list[RemoteValue], deadline: Deadline
) -> Generator[RemoteValue, None, None]:
    """Yields each value as it settles. Raises `TimeoutError` at the deadline."""
    arrived: queue.SimpleQueue[RemoteValue] = queue.SimpleQueue()
    listeners = {value: functools.partial(arrived.put, value) for value in values}
    del values  # so that a value which the caller has dealt with can be freed
    try:
        for value, listener in listeners.items():
            closure_of(value).listen(listener)
        while listeners:
            try:
                value = arrived.get(timeout=deadline.remaining())
            except queue.Empty:
                raise TimeoutError(f"{len(listeners)} values were not ready in time.") from None
            del listeners[value]
            yield value
    finally:
        for value, listener in listeners.items():
            closure_of(value).forget(listener)
