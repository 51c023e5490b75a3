"""Runs an epoch by putting one closure in the queue for each shard, a few at a time."""

from __future__ import annotations

import collections
import contextlib
import inspect
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from psclient.checkpoints.checkpointer_set import CheckpointerSet
from psclient.core.closure import Closure
from psclient.core.deadline import Deadline
from psclient.core.placement import Placement
from psclient.core.queue import CoordinatedClosureQueue
from psclient.data.closure_window import ClosureWindow
from psclient.data.dataset_internals import DatasetInternals, EpochState
from psclient.data.epochs.batch_limits import BatchBudget, BatchLimit, FirstBatches
from psclient.data.epochs.collectors import BatchResults, OutputSummer
from psclient.data.epochs.shard_iterators import OpenShards, ShardIterator
from psclient.data.epochs.shard_work import Acknowledge, ShardWork
from psclient.data.epochs.totals import EpochResult, ProgressFn
from psclient.data.sharded import ShardedDataset, dataset_internals
from psclient.errors import ParameterServerFailureError
from psclient.kinds import Structure
from psclient.membership.membership import Membership
from psclient.submit.closures import TracedWork
from psclient.submit.tracing import Tracer
from psclient.tfcompat.tracing.functions import Function
from psclient.values.remote_value import RemoteValue
from psclient.variables.registry import written_parts

_PROGRESS_SECONDS = 0.1
# Each worker has one shard to run and one queued, so that it never waits for the caller's thread.
_SHARDS_PER_WORKER = 2


@dataclass(eq=False, repr=False)
class EpochRunner:
    """Runs one client's epochs, each in its caller's thread."""

    _queue: CoordinatedClosureQueue
    _tracer: Tracer
    _membership: Membership
    _checkpoints: CheckpointerSet
    _traces: dict[Any, Any] = field(default_factory=dict)  # see `traced_step`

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
            step = self._follow(step_fn, internals)
            summer, next_progress = OutputSummer(epoch_state, step), Deadline(0)
            running = self._run_shards(step_fn, internals, summer.acknowledge, BatchLimit())
            try:
                with contextlib.closing(running):
                    for _ in running:
                        if on_progress and next_progress.passed():
                            on_progress(summer.progress())
                            next_progress = Deadline(_PROGRESS_SECONDS)
            except tf.errors.OpError:
                epoch_state.summed_step = None  # so that a mended step can finish the epoch
                raise
            if on_progress:
                on_progress(summer.progress())
            result = EpochResult(epoch_state.positions.batches, summer.progress().total)
            epoch_state.next_epoch()
            self._checkpoints.saver.note_change()
            return result

    def values(
        self,
        step_fn: Any,
        dataset: DatasetInternals,
        limit: BatchLimit,
        kept: OpenShards | None = None,
    ) -> Generator[RemoteValue, None, None]:
        """Runs the rest of the epoch, and yields a finished value for each batch, exactly once.

        Unlike `run`, it does not start the next epoch.

        Args:
            step_fn: The function to run on each batch.
            dataset: The shards and their position.
            limit: May end the run early, or hold batches back.
            kept: The shards that the last run left open. It gets those that this run leaves open.
        """
        with dataset.reserved() as epoch_state:
            self._follow(step_fn, dataset)
            results = BatchResults(epoch_state, ordered=False)
            running = self._run_shards(step_fn, dataset, results.acknowledge, limit, kept, fit=True)
            yield from _taken(results, running)

    def values_in_order(
        self, step_fn: Any, dataset: DatasetInternals, count: int | None
    ) -> Generator[RemoteValue, None, None]:
        """Yields a finished value for each of the first `count` batches, or for all, in order.

        It neither uses nor moves the dataset's position, and does not shuffle the shards.
        """
        dataset = dataset.unshuffled_copy()
        results = BatchResults(dataset.epoch_state, ordered=True, most=count)
        limit = FirstBatches(count) if count else BatchLimit()
        running = self._run_shards(
            step_fn, dataset, results.acknowledge, limit, fit=True, adapt=results.in_small_calls
        )
        yield from _taken(results, running)

    def run_as(
        self,
        adapt: Callable[[ShardWork], ShardWork],
        step_fn: Any,
        dataset: DatasetInternals,
        *specs: tf.TensorSpec,
    ) -> None:
        """Runs the rest of the epoch with the work that `adapt` makes of each shard's usual one.

        That work moves the position, and gives the step an argument for each of `specs`.
        """
        running = self._run_shards(
            step_fn, dataset, lambda *_: None, BatchLimit(), fit=True, adapt=adapt, specs=specs
        )
        with contextlib.closing(running):
            collections.deque(running, 0)

    def look_for_end(self, dataset: DatasetInternals, kept: OpenShards) -> None:
        """Marks every shard as finished if none has a batch left, and closes `kept`.

        A shard's end shows only when a read finds nothing. So this reads until it finds one batch,
        which it does not count. If that batch cannot be read, the next run reports the error.
        """

        def acknowledge(shard: int, _: Any, results: Sequence[Any], last: bool) -> None:
            if last and not results:
                with epoch_state.lock:
                    epoch_state.positions.acknowledge(shard, 0, finished=True)

        with dataset.reserved() as epoch_state, contextlib.closing(kept):
            limit = BatchBudget(int(epoch_state.positions.begun))
            try:
                collections.deque(
                    self._run_shards(_drop_batch, dataset, acknowledge, limit, kept), 0
                )
            except ParameterServerFailureError:
                raise
            except tf.errors.OpError:
                return

    def forget_traces(self) -> None:
        """Has each step traced again when it is next used."""
        self._traces.clear()

    def _follow(self, step_fn: Any, dataset: DatasetInternals) -> TracedWork:
        """Traces a step, and has the dataset go back in a recovery with what that step trains."""
        step = self.traced_step(step_fn, dataset.reader.opener(0).element_spec)
        self._checkpoints.moments.follow(dataset, written_parts(step.concrete))
        return step

    def _run_shards(
        self,
        step_fn: Any,
        dataset: DatasetInternals,
        acknowledge: Acknowledge,
        limit: BatchLimit,
        kept: OpenShards | None = None,
        fit: bool = False,
        adapt: Callable[[ShardWork], ShardWork] = lambda work: work,
        specs: Sequence[tf.TensorSpec] = (),
    ) -> Generator[None, None, None]:
        """Runs the unfinished shards within `limit`, and calls `acknowledge` with their results.

        It yields whenever a shard ends, and at least every `_PROGRESS_SECONDS`, so that the caller
        can look at the results. Closing it cancels the shards that are running, and keeps their
        positions. With `kept` their calls end first, since an interruption loses the iterator.
        A run for Keras's `fit`, `evaluate` or `predict` leaves out the batches that have no rows.
        """
        epoch_state, open_shards = dataset.epoch_state, kept or OpenShards()
        positions, cancellations = epoch_state.positions, self._queue.cancellations
        while limit.wants_shard() and not epoch_state.has_shards():
            self._queue.done()  # which raises if the client has closed or failed
            self._membership.raise_if_unusable()
            _check_not_restored(dataset, epoch_state)
            if self._queue.cancellations > cancellations:
                raise tf.errors.CancelledError(None, None, "The wait for new files was cancelled.")
            yield
            time.sleep(_PROGRESS_SECONDS)
        with epoch_state.lock:
            workers = max(1, len(self._membership.of_job("worker")))
            positions.prepare(dataset.seed, workers, bool(epoch_state.layout.source.mixes), fit)
        shards = iter(remaining := open_shards.begin_run(epoch_state))
        left = len(remaining)
        unsettled: dict[Closure, ShardIterator] = {}
        steps_allowed = self._queue.barrier.steps_allowed
        with (
            contextlib.nullcontext() if kept else contextlib.closing(open_shards),
            ClosureWindow(self._queue, self._membership, interrupt_on_close=not kept) as window,
        ):
            while True:
                _check_not_restored(dataset, epoch_state)
                limit.share_among(min(window.workers, left))
                while window.has_room(_SHARDS_PER_WORKER) and limit.wants_shard():
                    if (shard := next(shards, None)) is None:
                        break
                    limit.note_shard()
                    iterator = open_shards.iterator(dataset.reader, epoch_state, shard)
                    step = self.traced_step(step_fn, iterator.element_spec, *specs)
                    closure = Closure(
                        adapt(ShardWork(iterator, step, acknowledge, limit, steps_allowed)),
                        stats=step.traced.stats,
                        placement=Placement(prefer=iterator.worker),
                    )
                    unsettled[closure] = iterator
                    window.add(closure)
                    self._queue.put(closure)
                if not unsettled:
                    return
                yield
                for closure in window.wait(_PROGRESS_SECONDS):
                    window.remove(closure)
                    open_shards.end_use(unsettled.pop(closure))
                    left -= 1

    def traced_step(self, step_fn: Any, element_spec: Structure, *specs: Any) -> TracedWork:
        """Returns `step_fn` traced to take its batch as a `tf.experimental.Optional`, and `specs`.

        That is the form in which a worker's loop gets a batch from the shard's iterator. Only
        psclient's own steps have `specs`, and those need no AutoGraph.
        """
        # Python makes a new bound method at each access, so traces are kept by the method's owner.
        # That is found by id, because it may not be hashable, and its traces are dropped with it.
        owner, method = getattr(step_fn, "__self__", step_fn), getattr(step_fn, "__func__", None)
        spec = tf.OptionalSpec(element_spec)
        if not (found := self._traces.get(key := (id(owner), method, spec))):

            def step(optional: tf.experimental.Optional, *more: tf.Tensor) -> Any:
                return _call_step(step_fn, optional.get_value(), *more)

            # AutoGraph would look for a lambda in this file if it were called "<lambda>".
            step.__name__ = getattr(step_fn, "__name__", "step").replace("<lambda>", "lambda")
            found = self._tracer.find(tf.function(step, autograph=not specs), (spec, *specs), {})
            try:
                weakref.finalize(owner, self._traces.pop, key, None).atexit = False
            except TypeError:
                found = *found, owner  # keeps it alive, so that no other object gets its id
            self._traces[key] = found
        concrete, traced, *_ = found
        return TracedWork(concrete, traced, [None], (0,))


def _check_not_restored(dataset: DatasetInternals, epoch_state: EpochState) -> None:
    if dataset.epoch_state is not epoch_state:
        raise RuntimeError(
            "A checkpoint was restored in the middle of this epoch. Call run_epoch again to go on "
            "from the checkpoint's position."
        )


def _taken(results: BatchResults, running: Generator[None, None, None]) -> Iterator[RemoteValue]:
    with contextlib.closing(running):
        for _ in running:
            yield from results.take()
    yield from results.take()


@tf.autograph.experimental.do_not_convert
def _drop_batch(batch: Structure) -> None:
    """Does nothing, as the step of a run that only reads."""


def _call_step(step_fn: Callable[..., Any], batch: Structure, *more: tf.Tensor) -> Any:
    """Calls `step_fn` with the batch, or with a tuple's items if it needs several arguments."""
    python = step_fn.python_function if isinstance(step_fn, Function) else step_fn
    try:
        inspect.signature(python).bind(batch, *more)
    except TypeError:
        if isinstance(batch, tuple):
            return step_fn(*batch, *more)
    return step_fn(batch, *more)
