"""Datasets that every worker builds and reads for itself."""

from __future__ import annotations

from typing import Any, NoReturn

import tensorflow as tf

from psclient.checkpoints.moments import Moments
from psclient.data.dataset_traces import DATASET_TYPES, DatasetTraces
from psclient.data.readers.python_source import warn_of_python_ops
from psclient.tfcompat.coordinator import dispatch_target
from psclient.tfcompat.data.datasets import iterator_spec
from psclient.values.per_worker import PerWorkerRegistry, PerWorkerValues
from psclient.values.share_readers import ShareReader


class PerWorkerDataset:
    """A dataset that each worker builds and reads for itself.

    `Client.create_per_worker_dataset` makes one. Pass `iter()` of it to `schedule`, and the
    function gets the iterator of the worker that runs it.

    Example:
        ```python
        dataset = client.create_per_worker_dataset(lambda: tf.data.Dataset.range(7, 8).repeat())
        step = tf.function(lambda iterator: next(iterator))
        assert client.schedule(step, args=(iter(dataset),)).fetch() == 7
        ```
    """

    def __init__(
        self,
        source: Any,
        strategy: tf.distribute.Strategy,
        registry: PerWorkerRegistry,
        moments: Moments,
    ) -> None:
        if not callable(source) and not isinstance(source, DATASET_TYPES):
            raise ValueError(
                "create_per_worker_dataset takes a function that returns a tf.data.Dataset, or a "
                f"dataset, not {type(source).__name__}."
            )
        self._traces = DatasetTraces(source, len(registry.workers))
        self._traced_dataset = self._traces.first.dataset
        if self._traces.first.calls_python:
            warn_of_python_ops(self._traces.first.graph())
        self._strategy = strategy
        self._registry = registry
        self._moments = moments

    @property
    def element_spec(self) -> Any:
        """The structure and types of one element."""
        return self._traced_dataset.element_spec

    def build(self) -> PerWorkerValues:
        """Returns an argument for `schedule` that becomes the worker's whole dataset.

        Example:
            ```python
            dataset = client.create_per_worker_dataset(lambda: tf.data.Dataset.range(4))
            total = tf.function(lambda numbers: numbers.reduce(np.int64(0), tf.add))
            assert client.schedule(total, args=(dataset.build(),)).fetch() == 6
            ```
        """
        traces, spec = self._traces, tf.type_spec_from_value(self._traced_dataset)
        if isinstance(self._traced_dataset, tf.distribute.DistributedDataset):
            # tf-keras's exact evaluation has any worker read any shard of what this returns.
            whole = traces.of_all_the_data()
            return PerWorkerValues(
                self._registry,
                lambda: whole.make(dispatch_target().worker_index),
                tf.type_spec_from_value(whole.dataset),
            )
        shares = ShareReader(traces, self._registry, iterates=False)
        return PerWorkerValues(self._registry, shares, spec)

    def __iter__(self) -> PerWorkerIterator:
        """Returns an argument for `schedule` that becomes the worker's own iterator."""
        if not tf.executing_eagerly():
            raise RuntimeError(
                "Call iter() on a per-worker dataset outside any tf.function, and pass the result "
                "to schedule."
            )
        shares = ShareReader(self._traces, self._registry, iterates=True)
        self._moments.follow(shares, trained=())
        spec = iterator_spec(self._strategy, self._traced_dataset)
        return PerWorkerIterator(self._registry, shares, spec)


class PerWorkerIterator(PerWorkerValues):
    """One iterator on each worker. Each advances independently of the others."""

    def __next__(self) -> NoReturn:
        raise NotImplementedError(
            "A per-worker iterator lives on the workers. Pass it to schedule in args, and call "
            "next() on that argument inside the function."
        )
