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
