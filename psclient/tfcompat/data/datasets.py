"""The insides of `tf.data` datasets and iterators."""

from __future__ import annotations

import copy
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import iterator_ops
from tensorflow.python.data.util import structure
from tensorflow.python.distribute import input_lib
from tensorflow.python.distribute.coordinator import values

# Takes a strategy and a dataset, and returns the type spec of an iterator over that dataset.
iterator_spec = input_lib.get_iterator_spec_from_dataset


def element_layout(element_spec: Any) -> tuple[tf.TensorSpec, ...]:
    """Returns the specs of the flat list of tensors in which an iterator gives one element."""
    return tuple(structure.get_flat_tensor_specs(element_spec))


def iterator_handle(iterator: Any) -> tf.Tensor:
    """Returns the handle by which ops read from `iterator`."""
    return iterator._iterator_resource


def iterator_of(handle: tf.Tensor, element_spec: Any) -> Any:
    """Returns the iterator that reads through `handle`, which `iterator_handle` gave."""
    return iterator_ops.OwnedIterator(components=(handle,), element_spec=element_spec)


def dataset_function(source: Any) -> Any:
    """Returns a concrete function that makes the dataset that `source` describes.

    `source` is a dataset, a distributed dataset, or a function that returns one. TensorFlow
    builds a distributed dataset only once, so a copy is built after that. See
    `test_each_worker_is_told_its_share`.
    """
    if isinstance(source, tf.distribute.DistributedDataset) and source._built:
        source = copy.copy(source)
        source._built = False
    return values.get_per_worker_dataset(source, None)._dataset_fn


def graph_of_source(source: Any, function: Any) -> tf.compat.v1.GraphDef:
    """Returns the graph with the ops of `source`, for which `dataset_function` gave `function`."""
    dataset = getattr(source, "_original_dataset", source)
    if not isinstance(dataset, tf.data.Dataset):
        return function.graph.as_graph_def()
    serialized = tf.raw_ops.DatasetToGraphV2(input_dataset=tf.data.experimental.to_variant(dataset))
    return tf.compat.v1.GraphDef.FromString(serialized.numpy())


def undistributed(dataset: Any) -> Any:
    """Returns the dataset, or the function of an `InputContext`, that a strategy has distributed.

    Anything else is returned as it is. See `test_the_trainer_takes_distributed_datasets`.
    """
    if not isinstance(dataset, tf.distribute.DistributedDataset):
        return dataset
    fields = vars(dataset)
    if "_dataset_fn" in fields:
        return lambda context: fields["_dataset_fn"](context)
    if "_original_dataset" in fields:
        return fields["_original_dataset"]
    return fields.get("_datasets", fields.get("_cloned_datasets"))[0]  # a tf.function returned it


def cardinality_of(dataset: Any) -> int:
    """Returns the cardinality of an eager dataset, or of a distributed one that has been built."""
    plain = isinstance(dataset, tf.data.Dataset)
    return int(dataset.cardinality() if plain else dataset.cardinality)


def uses_worker_index(function: Any) -> bool:
    """Returns whether a concrete function asks for the index of its worker, at any depth.

    Such a value is captured anew for each call. So is a table, but as a handle. See
    `test_a_seeded_order_is_warned_of`.
    """
    return any(tensor.dtype == tf.int64 for tensor in function.graph.deferred_internal_captures)


def functions_of_dataset(dataset: Any) -> list[Any]:
    """Returns the concrete functions that a dataset and those before it apply, as `map` does."""
    earlier = [
        function for source in dataset._inputs() for function in functions_of_dataset(source)
    ]
    return [*earlier, *(wrapper.function for wrapper in dataset._functions())]


def end_iterator(iterator: Any) -> None:
    """Ends an eager iterator now, and waits until its generators have been closed.

    TensorFlow frees a remote iterator from the client's pool of threads, which waits meanwhile. A
    generator needs that same pool in order to close, so freeing a few at once deadlocks. See
    `test_a_generator_dataset_can_be_dropped`.
    """
    for own in getattr(iterator, "_iterators", [iterator]):  # a distributed one has several
        handle = getattr(own, "_iterator_resource", None)
        if handle is not None:
            with tf.device(handle.device):
                empty = tf.data.experimental.to_variant(own._dataset.take(0))
                tf.raw_ops.MakeIterator(dataset=empty, iterator=handle)
