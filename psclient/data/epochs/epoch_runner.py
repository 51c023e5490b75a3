"""Runs an epoch by putting one closure in the queue for each shard, a few at a time."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Generator
from typing import Any

import tensorflow as tf

from psclient.core.closure import Closure
from psclient.core.deadline import Deadline
from psclient.core.queue import CoordinatedClosureQueue
from psclient.data.closure_window import ClosureWindow
from psclient.data.dataset_internals import DatasetInternals, EpochState
from psclient.data.epochs.collectors import BatchResults, OutputSummer
from psclient.data.epochs.epoch_progress import ProgressFn
from psclient.data.epochs.shard_work import ShardWork
from psclient.data.epochs.totals import EpochResult
from psclient.data.shard_reader import describe_shard
from psclient.data.sharded import ShardedDataset, dataset_internals
from psclient.membership.membership import Membership
from psclient.submit.closures import TracedWork
from psclient.submit.tracing import Tracer
from psclient.tfcompat.functions import Function
from psclient.values.remote_value import RemoteValue

_PROGRESS_SECONDS = 0.1
# Each worker has one shard to run and one queued, so that it never waits for the caller's thread.
_SHARDS_PER_WORKER = 2


class EpochRunner:
    """Runs one client's epochs, each in its caller's thread."""

    def __init__(
        self, queue: CoordinatedClosureQueue, tracer: Tracer, membership: Membership
    ) -> None:
        self._queue = queue
        self._tracer = tracer
        self._membership = membership
        self._traces_by_owner: dict[int, dict[Any, Any]] = {}  # see `_traces_of`

    def run(
        self, step_fn: Any, dataset: ShardedDataset, on_progress: ProgressFn | None
    ) -> EpochResult:
        """Runs the rest of the dataset's epoch, starts the next, and returns the summed outputs."""
        if not callable(step_fn):
            raise ValueError(f"step_fn must be a function of one batch, not {step_fn!r}.")
        if not isinstance(dataset, ShardedDataset):
            raise ValueError(
                f"run_epoch takes a psclient.ShardedDataset, not {type(dataset).__name__}."
            )
        internals = dataset_internals(dataset)
        with internals.reserved() as epoch_state:
            step = self._traced_step(step_fn, internals.reader.opener(0).element_spec)
            summer, next_progress = OutputSummer(epoch_state, step.traced.decoder.spec), Deadline(0)
            running = self._run_shards(step_fn, internals, epoch_state, summer.acknowledge)
            with contextlib.closing(running):
                for _ in running:
                    if on_progress and next_progress.passed():
                        on_progress(summer.progress())
                        next_progress = Deadline(_PROGRESS_SECONDS)
            if on_progress:
                on_progress(summer.progress())
            result = EpochResult(epoch_state.positions.batches, summer.progress().total)
            epoch_state.next_epoch()
            return result

    def values(
        self, step_fn: Any, dataset: DatasetInternals, *, ordered: bool
    ) -> Generator[RemoteValue, None, None]:
        """Runs the rest of the epoch, and yields a finished value for each batch, exactly once.

        Unlike `run`, it leaves the dataset at the end of this epoch.

        Args:
            step_fn: The function to run on each batch.
            dataset: The shards and their position.
            ordered: Whether to hold a shard's values back until all earlier shards are finished.
        """
        with dataset.reserved() as epoch_state:
            results = BatchResults(epoch_state, ordered)
            running = self._run_shards(step_fn, dataset, epoch_state, results.acknowledge)
            with contextlib.closing(running):
                for _ in running:
                    yield from results.take()
            yield from results.take()

    def _run_shards(
        self,
        step_fn: Any,
        dataset: DatasetInternals,
        epoch_state: EpochState,
        acknowledge: Callable[..., None],
    ) -> Generator[None, None, None]:
        """Runs the unfinished shards, and calls `acknowledge` with their results.

        It yields whenever a shard ends, and at least every `_PROGRESS_SECONDS`, so that the caller
        can look at the results. Closing it cancels the shards that are running, and keeps their
        positions.
        """
        shards = iter(epoch_state.positions.remaining())
        unfinished: dict[Closure, ShardWork] = {}
        try:
            with ClosureWindow(self._queue, self._membership, interrupt_on_close=True) as window:
                while True:
                    if dataset.epoch_state is not epoch_state:
                        raise RuntimeError(
                            "A checkpoint was restored in the middle of this epoch. Call run_epoch "
                            "again to go on from the checkpoint's position."
                        )
                    while window.has_room(_SHARDS_PER_WORKER):
                        if (shard := next(shards, None)) is None:
                            break
                        opener = dataset.reader.opener(shard)
                        step = self._traced_step(step_fn, opener.element_spec)
                        work = ShardWork(
                            describe_shard(dataset.shards, shard),
                            opener,
                            step,
                            epoch_state.positions.position(shard),
                            functools.partial(acknowledge, shard),
                            self._queue.barrier.steps_allowed,
                        )
                        closure = Closure(work, stats=step.traced.stats)
                        unfinished[closure] = work
                        window.add(closure)
                        self._queue.put(closure)
                    if not unfinished:
                        return
                    yield
                    for closure in window.wait(_PROGRESS_SECONDS):
                        window.remove(closure)
                        del unfinished[closure]
        finally:
            for work in unfinished.values():
                work.close()

    def _traced_step(self, step_fn: Any, element_spec: Any) -> TracedWork:
        """Returns `step_fn` traced to take its batch as a `tf.experimental.Optional`.

        That is the form in which a worker's loop gets a batch from the shard's iterator.
        """
        # Python makes a new bound method at each access, so traces are kept by the method's owner.
        owner, method = getattr(step_fn, "__self__", step_fn), getattr(step_fn, "__func__", None)
        spec = tf.OptionalSpec(element_spec)
        traces = self._traces_of(owner)
        if (method, spec) not in traces:

            def step(optional: tf.experimental.Optional) -> Any:
                return _call_step(step_fn, optional.get_value())

            # AutoGraph would look for a lambda in this file if it were called "<lambda>".
            step.__name__ = getattr(step_fn, "__name__", "step").replace("<lambda>", "lambda")
            traces[method, spec] = self._tracer.find(tf.function(step), (spec,), {})
        concrete, traced = traces[method, spec]
        return TracedWork(concrete, traced, [None], (0,))

    def _traces_of(self, owner: Any) -> dict[Any, Any]:
        """Returns the cache of traces for a step function, or for the object of a bound method.

        It is found by id, because `owner` may not be hashable, and it is dropped with `owner`.
        """
        if id(owner) not in self._traces_by_owner:
            traces = self._traces_by_owner.setdefault(id(owner), {})
            try:
                weakref.finalize(owner, self._traces_by_owner.pop, id(owner), None).atexit = False
            except TypeError:
                traces["owner"] = owner  # keeps it alive, so that no other object gets its id
        return self._traces_by_owner[id(owner)]


def _call_step(step_fn: Callable[..., Any], batch: Any) -> Any:
    """Calls `step_fn` with the batch, or with a tuple's items if it needs several arguments."""
    python = step_fn.python_function if isinstance(step_fn, Function) else step_fn
    try:
        inspect.signature(python).bind(batch)
    except TypeError:
        if isinstance(batch, tuple):
            return step_fn(*batch)
    return step_fn(batch)
