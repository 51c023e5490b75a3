"""Datasets that every worker builds and reads for itself."""

from __future__ import annotations

import warnings
from typing import Any, NoReturn

import tensorflow as tf

from psclient.tfcompat.datasets import dataset_function, iterator_spec
from psclient.values.per_worker import PerWorkerRegistry, PerWorkerValues

_DATASETS = (tf.data.Dataset, tf.distribute.DistributedDataset)
_PYTHON_OPS = {"EagerPyFunc", "PyFunc", "PyFuncStateless"}


class PerWorkerDataset:
    """A dataset on each worker. `iter()` of it gives an argument for `schedule`."""

    def __init__(
        self, source: Any, strategy: tf.distribute.Strategy, registry: PerWorkerRegistry
    ) -> None:
        if not callable(source) and not isinstance(source, _DATASETS):
            raise ValueError(
                "create_per_worker_dataset takes a function that returns a tf.data.Dataset, or a "
                f"dataset, not {type(source).__name__}."
            )
        self._make = dataset_function(source)
        self._template = self._make.structured_outputs
        if not isinstance(self._template, _DATASETS):
            raise ValueError(f"dataset_fn must return a tf.data.Dataset, not {self._template!r}.")
        warn_of_python_ops(
            _graph_of(source)
            if isinstance(source, tf.data.Dataset)
            else self._make.graph.as_graph_def()
        )
        self._strategy = strategy
        self._registry = registry

    @property
    def element_spec(self) -> Any:
        """The structure and types of one element."""
        return self._template.element_spec

    def build(self) -> PerWorkerValues:
        """The datasets themselves, for a function that iterates over a whole one."""
        return PerWorkerValues(self._registry, self._make, tf.type_spec_from_value(self._template))

    def __iter__(self) -> PerWorkerIterator:
        if not tf.executing_eagerly():
            raise RuntimeError(
                "Call iter() on a per-worker dataset outside any tf.function, and pass the result "
                "to schedule."
            )
        make = self._make
        spec = iterator_spec(self._strategy, self._template)
        return PerWorkerIterator(self._registry, lambda: iter(make()), spec)


class PerWorkerIterator(PerWorkerValues):
    """An iterator on each worker, all independent."""

    def __next__(self) -> NoReturn:
        raise NotImplementedError(
            "A per-worker iterator lives on the workers. Pass it to schedule in args, and call "
            "next() on that argument inside the function."
        )


def warn_of_python_ops(graph: tf.compat.v1.GraphDef) -> bool:
    """Returns whether it warned."""
    bodies = [graph.node, *(function.node_def for function in graph.library.function)]
    found = any(node.op in _PYTHON_OPS for body in bodies for node in body)
    if found:
        warnings.warn(
            "This dataset holds a py_function, numpy_function or from_generator. That Python code "
            "exists in the client only, so every worker's data has to come from this one process. "
            "Read and parse with TensorFlow's own ops instead.",
            stacklevel=4,
        )
    return found


def _graph_of(dataset: tf.data.Dataset) -> tf.compat.v1.GraphDef:
    recipe = tf.raw_ops.DatasetToGraphV2(input_dataset=tf.data.experimental.to_variant(dataset))
    return tf.compat.v1.GraphDef.FromString(recipe.numpy())
