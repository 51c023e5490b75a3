"""The insides of `tf.data` datasets and iterators."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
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


def dataset_function(source: Any) -> Any:
    """Returns a concrete function that makes the dataset that `source` describes.

    `source` is a dataset, a distributed dataset, or a function that returns one.
    """
    return values.get_per_worker_dataset(source, None)._dataset_fn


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
