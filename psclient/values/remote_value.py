"""`RemoteValue`: what `schedule` returns."""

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
from psclient.values.outputs import Outputs

CALLBACK_RUNNER = CallbackRunner()


class RemoteValue(tf.distribute.coordinator.RemoteValue):
    """The future outputs of a scheduled function.

    It settles exactly once: with a result, an error or a cancellation. It can be awaited, and
    passed as an argument to a later `schedule`. `value["loss"]` and `a, b = value` give one
    `RemoteValue` for each part of the outputs, without waiting.
    """

    __slots__ = ("_closure", "_outputs", "_path", "_queue")

    def __init__(
        self,
        closure: Closure,
        outputs: Outputs,
        queue: CoordinatedClosureQueue | None = None,
        path: tuple[Any, ...] = (),
    ) -> None:
        self._queue = queue  # which one that has settled can do without
        self._closure = closure
        self._outputs = outputs
        self._path = path

    def fetch(self, timeout: float | None = None) -> Any:
        """Waits, and returns the outputs as NumPy values, or raises the closure's error.

        Raises:
            FunctionRetryableError: The closure was cancelled.
            TimeoutError: It had not settled after `timeout` seconds. It carries on.
        """
        return self._read(self._outputs.as_arrays, timeout)

    def get(self) -> Any:
        """Like `fetch`, but returns tensors."""
        return self._read(self._outputs.as_tensors, None)

    def done(self) -> bool:
        """Whether it has settled, in any way."""
        return self._closure.settled

    def cancel(self) -> bool:
        """Cancels this closure and its dependants, and no other. `join` does not raise for it.

        One that is running is stopped. If it is known to be short it finishes its step, and then
        keeps its result. This waits half a second at most to find out which.

        Returns:
            Whether this call decided the outcome. If so, `cancelled()` is now true, though the
            closure may have run, in part or in whole.
        """
        return bool(self._queue and self._queue.cancel_one(self._closure))

    def set_priority(self, priority: float) -> None:
        """Moves the closure in the queue. It does nothing to one that has been dispatched."""
        priority = check_priority(priority)
        if self._queue:
            self._queue.set_priority(self._closure, priority)

    def cancelled(self) -> bool:
        """Whether it has settled by being cancelled."""
        failure = self._closure.failure
        return failure is not None and failure.cancelled

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Waits, and returns the error that `fetch` would raise, or `None`."""
        self._closure.wait(timeout)
        failure = self._closure.failure
        return failure.error if failure else None

    def add_done_callback(self, fn: Callable[[RemoteValue], object]) -> None:
        """Calls `fn(self)` once this has settled; at once, if it has.

        Later calls come from a thread that runs callbacks only, and `join` waits for them. An
        error in `fn` is logged.
        """
        if not callable(fn):
            raise ValueError(f"add_done_callback takes a callable, not {fn!r}.")
        callback = functools.partial(fn, self)
        if self.done():
            run_isolated(callback)
        else:
            self._closure.listen(functools.partial(CALLBACK_RUNNER.submit, callback))

    @property
    def worker(self) -> int | None:
        """The index of the worker that it was last dispatched to."""
        return self._closure.worker

    @property
    def attempts(self) -> int:
        """How many times it has been dispatched."""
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
        if self._outputs.traced:
            spec = spec_of(self)
            if not isinstance(spec, Mapping | list | tuple):
                raise TypeError(f"Only a dict, list or tuple of outputs has parts, not {spec}.")
            if isinstance(key, slice):
                raise TypeError("Take the outputs one at a time, and not by a slice.")
            if isinstance(spec, Mapping) and key not in spec:
                raise KeyError(f"{key!r} is not among the outputs, which are {list(spec)}.")
            spec[key]
        return RemoteValue(self._closure, self._outputs, self._queue, (*self._path, key))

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
        began = time.perf_counter()
        outputs = decode(self._closure.get(timeout))
        if self._queue:
            self._queue.journal.fetching += time.perf_counter() - began
        return self._select(outputs)

    def _select(self, structure: Any) -> Any:
        return functools.reduce(operator.getitem, self._path, structure)


# These are functions so that `RemoteValue` shows users nothing but its API.


def closure_of(value: RemoteValue) -> Closure:
    return value._closure


def check_priority(priority: Any) -> float:
    if type(priority) is int:
        return priority
    if not units.is_number(priority):
        raise ValueError(f"priority must be a number, not {priority!r}.")
    return float(priority)


def weakly(value: RemoteValue) -> Callable[[], RemoteValue | None]:
    """Gives an equal value for as long as anything else refers to its closure."""
    closure, outputs, path = weakref.ref(value._closure), value._outputs, value._path
    return lambda: RemoteValue(alive, outputs, None, path) if (alive := closure()) else None


def offset_of(value: RemoteValue) -> int:
    """How many of its closure's output tensors come before its own."""
    spec, offset = value._outputs.spec, 0
    for key in value._path:
        earlier = [spec[k] for k in spec if k < key] if isinstance(spec, Mapping) else spec[:key]
        leaves = tf.nest.flatten(earlier)
        offset += sum(len(leaf.flatten()) for leaf in leaves if isinstance(leaf, tf.TypeSpec))
        spec = spec[key]
    return offset


def spec_of(value: RemoteValue) -> Any:
    """The structure of `TypeSpec`s that describes the value."""
    if not value._outputs.traced:
        raise ValueError(
            "The outputs of a plain callable have no known type until it has run, so they cannot "
            "be unpacked or passed to a tf.function. Fetch them, or make it a tf.function."
        )
    return value._select(value._outputs.spec)


def kind_of(value: RemoteValue) -> Hashable:
    """Equal for values with the same spec, and far cheaper to compare."""
    return value._outputs.serial, value._path


def tensors_of(value: RemoteValue) -> Any:
    """`get`, for psclient's own use, which the timer of fetches leaves out."""
    return value._select(value._outputs.as_tensors(value._closure.get()))


def fetch(structure: Any) -> Any:
    """Fetches every `RemoteValue` in `structure`. Raises the error that is nearest the cause."""
    leaves = tf.nest.flatten(structure)
    consequences = []
    for leaf in leaves:
        if isinstance(leaf, RemoteValue) and (error := leaf.exception()):
            if not leaf.cancelled() and not isinstance(error, InputError):
                leaf.fetch()
            consequences.append(leaf)
    if consequences:
        min(consequences, key=RemoteValue.cancelled).fetch()
    remote = tf.distribute.coordinator.RemoteValue
    fetched = [leaf.fetch() if isinstance(leaf, remote) else leaf for leaf in leaves]
    return tf.nest.pack_sequence_as(structure, fetched)


def resolve(structure: Any) -> Any:
    """Replaces each `RemoteValue` in `structure` by its tensors, waiting if need be."""
    return tf.nest.map_structure(
        lambda leaf: tensors_of(leaf) if isinstance(leaf, RemoteValue) else leaf, structure
    )
