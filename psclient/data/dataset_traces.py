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
from typing import Any, NamedTuple

import tensorflow as tf

from psclient.data.shuffle_seeds import is_fixed_by_seeds
from psclient.tfcompat.data import datasets
from psclient.tfcompat.data.input_contexts import current_input_context, input_contexts_from
from psclient.tfcompat.tracing.functions import ConcreteFunction
from psclient.tfcompat.tracing.graph_defs import bodies_of
from psclient.tfcompat.tracing.op_conventions import PYTHON_OPS
from psclient.values.per_worker import PerWorkerRegistry

DATASET_TYPES = (tf.data.Dataset, tf.distribute.DistributedDataset)

_SAME_ORDER = (
    "Every worker will read the same batches in the same order, because this dataset's shuffle or "
    "random ops have a seed: their own, or that of tf.random.set_seed or "
    "keras.utils.set_random_seed. Make the dataset in a function that takes an InputContext, and "
    "call shard(context.num_input_pipelines, context.input_pipeline_id), or pass "
    "seed=context.input_pipeline_id."
)


class Share(NamedTuple):
    """The part of the data that one worker reads: pipeline `number` of `pipelines`."""

    number: int
    pipelines: int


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


class DatasetTrace:
    """A concrete function that makes the dataset for one share.

    Attributes:
        function: Makes the dataset on the current device.
        dataset: The symbolic dataset, which gives the types.
        used: The fields of the share that the dataset depends on.
        calls_python: Whether the client's Python feeds the dataset.
        same_order: Whether seeds fix what is random in it, and nothing depends on the worker.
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
            self.function = datasets.dataset_function(with_context if takes_context else source)
        self.dataset = self.function.structured_outputs
        if not isinstance(self.dataset, DATASET_TYPES):
            raise ValueError(f"dataset_fn must return a tf.data.Dataset, not {self.dataset!r}.")
        graph = datasets.graph_of_source(source, self.function)
        bodies = bodies_of(graph)
        self.calls_python = any(node.op in PYTHON_OPS for body in bodies for node in body)
        # A generator may read its context later, when it runs.
        self.used = frozenset(Share._fields if self.calls_python and contexts else used)
        by_worker = "number" in self.used or datasets.uses_worker_index(self.function)
        self.same_order = not by_worker and is_fixed_by_seeds(bodies)
        self.is_empty = False

    def is_endless(self) -> bool:
        """Returns whether the dataset is known to be endless. Call it on a worker's thread."""
        return datasets.cardinality_of(self.function()) == tf.data.INFINITE_CARDINALITY

    def has_an_element(self) -> bool:
        """Returns whether a new iterator gives anything. Call it on a worker's thread."""
        iterator = iter(datasets.undistributed(self.function()))
        try:
            return bool(iterator.get_next_as_optional().has_value())
        finally:
            datasets.end_iterator(iterator)


class DatasetTraces:
    """Chooses the trace that each worker builds its dataset from, as workers come and go.

    The shares of the present workers are traced at once, while the user's Python objects are as
    they were at the call. A later share is traced on the thread of the worker that needs it.

    Attributes:
        first: The trace of the first share. Every trace that is used has its element types.
    """

    def __init__(self, source: Any, registry: PerWorkerRegistry) -> None:
        self._registry = registry
        self._lock = threading.RLock()
        self._warned: set[str] = set()
        self._first_pipelines = pipelines = max(1, len(registry.workers))
        self.first = DatasetTrace(source, Share(0, pipelines))
        self._source = source if self.first.used else None  # which may hold large arrays
        # The trace of each share, or why it cannot be used.
        self._traces: dict[Share, DatasetTrace | str] = {Share(0, pipelines): self.first}
        for number in range(1, pipelines):
            self._trace(Share(number, pipelines))
        self._warn_if_same_order(self.first)

    def version_for(self, worker: int) -> DatasetTrace:
        """Returns the trace that a worker should use now. Call it on that worker's thread.

        A share cannot be used if the function fails for it, if it changes the elements' types, or
        if it leaves an endless dataset empty. The worker then takes another, with a warning.
        """
        workers = sorted({*self._registry.workers, worker})
        own = Share(workers.index(worker), len(workers))
        self._forget_other_splits(own.pipelines)
        problem = ""
        for share in self._choices(own):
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
            self._warn_if_same_order(trace)
            return trace
        raise ValueError(f"Cannot read input pipeline {own.number} of {own.pipelines}. {problem}")

    def give_up(self, version: DatasetTrace) -> bool:
        """Marks a share as empty if it should be endless and has no element. Returns whether so."""
        if version is self.first or not self.first.is_endless() or version.has_an_element():
            return False
        version.is_empty = True
        return True

    def of_all_the_data(self) -> DatasetTrace:
        """Returns a trace for pipeline 0 of 1, whose types may differ from those of `first`."""
        return DatasetTrace(self._source, _ALL_THE_DATA) if self.first.used else self.first

    def _choices(self, own: Share) -> Iterator[Share]:
        """Yields the shares that a worker may read, the best first."""
        yield own
        if self.first.is_endless():  # otherwise the user may count on each record coming once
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

    def _warn_if_same_order(self, trace: DatasetTrace) -> None:
        if trace.same_order and len(self._registry.workers) > 1:
            self._warn_once(_SAME_ORDER)

    def _warn_once(self, message: str) -> None:
        with self._lock:
            if message not in self._warned:
                self._warned.add(message)
                warnings.warn(message, stacklevel=6)
