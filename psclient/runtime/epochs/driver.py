"""Handing out an epoch's shards, as closures, while workers need them."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import queue
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from psclient.core.closure import Closure
from psclient.core.deadline import Deadline
from psclient.core.queue import CoordinatedClosureQueue
from psclient.runtime import _private
from psclient.runtime.epochs import totals
from psclient.runtime.epochs.progress import EpochProgress, Reporter
from psclient.runtime.epochs.reading import describe
from psclient.runtime.epochs.sharded import Place, ShardedDataset
from psclient.runtime.epochs.totals import EpochResult
from psclient.runtime.epochs.visit import Visit
from psclient.runtime.membership import Membership
from psclient.runtime.traces import Tracer
from psclient.runtime.work import TracedWork

_REPORT_SECONDS = 0.1
# One shard to work on and one waiting, so that no worker waits for this thread.
_SHARDS_PER_WORKER = 2


class Epochs:
    """Runs one client's epochs, each in its caller's thread."""

    def __init__(self, queue: CoordinatedClosureQueue, tracer: Tracer, members: Membership) -> None:
        self._queue = queue
        self._tracer = tracer
        self._members = members
        self._steps: dict[int, dict[Any, Any]] = {}  # by the id of what they were traced from

    def run(self, step_fn: Any, dataset: ShardedDataset, report: Reporter | None) -> EpochResult:
        if not callable(step_fn):
            raise ValueError(f"step_fn must be a function of one batch, not {step_fn!r}.")
        if not isinstance(dataset, ShardedDataset):
            raise ValueError(
                f"run_epoch takes a psclient.ShardedDataset, not {type(dataset).__name__}."
            )
        if not dataset._in_use.acquire(blocking=False):
            raise RuntimeError("This ShardedDataset is in the middle of another run_epoch call.")
        try:
            place = dataset._place
            step = self._step(step_fn, dataset._reader.opener(0).element_spec)
            tally = Tally(place, step.trace.outputs.spec)
            self._hand_out(step_fn, dataset, tally, report)
            result = EpochResult(place.ledger.batches, tally.progress().total)
            place.next_epoch()
            return result
        finally:
            dataset._in_use.release()

    def _hand_out(
        self, step_fn: Any, dataset: ShardedDataset, tally: Tally, report: Reporter | None
    ) -> None:
        ledger = tally.place.ledger
        shards = iter(ledger.remaining())
        visits: dict[Closure, Visit] = {}
        settled: queue.SimpleQueue[Closure] = queue.SimpleQueue()
        next_report = Deadline(0)
        try:
            while True:
                if dataset._place is not tally.place:
                    raise RuntimeError(
                        "A checkpoint was restored in the middle of this epoch. Call run_epoch "
                        "again to go on from the checkpoint's place."
                    )
                wanted = _SHARDS_PER_WORKER * max(1, len(self._members.resources.stores))
                for shard in itertools.islice(shards, max(0, wanted - len(visits))):
                    opener = dataset._reader.opener(shard)
                    visit = Visit(
                        describe(dataset._shards, shard),
                        opener,
                        self._step(step_fn, opener.element_spec),
                        ledger.position(shard),
                        functools.partial(tally.acknowledge, shard),
                        self._queue.headroom,
                    )
                    closure = Closure(visit)
                    visits[closure] = visit
                    closure.listen(functools.partial(settled.put, closure))
                    self._queue.put(closure)
                if report and (next_report.passed() or not visits):
                    report(tally.progress())
                    next_report = Deadline(_REPORT_SECONDS)
                if not visits:
                    return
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

            step.__name__ = getattr(step_fn, "__name__", "step")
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


class Tally:
    """Enters the outputs of a step, whose structure is `spec`, at a dataset's place."""

    def __init__(self, place: Place, spec: Any) -> None:
        totals.check_summable(spec)
        self.place = place
        self._spec = spec
        if place.sums is not None and not totals.fit(place.sums, spec):
            warnings.warn(
                "This epoch was begun by a step with other outputs, so its total will cover only "
                "the batches from here on.",
                stacklevel=4,
            )
            place.sums = None

    def acknowledge(self, shard: int, position: int, outputs: list[list[Any]], last: bool) -> None:
        place = self.place
        with place.lock:
            if outputs:
                place.sums = totals.add(place.sums, outputs)
            place.ledger.acknowledge(shard, len(outputs), finished=last)

    def progress(self) -> EpochProgress:
        place, ledger = self.place, self.place.ledger
        with place.lock:
            sums = totals.zeros(self._spec) if place.sums is None else place.sums
            total = totals.pack(sums, self._spec)
            return EpochProgress(ledger.epoch, ledger.count, ledger.finished, ledger.batches, total)


def _call(step_fn: Callable[..., Any], batch: Any) -> Any:
    """A batch that is a tuple is spread over the parameters of a step that needs several."""
    python = step_fn.python_function if isinstance(step_fn, _private.Function) else step_fn
    try:
        inspect.signature(python).bind(batch)
    except TypeError:
        if isinstance(batch, tuple):
            return step_fn(*batch)
    return step_fn(batch)
