"""Datasets that every worker builds and reads for itself."""

from __future__ import annotations

from typing import Any, NoReturn

import tensorflow as tf

from psclient.data.python_ops import warn_of_python_ops
from psclient.tfcompat.datasets import dataset_function, iterator_spec
from psclient.values.per_worker import PerWorkerRegistry, PerWorkerValues

_DATASETS = (tf.data.Dataset, tf.distribute.DistributedDataset)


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
        self, source: Any, strategy: tf.distribute.Strategy, registry: PerWorkerRegistry
    ) -> None:
        if not callable(source) and not isinstance(source, _DATASETS):
            raise ValueError(
                "create_per_worker_dataset takes a function that returns a tf.data.Dataset, or a "
                f"dataset, not {type(source).__name__}."
            )
        self._dataset_fn = dataset_function(source)
        self._traced_dataset = self._dataset_fn.structured_outputs
        if not isinstance(self._traced_dataset, _DATASETS):
            raise ValueError(
                f"dataset_fn must return a tf.data.Dataset, not {self._traced_dataset!r}."
            )
        self._calls_python = warn_of_python_ops(
            _graph_of(source)
            if isinstance(source, tf.data.Dataset)
            else self._dataset_fn.graph.as_graph_def()
        )
        self._strategy = strategy
        self._registry = registry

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
        return PerWorkerValues(
            self._registry, self._dataset_fn, tf.type_spec_from_value(self._traced_dataset)
        )

    def __iter__(self) -> PerWorkerIterator:
        """Returns an argument for `schedule` that becomes the worker's own iterator."""
        if not tf.executing_eagerly():
            raise RuntimeError(
                "Call iter() on a per-worker dataset outside any tf.function, and pass the result "
                "to schedule."
            )
        dataset_fn = self._dataset_fn
        spec = iterator_spec(self._strategy, self._traced_dataset)

        def is_endless() -> bool:
            dataset = dataset_fn()
            plain = isinstance(dataset, tf.data.Dataset)
            return plain and bool(dataset.cardinality() == tf.data.INFINITE_CARDINALITY)

        return PerWorkerIterator(
            self._registry,
            lambda: iter(dataset_fn()),
            spec,
            is_endless,
            calls_python=self._calls_python,
        )


class PerWorkerIterator(PerWorkerValues):
    """One iterator on each worker. Each advances independently of the others."""

    def __next__(self) -> NoReturn:
        raise NotImplementedError(
            "A per-worker iterator lives on the workers. Pass it to schedule in args, and call "
            "next() on that argument inside the function."
        )


def _graph_of(dataset: tf.data.Dataset) -> tf.compat.v1.GraphDef:
    """Returns the graph that rebuilds `dataset`."""
    serialized = tf.raw_ops.DatasetToGraphV2(input_dataset=tf.data.experimental.to_variant(dataset))
    return tf.compat.v1.GraphDef.FromString(serialized.numpy())
