"""The insides of `tf.data` datasets and iterators."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.python.data.util import structure
from tensorflow.python.distribute import input_lib
from tensorflow.python.distribute.coordinator import values

iterator_spec = input_lib.get_iterator_spec_from_dataset


def element_layout(element_spec: Any) -> tuple[tf.TensorSpec, ...]:
    """The tensors in which an iterator hands over one element."""
    return tuple(structure.get_flat_tensor_specs(element_spec))


def spec_with_nones(element_spec: Any) -> Any:
    """With `None` where an element has `None`."""
    return tf.nest.map_structure(
        lambda spec: None if spec.value_type is type(None) else spec, element_spec
    )


def iterator_handle(iterator: Any) -> tf.Tensor:
    return iterator._iterator_resource


def dataset_function(source: Any) -> Any:
    """Traces a function, a dataset or a distributed dataset into a function that makes one."""
    return values.get_per_worker_dataset(source, None)._dataset_fn
