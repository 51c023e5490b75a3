"""The client: the one object that a training loop talks to."""

from __future__ import annotations

import atexit
import contextlib
import numbers
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from psclient.clusters.local import LocalCluster
from psclient.clusters.spec import read_tf_config
from psclient.core.cancellation import CancellationManager
from psclient.core.deadline import Deadline
from psclient.core.errors import closed_error
from psclient.core.queue import CoordinatedClosureQueue
from psclient.errors import FunctionRetryableError
from psclient.runtime import _private, connection, resources, values, work
from psclient.runtime.datasets import PerWorkerDataset
from psclient.runtime.membership import Membership
from psclient.runtime.resources import PerWorkerValues
from psclient.runtime.status import Status
from psclient.runtime.values import RemoteValue

_CLOSING_PATIENCE = 5.0  # seconds for running calls to stop, before `close` leaves without them


class Client(_private.CoordinatorHooks):
    """Schedules functions on the workers of a parameter-server cluster.

    Every method is safe from any thread, and Ctrl-C interrupts every wait. One client is live in
    a process at a time. Leaving `with` joins and then closes; an exception only closes.

    Args:
        target: The cluster: a psclient cluster, a `ParameterServerStrategy`, a `ClusterResolver`,
            a `ClusterSpec` or a dict. With `None` it is the one in `TF_CONFIG` or, if that is
            unset, a `LocalCluster` that closes with the client.
        strategy: Another name for `target`, as the stock coordinator has it.
        variable_partitioner: Splits large variables over the ps tasks; see
            `tf.distribute.experimental.partitioners`.
        fuse: Whether a worker may run several queued closures in one remote call.
        max_queued: How many closures may await dispatch before `schedule` blocks.
        connect_timeout: Seconds to wait for the servers to answer.
    """

    _live: Client | None = None
    _lifecycle = threading.RLock()

    def __new__(cls, target: Any = None, *, strategy: Any = None, **options: Any) -> Client:
        live = Client._live
        # The stock coordinator is one per strategy, and programs written for it rely on that.
        if live and not options and any(live.strategy is given for given in (target, strategy)):
            return live
        return super().__new__(cls)

    def __init__(
        self,
        target: Any = None,
        *,
        strategy: tf.distribute.ParameterServerStrategy | None = None,
        variable_partitioner: Callable[..., Sequence[int]] | None = None,
        fuse: bool = True,
        max_queued: int = 65_536,
        connect_timeout: float = 120.0,
    ) -> None:
        if self is Client._live:
            return
        if target is not None and strategy is not None:
            raise ValueError("Pass target or strategy, not both.")
        if variable_partitioner is not None and not callable(variable_partitioner):
            raise ValueError(
                f"variable_partitioner must be callable, not {variable_partitioner!r}."
            )
        _check_positive("max_queued", max_queued, numbers.Integral)
        _check_positive("connect_timeout", connect_timeout, numbers.Real)

        with Client._lifecycle, contextlib.ExitStack() as cleanup:
            if Client._live:
                raise RuntimeError("Another client is live in this process. Close that one first.")
            target = strategy if target is None else target
            if target is None:
                target = _configured_spec() or cleanup.enter_context(LocalCluster())
            self._strategy = _strategy_for(target, variable_partitioner, connect_timeout)
            manager = CancellationManager()
            self._queue = CoordinatedClosureQueue(manager, max_queued, FunctionRetryableError)
            self._closures = work.ClosureMaker(self._strategy, fuse=fuse)
            self._members = Membership(self._queue, manager)
            cleanup.callback(self._members.close)
            cleanup.callback(self._queue.close, _CLOSING_PATIENCE)
            Client._live = self
            cleanup.callback(setattr, Client, "_live", None)
            self._closed = False
            _private.attach(self._strategy, self)
            atexit.register(self.close)
            self._cleanup = cleanup.pop_all()

    @property
    def strategy(self) -> tf.distribute.ParameterServerStrategy:
        """Variables made in `strategy.scope()` live on the ps tasks."""
        return self._strategy

    def schedule(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> RemoteValue:
        """Queues `fn(*args, **kwargs)` to run on some worker, and returns at once.

        The function runs to completion at least once, or its value ends failed or cancelled.
        This blocks only while `max_queued` closures are waiting.

        Args:
            fn: A `tf.function` or a concrete function. A plain callable works too, but slowly.
            args: May hold per-worker values, and the `RemoteValue`s of earlier closures.
            kwargs: Likewise.

        Raises:
            The pending error of an earlier closure, once nothing is running. `fn` is then not
            queued, and the error is cleared.
        """
        self._check_open()
        closure, outputs = self._closures.make(fn, args, kwargs)
        self._queue.put(closure)
        return RemoteValue(closure, outputs)

    def join(self, timeout: float | None = None) -> None:
        """Waits for every closure that was scheduled before this call, and for its callbacks.

        Raises:
            The first error of any closure, once none of them is running. That clears it.
            FunctionRetryableError: Another thread got that error, or closed the client.
            TimeoutError: `timeout` seconds have passed. The closures carry on.
        """
        deadline = Deadline(timeout)
        self._queue.wait(timeout)
        values.CALLBACKS.flush(deadline.remaining())

    def done(self) -> bool:
        """Whether every closure has settled. Raises a pending error as `join` does."""
        return self._queue.done()

    def fetch(self, val: Any) -> Any:
        """Returns `val` with each `RemoteValue` in it replaced by its outputs, as NumPy values.

        If some failed, it raises a real error in preference to a cancellation, and clears nothing.
        """
        return values.fetch(val)

    def cancel_all(self) -> None:
        """Cancels every closure, and waits until none is running. `join` does not raise for it."""
        self._queue.cancel_all()

    def create_per_worker_dataset(self, dataset_fn: Any) -> PerWorkerDataset:
        """Gives each worker its own copy of a dataset. Pass `iter()` of the result to `schedule`.

        Args:
            dataset_fn: A function that returns a dataset and creates no variable, or a dataset.
        """
        self._check_open()
        return PerWorkerDataset(dataset_fn, self._strategy, self._members.resources)

    def create_per_worker_resource(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> PerWorkerValues:
        """Runs `fn(*args, **kwargs)` for each worker, with its ops there, and keeps the results.

        A closure that is passed the return value gets its own worker's result, or fails with
        `InputError` if `fn` failed there.
        """
        self._check_open()
        given = values.resolve(work.check_call(fn, args, kwargs))

        def build() -> Any:
            args, kwargs = resources.localize(given)
            return fn(*args, **kwargs)

        return PerWorkerValues(self._members.resources, build)

    def status(self) -> Status:
        """A snapshot of the queue and the workers."""
        self._check_open()
        return Status(*self._queue.counts(), self._members.workers())

    def close(self) -> None:
        """Cancels every closure, and frees the workers' resources. It may be called again.

        Values that have settled can still be fetched.
        """
        with Client._lifecycle:
            self._closed = True
            atexit.unregister(self.close)
            self._cleanup.close()

    def __enter__(self) -> Client:
        self._check_open()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None and not self._closed:
                self.join()
        finally:
            self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise closed_error()


ParameterServerClient = Client


def _configured_spec() -> Any:
    configured = read_tf_config()
    if not configured:
        return None
    spec, task = configured
    connection.check_role(task.job if task else None)
    return spec


def _strategy_for(target: Any, partitioner: Any, timeout: float) -> tf.distribute.Strategy:
    if not isinstance(target, tf.distribute.ParameterServerStrategy):
        return connection.connect(connection.spec_of(target), partitioner, timeout)
    if partitioner is not None:
        raise ValueError("Give variable_partitioner to the strategy's own constructor.")
    connection.check_connected(target)
    return target


def _check_positive(name: str, value: Any, kind: type) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not value > 0:
        noun = "whole number" if kind is numbers.Integral else "number"
        raise ValueError(f"{name} must be a {noun} above 0, not {value!r}.")
