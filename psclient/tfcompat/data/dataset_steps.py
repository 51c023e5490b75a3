"""Versions of `map`, `flat_map` and `scan` that skip graph optimization, to open faster.

Whenever an iterator is opened, TensorFlow runs its graph optimizer on each of the dataset's
functions, for about 0.2 ms an op. It leaves alone a function with the attribute below, which can
then use one device only. See `test_a_dataset_step_is_not_prepared_for_several_devices`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops.structured_function import StructuredFunctionWrapper
from tensorflow.python.data.util import structure

_ONE_DEVICE = "experimental_ints_on_device"


def map_(dataset: tf.data.Dataset, fn: Callable[..., Any]) -> tf.data.Dataset:
    """Does what `dataset.map(fn)` does."""
    traced = _trace(fn, dataset.element_spec)
    spec = traced.output_structure
    return _apply(tf.raw_ops.MapDataset, dataset, traced, spec, preserve_cardinality=True)


def flat_map(dataset: tf.data.Dataset, fn: Callable[..., Any]) -> tf.data.Dataset:
    """Does what `dataset.flat_map(fn)` does."""
    traced = _trace(fn, dataset.element_spec)
    return _apply(tf.raw_ops.FlatMapDataset, dataset, traced, traced.output_structure.element_spec)


def scan(dataset: tf.data.Dataset, state: Any, fn: Callable[..., Any]) -> tf.data.Dataset:
    """Does what `dataset.scan(state, fn)` does, for a state of tensors that keep their shapes."""
    traced = _trace(fn, (structure.type_spec_from_value(state), dataset.element_spec))
    options = {"initial_state": tf.nest.flatten(state), "preserve_cardinality": True}
    return _apply(tf.raw_ops.ScanDataset, dataset, traced, traced.output_structure[1], **options)


def untuned(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Keeps tf.data from rewriting a dataset for each iterator, and from measuring each element."""
    options = tf.data.Options()
    options.experimental_optimization.apply_default_optimizations = False
    options.autotune.enabled = False
    return dataset.with_options(options)


def _trace(fn: Callable[..., Any], spec: Any) -> Any:
    return StructuredFunctionWrapper(
        fn, "psclient", input_structure=spec, defun_kwargs={_ONE_DEVICE: True}
    )


def _apply(op: Any, dataset: tf.data.Dataset, traced: Any, spec: Any, **options: Any) -> Any:
    variant = op(
        input_dataset=tf.data.experimental.to_variant(dataset),
        other_arguments=traced.function.captured_inputs,
        f=traced.function,
        output_types=structure.get_flat_tensor_types(spec),
        output_shapes=structure.get_flat_tensor_shapes(spec),
        **options,
    )
    return tf.data.experimental.from_variant(variant, spec)
