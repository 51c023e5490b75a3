"""Traces a per-worker dataset for each worker's share of the data.

A *share* is the pair of figures in an `InputContext`: which input pipeline a worker is, and how
many there are. They are plain ints, so they are part of the trace. A function that never reads them
is traced once for all workers.
"""

from __future__ import annotations

import inspect
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from psclient.graphs.dataset_recipes import DatasetRecipe
from psclient.tfcompat.data.input_contexts import current_input_context, input_contexts_from
from psclient.tfcompat.tracing.functions import ConcreteFunction
from psclient.values.shares import Share, Sharing

DATASET_TYPES = (tf.data.Dataset, tf.distribute.DistributedDataset)
_ALL_THE_DATA = Share(0, 1)


def call_dataset_fn(dataset_fn: Callable[..., Any]) -> Any:
    """Calls a user's dataset function, with the current `InputContext` if it takes one."""
    return dataset_fn(current_input_context()) if _takes_context(dataset_fn) else dataset_fn()


def _takes_context(dataset_fn: Callable[..., Any]) -> bool:
    """Returns whether a function needs an argument, or has an optional `input_context` first."""
    if isinstance(dataset_fn, ConcreteFunction):
        return False
    first = next(iter(inspect.signature(dataset_fn).parameters.values()), None)
    if first is None or first.kind >= first.VAR_POSITIONAL:
        return False
    return first.default is first.empty or (first.name == "input_context" and first.default is None)


class _RecordingContext(tf.distribute.InputContext):
    """An `InputContext` that adds the name of each field of its share that is read to `used`."""

    def __init__(self, share: Share, used: set[str], replicas: int) -> None:
        super().__init__(share.pipelines, share.number, replicas)
        self._share, self._used = share, used

    @property
    def input_pipeline_id(self) -> int:
        self._used.add("number")
        return self._share.number

    @property
    def num_input_pipelines(self) -> int:
        self._used.add("pipelines")
        return self._share.pipelines


class DatasetTrace(DatasetRecipe):
    """The recipe of the dataset for one share.

    Attributes:
        used: The fields of the share that the dataset depends on.
        is_empty: It is set when the dataset should have been endless, and has no element.
    """

    def __init__(self, source: Any, share: Share) -> None:
        used: set[str] = set()
        contexts = []

        def make_context(replicas: int) -> tf.distribute.InputContext:
            contexts.append(_RecordingContext(share, used, replicas))
            return contexts[-1]

        def with_context() -> Any:
            return source(current_input_context())

        with tf.device(None), input_contexts_from(make_context):
            takes_context = callable(source) and _takes_context(source)
            super().__init__(with_context if takes_context else source, lambda: "number" in used)
        if not isinstance(self.dataset, DATASET_TYPES):
            raise ValueError(f"dataset_fn must return a tf.data.Dataset, not {self.dataset!r}.")
        # A generator may read its context later, when it runs.
        self.used = frozenset(Share._fields if self.calls_python and contexts else used)
        self.is_empty = False


class DatasetTraces:
    """Chooses the trace that each share is built from, as workers come and go.

    The shares of the first `workers` are traced at once, while the user's Python objects are as
    they were at the call. A later share is traced on the thread of the worker that needs it.

    Attributes:
        first: The trace of the first share. Every trace that is used has its element types.
        sharing: What the dataset depends on.
    """

    def __init__(self, source: Any, workers: int) -> None:
        self._lock = threading.RLock()
        self._warned: set[str] = set()
        self._first_pipelines = pipelines = max(1, workers)
        self.first = DatasetTrace(source, Share(0, pipelines))
        self.sharing = Sharing.WORKER_INDEX if self.first.uses_worker_index else Sharing.NOTHING
        if self.first.used:
            self.sharing, self._source = Sharing.CONTEXT, source  # which may hold large arrays
        # The trace of each share, or why it cannot be used.
        self._traces: dict[Share, DatasetTrace | str] = {Share(0, pipelines): self.first}
        for number in range(1, pipelines):
            self._trace(Share(number, pipelines))

    def recipe_for(self, own: Share, worker: int) -> DatasetTrace:
        """Returns the trace for the share of `worker`. Call it on the thread of a live worker.

        A share cannot be used if the function fails for it, if it changes the elements' types, or
        if it leaves an endless dataset empty. Another is then taken, with a warning.
        """
        self._forget_other_splits(own.pipelines)
        problem = ""
        for share in self._choices(own, worker):
            trace = self._trace(share)
            if isinstance(trace, str) or trace.is_empty:
                problem = problem or (trace if isinstance(trace, str) else "Its own is empty.")
                continue
            if problem:
                self._warn_once(
                    f"Worker {worker} cannot read input pipeline {own.number} of {own.pipelines}, "
                    f"so it reads pipeline {share.number} of {share.pipelines}, which overlaps "
                    f"with what other workers read. {problem}"
                )
            return trace
        raise ValueError(f"Cannot read input pipeline {own.number} of {own.pipelines}. {problem}")

    def give_up(self, trace: Any, worker: int) -> bool:
        """Marks a share as empty if it should be endless and has no element. Returns whether so."""
        if trace is self.first or not self.first.is_endless(worker) or trace.has_an_element(worker):
            return False
        trace.is_empty = True
        return True

    def of_all_the_data(self) -> DatasetTrace:
        """Returns a trace for pipeline 0 of 1, whose types may differ from those of `first`."""
        return DatasetTrace(self._source, _ALL_THE_DATA) if self.first.used else self.first

    def _choices(self, own: Share, worker: int) -> Iterator[Share]:
        """Yields the shares that a worker may read, the best first."""
        yield own
        if self.first.is_endless(worker):  # otherwise each record may have to come only once
            yield _ALL_THE_DATA
            yield Share(own.number % self._first_pipelines, self._first_pipelines)

    def _trace(self, share: Share) -> DatasetTrace | str:
        """Returns the trace for `share`, or a sentence that says why it cannot be used."""
        if not self.first.used:
            return self.first
        with self._lock:
            if share.number:
                shared = self._trace(share._replace(number=0))
                if isinstance(shared, DatasetTrace) and "number" not in shared.used:
                    return shared
            if share not in self._traces:
                self._traces[share] = self._new_trace(share)
            return self._traces[share]

    def _new_trace(self, share: Share) -> DatasetTrace | str:
        try:
            trace = DatasetTrace(self._source, share)
        except tf.errors.OpError:  # a server has failed, which says nothing about the share
            raise
        except Exception as error:
            return f"dataset_fn raised {type(error).__name__}: {error}"
        wanted, found = self.first.dataset.element_spec, trace.dataset.element_spec
        if not tf.data.DatasetSpec(found).is_subtype_of(tf.data.DatasetSpec(wanted)):
            return f"Its elements are {found}, but the steps were traced for {wanted}."
        return trace

    def _forget_other_splits(self, pipelines: int) -> None:
        """Drops the traces for other numbers of workers. A replica keeps the one that it uses."""
        with self._lock:
            kept = 1, self._first_pipelines, pipelines
            self._traces = {s: trace for s, trace in self._traces.items() if s.pipelines in kept}

    def _warn_once(self, message: str) -> None:
        with self._lock:
            if message not in self._warned:
                self._warned.add(message)
                warnings.warn(message, stacklevel=2)
