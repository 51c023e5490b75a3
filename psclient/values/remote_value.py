"""`RemoteValue`, the future that `schedule` returns, and psclient's own ways to look inside it."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import operator
import time
import weakref
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from psclient import units
from psclient.core.callbacks import CallbackRunner, run_isolated
from psclient.core.closure import Closure
from psclient.core.queue import CoordinatedClosureQueue
from psclient.errors import InputError
from psclient.kinds import Structure
from psclient.process_state import PROCESS
from psclient.values.outputs import OutputDecoder


class RemoteValue(tf.distribute.coordinator.RemoteValue):
    """The future outputs of a scheduled function. `Client.schedule` and `Client.put` return one.

    It settles exactly once: with a result, an error or a cancellation. It can be awaited, and
    passed as an argument to a later `schedule`. `value["loss"]` and `a, b = value` give one
    `RemoteValue` for each of the outputs, without waiting.

    Example:
        ```python
        value = client.schedule(tf.function(lambda: {"loss": tf.constant(0.5)}))
        doubled = client.schedule(tf.function(lambda x: 2 * x), args=(value["loss"],))
        assert doubled.fetch() == 1
        ```
    """

    __slots__ = ("_closure", "_decoder", "_path", "_queue")

    def __init__(
        self,
        closure: Closure,
        decoder: OutputDecoder,
        queue: CoordinatedClosureQueue | None = None,
        path: tuple[Any, ...] = (),
    ) -> None:
        self._queue = queue  # `None` is for a value that has settled already
        self._closure = closure
        self._decoder = decoder
        self._path = path  # the keys that lead from the closure's whole outputs to this value

    def fetch(self, timeout: float | None = None) -> Any:
        """Waits, and returns the outputs as NumPy values, or raises the closure's error.

        Args:
            timeout: The most seconds to wait. With `None` there is no limit.

        Raises:
            FunctionRetryableError: The closure was cancelled.
            TimeoutError: It had not settled after `timeout` seconds. It carries on.

        Example:
            ```python
            value = client.schedule(tf.function(lambda: tf.range(3)))
            assert value.fetch(timeout=60).tolist() == [0, 1, 2]
            ```
        """
        return self._read(self._decoder.as_arrays, timeout)

    def get(self) -> Any:
        """Waits, and returns the outputs as tensors in the client, or raises as `fetch` does.

        Example:
            ```python
            value = client.schedule(tf.function(lambda: tf.range(3)))
            assert tf.is_tensor(value.get())
            ```
        """
        return self._read(self._decoder.as_tensors, None)

    def done(self) -> bool:
        """Returns whether it has a result, has failed or has been cancelled. It does not wait.

        Example:
            ```python
            value = client.schedule(tf.function(lambda: tf.constant(1)))
            client.join()
            assert value.done()
            ```
        """
        return self._closure.settled

    def cancel(self) -> bool:
        """Cancels this closure and those that need its outputs. `join` does not raise for it.

        A closure that is running is stopped. If it is known to be short, it finishes its step and
        keeps its result. This waits half a second at most to find out which of the two happens.

        Returns:
            Whether this call decided the outcome. If so, `cancelled()` is now true, though the
            closure may have run, in part or in whole.

        Example:
            ```python
            value = client.schedule(tf.function(lambda: tf.constant(1)))
            if not value.cancel():
                print("It had finished already:", value.fetch())
            ```
        """
        return bool(self._queue and self._queue.cancel_one(self._closure))

    def set_priority(self, priority: float) -> None:
        """Changes the closure's priority. It has no effect once a worker has taken the closure.

        Args:
            priority: The new priority. A closure with a higher one runs first.

        Example:
            ```python
            step = tf.function(lambda: tf.random.uniform([]))
            values = [client.schedule(step) for _ in range(100)]
            values[-1].set_priority(10)
            ```
        """
        priority = check_priority(priority)
        if self._queue:
            self._queue.set_priority(self._closure, priority)

    def cancelled(self) -> bool:
        """Returns whether it has settled by being cancelled. It does not wait.

        Example:
            ```python
            value = client.schedule(tf.function(lambda: tf.constant(1)))
            client.cancel_all()
            print("cancelled" if value.cancelled() else value.fetch())
            ```
        """
        failure = self._closure.failure
        return failure is not None and failure.cancelled

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Waits, and returns the error that `fetch` would raise, or `None` if there is a result.

        Args:
            timeout: The most seconds to wait. With `None` there is no limit.

        Raises:
            TimeoutError: It had not settled after `timeout` seconds. It carries on.

        Example:
            ```python
            value = client.schedule(tf.function(lambda: tf.constant(1)))
            assert value.exception(timeout=60) is None
            ```
        """
        self._closure.wait(timeout)
        failure = self._closure.failure
        return failure.error if failure else None

    def add_done_callback(self, fn: Callable[[RemoteValue], object]) -> None:
        """Calls `fn(self)` when this value settles, or at once if it has settled already.

        A later call comes from a thread that only runs callbacks, and `join` waits for it. An
        error in `fn` is logged. A pending error that `fn` meets is still raised by the next `join`.

        Args:
            fn: A function that takes this `RemoteValue`.

        Example:
            ```python
            losses = []
            value = client.schedule(tf.function(lambda: tf.constant(0.5)))
            value.add_done_callback(lambda settled: losses.append(settled.fetch()))
            client.join()
            assert losses == [0.5]
            ```
        """
        if not callable(fn):
            raise ValueError(f"add_done_callback takes a callable, not {fn!r}.")
        callback = functools.partial(fn, self)
        if self.done():
            run_isolated(callback)
        else:
            self._closure.listen(functools.partial(PROCESS.part(CallbackRunner).submit, callback))

    @property
    def worker(self) -> int | None:
        """The index of the worker that last took the closure, or `None` if none has yet."""
        return self._closure.worker

    @property
    def attempts(self) -> int:
        """How many times a worker has taken the closure. It is above 1 if it had to run again."""
        return self._closure.attempts

    def __await__(self) -> Generator[Any, None, Any]:
        loop = asyncio.get_running_loop()
        settled = asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed meanwhile
                loop.call_soon_threadsafe(settled.set)

        self._closure.listen(wake)
        try:
            yield from settled.wait().__await__()
        finally:
            self._closure.forget(wake)
        return self.fetch()

    def __getitem__(self, key: Any) -> RemoteValue:
        if self._decoder.has_spec:
            spec = spec_of(self)
            if not isinstance(spec, Mapping | list | tuple):
                raise TypeError(f"Only a dict, list or tuple of outputs has parts, not {spec}.")
            if isinstance(key, slice):
                raise TypeError("Take the outputs one at a time, and not by a slice.")
            if isinstance(spec, Mapping) and key not in spec:
                raise KeyError(f"{key!r} is not among the outputs, which are {list(spec)}.")
            spec[key]  # raises now for an index that is out of range
        return RemoteValue(self._closure, self._decoder, self._queue, (*self._path, key))

    def __iter__(self) -> Iterator[RemoteValue]:
        spec = spec_of(self)
        if not isinstance(spec, list | tuple):
            raise TypeError(f"Only a list or tuple of outputs can be unpacked, not {spec}.")
        return (self[position] for position in range(len(spec)))

    def __repr__(self) -> str:
        closure = self._closure
        state = closure.phase.name.lower()
        if closure.settled:
            state = "cancelled" if self.cancelled() else "failed" if closure.failure else "finished"
        return f"<RemoteValue {state}>"

    def _read(self, decode: Callable[[Any], Any], timeout: float | None) -> Any:
        """Waits, decodes the result, and adds the time that took to the timer of fetches."""
        began = time.perf_counter()
        outputs = decode(self._closure.get(timeout))
        if self._queue:
            self._queue.journal.fetching += time.perf_counter() - began
        return self._select(outputs)

    def _select(self, structure: Structure) -> Any:
        """Returns the piece of the closure's whole outputs that this value stands for."""
        return functools.reduce(operator.getitem, self._path, structure)


# What follows is for psclient's own use. These are functions, and not methods, so that
# `RemoteValue` shows users nothing but its API.


def closure_of(value: RemoteValue) -> Closure:
    """Returns the closure whose outputs `value` stands for."""
    return value._closure


def check_priority(priority: Any) -> float:
    """Returns `priority` as a Python number, or raises `ValueError`."""
    if type(priority) is int:
        return priority
    if not units.is_number(priority):
        raise ValueError(f"priority must be a number, not {priority!r}.")
    return units.to_python(priority)


def weak_reference(value: RemoteValue) -> Callable[[], RemoteValue | None]:
    """Returns a weak reference to `value`, which lasts as long as its closure does.

    The `RemoteValue` object itself may be gone by then, so the reference makes an equal one.
    """
    closure, decoder, path = weakref.ref(value._closure), value._decoder, value._path
    return lambda: RemoteValue(live, decoder, None, path) if (live := closure()) else None


def offset_of(value: RemoteValue) -> int:
    """Returns the index of the first tensor of `value` among all that its closure returns."""
    spec, offset = value._decoder.spec, 0
    for key in value._path:
        earlier = [spec[k] for k in spec if k < key] if isinstance(spec, Mapping) else spec[:key]
        leaves = tf.nest.flatten(earlier)
        offset += sum(len(leaf.flatten()) for leaf in leaves if isinstance(leaf, tf.TypeSpec))
        spec = spec[key]
    return offset


def spec_of(value: RemoteValue) -> Any:
    """Returns the `TypeSpec`s of `value`, in its structure. It does not wait."""
    if not value._decoder.has_spec:
        raise ValueError(
            "The outputs of a plain callable have no known type until it has run, so they cannot "
            "be unpacked or passed to a tf.function. Fetch them, or make it a tf.function."
        )
    return value._select(value._decoder.spec)


def spec_key(value: RemoteValue) -> Hashable:
    """Returns a key that is cheap to compare. Values with equal keys have the same spec."""
    return value._decoder.serial, value._path


def tensors_of(value: RemoteValue) -> Any:
    """Returns what `value.get()` does, but does not count as time that the user spent fetching."""
    return value._select(value._decoder.as_tensors(value._closure.get()))


def fetch(structure: Structure) -> Any:
    """Fetches every `RemoteValue` in `structure`.

    If several failed, it raises the error that is nearest the cause: a closure's own error, else
    an `InputError`, else a cancellation.
    """
    leaves = tf.nest.flatten(structure)
    indirect_failures = []
    for leaf in leaves:
        if isinstance(leaf, RemoteValue) and (error := leaf.exception()):
            if not leaf.cancelled() and not isinstance(error, InputError):
                leaf.fetch()
            indirect_failures.append(leaf)
    if indirect_failures:
        min(indirect_failures, key=RemoteValue.cancelled).fetch()
    base_class = tf.distribute.coordinator.RemoteValue  # replicas are of this class too
    fetched = [leaf.fetch() if isinstance(leaf, base_class) else leaf for leaf in leaves]
    return tf.nest.pack_sequence_as(structure, fetched)


def resolve(structure: Structure) -> Any:
    """Replaces each `RemoteValue` in `structure` by its tensors, waiting if need be."""
    return tf.nest.map_structure(
        lambda leaf: tensors_of(leaf) if isinstance(leaf, RemoteValue) else leaf, structure
    )
