"""Handing out an epoch's shards, as closures, while workers need them."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import queue
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

import tensorflow as tf

from psclient.core.closure import Closure
from psclient.core.deadline import Deadline
from psclient.core.queue import CoordinatedClosureQueue
from psclient.data.epochs.collectors import BatchResults, OutputSummer
from psclient.data.epochs.progress import Reporter
from psclient.data.epochs.shard_work import ShardWork
from psclient.data.epochs.totals import EpochResult
from psclient.data.reading import describe
from psclient.data.sharded import EpochState, ShardedDataset
from psclient.membership.membership import Membership
from psclient.submit.closures import TracedWork
from psclient.submit.tracing import Tracer
from psclient.tfcompat.functions import Function
from psclient.values.remote_value import RemoteValue

_REPORT_SECONDS = 0.1
# One shard to work on and one waiting, so that no worker waits for this thread.
_SHARDS_PER_WORKER = 2


class EpochRunner:
    """Runs one client's epochs, each in its caller's thread."""

    def __init__(self, queue: CoordinatedClosureQueue, tracer: Tracer, members: Membership) -> None:
        self._queue = queue
        self._tracer = tracer
        self._membership = members
        self._steps: dict[int, dict[Any, Any]] = {}  # by the id of what they were traced from

    def run(self, step_fn: Any, dataset: ShardedDataset, report: Reporter | None) -> EpochResult:
        if not callable(step_fn):
            raise ValueError(f"step_fn must be a function of one batch, not {step_fn!r}.")
        if not isinstance(dataset, ShardedDataset):
            raise ValueError(
                f"run_epoch takes a psclient.ShardedDataset, not {type(dataset).__name__}."
            )
        with _reserved(dataset) as state:
            step = self._step(step_fn, dataset._reader.opener(0).element_spec)
            tally, next_report = OutputSummer(state, step.trace.outputs.spec), Deadline(0)
            turns = self._hand_out(step_fn, dataset, state, tally.acknowledge)
            with contextlib.closing(turns):
                for _ in turns:
                    if report and next_report.passed():
                        report(tally.progress())
                        next_report = Deadline(_REPORT_SECONDS)
            if report:
                report(tally.progress())
            result = EpochResult(state.positions.batches, tally.progress().total)
            state.next_epoch()
            return result

    def values(
        self, step_fn: Any, dataset: ShardedDataset, *, ordered: bool
    ) -> Generator[RemoteValue, None, None]:
        """Runs the rest of the epoch, and yields a finished value for each batch, exactly once.

        Args:
            ordered: Whether to hold values back until those of all earlier shards are out.
        """
        with _reserved(dataset) as state:
            arrivals = BatchResults(state, ordered)
            turns = self._hand_out(step_fn, dataset, state, arrivals.acknowledge)
            with contextlib.closing(turns):
                for _ in turns:
                    yield from arrivals.take()
            yield from arrivals.take()

    def _hand_out(
        self,
        step_fn: Any,
        dataset: ShardedDataset,
        state: EpochState,
        acknowledge: Callable[..., None],
    ) -> Generator[None, None, None]:
        """Yields every so often. Closing it stops the epoch where it is."""
        shards = iter(state.positions.remaining())
        visits: dict[Closure, ShardWork] = {}
        settled: queue.SimpleQueue[Closure] = queue.SimpleQueue()
        try:
            while True:
                if dataset._epoch_state is not state:
                    raise RuntimeError(
                        "A checkpoint was restored in the middle of this epoch. Call run_epoch "
                        "again to go on from the checkpoint's place."
                    )
                wanted = _SHARDS_PER_WORKER * max(
                    1, len(self._membership.per_worker_registry.stores)
                )
                for shard in itertools.islice(shards, max(0, wanted - len(visits))):
                    opener = dataset._reader.opener(shard)
                    step = self._step(step_fn, opener.element_spec)
                    visit = ShardWork(
                        describe(dataset._shards, shard),
                        opener,
                        step,
                        state.positions.position(shard),
                        functools.partial(acknowledge, shard),
                        self._queue.headroom,
                    )
                    closure = Closure(visit, stats=step.trace.stats)
                    visits[closure] = visit
                    closure.listen(functools.partial(settled.put, closure))
                    self._queue.put(closure)
                if not visits:
                    return
                yield
                with contextlib.suppress(queue.Empty):
                    closure = settled.get(timeout=_REPORT_SECONDS)
                    if closure.failure:
                        self._queue.done()  # raises the first error, which may be another's
                        closure.failure.throw()
                    del visits[closure]
        finally:
            self._queue.cancel(list(visits))
            for visit in visits.values():
                visit.close()

    def _step(self, step_fn: Any, element_spec: Any) -> TracedWork:
        """`step_fn`, traced to take its batch out of an optional."""
        # A bound method is a new object each time, and its owner is what lives on.
        owner, method = getattr(step_fn, "__self__", step_fn), getattr(step_fn, "__func__", None)
        spec = tf.OptionalSpec(element_spec)
        known = self._traces_of(owner)
        if (method, spec) not in known:

            def step(optional: tf.experimental.Optional) -> Any:
                return _call(step_fn, optional.get_value())

            # AutoGraph would look for a lambda in this file if it were called "<lambda>".
            step.__name__ = getattr(step_fn, "__name__", "step").replace("<lambda>", "lambda")
            known[method, spec] = self._tracer.find(tf.function(step), (spec,), {})
        concrete, trace = known[method, spec]
        return TracedWork(concrete, trace, [None], (0,))

    def _traces_of(self, owner: Any) -> dict[Any, Any]:
        if id(owner) not in self._steps:
            known = self._steps.setdefault(id(owner), {})
            try:
                weakref.finalize(owner, self._steps.pop, id(owner), None).atexit = False
            except TypeError:
                known["owner"] = owner  # which keeps its id from being used again
        return self._steps[id(owner)]


@contextlib.contextmanager
def _reserved(dataset: ShardedDataset) -> Iterator[EpochState]:
    if not dataset._in_use.acquire(blocking=False):
        raise RuntimeError("This ShardedDataset is in the middle of another run_epoch call.")
    try:
        yield dataset._epoch_state
    finally:
        dataset._in_use.release()


def _call(step_fn: Callable[..., Any], batch: Any) -> Any:
    """A batch that is a tuple is spread over the parameters of a step that needs several."""
    python = step_fn.python_function if isinstance(step_fn, Function) else step_fn
    try:
        inspect.signature(python).bind(batch)
    except TypeError:
        if isinstance(batch, tuple):
            return step_fn(*batch)
    return step_fn(batch)
