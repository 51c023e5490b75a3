"""Steps of a dataset that TensorFlow lacks, and versions of its own that open faster.

Whenever an iterator is opened, TensorFlow runs its graph optimizer on each of the dataset's
functions, for about 0.2 ms an op. It leaves alone a function with the attribute below, which can
then use one device only, and must be in an `untuned` dataset.
See `test_a_dataset_step_is_not_prepared_for_several_devices`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops.structured_function import StructuredFunctionWrapper
from tensorflow.python.data.util import structure

from psclient.kinds import Structure

_ONE_DEVICE = "experimental_ints_on_device"
_as_is = tf.autograph.experimental.do_not_convert


def map_(dataset: tf.data.Dataset, fn: Callable[..., Any]) -> tf.data.Dataset:
    """Does what `dataset.map(fn)` does, with all the ops in the thread that wants the element."""
    return _map(dataset, traced_step(fn, dataset.element_spec))


def users_map(dataset: tf.data.Dataset, fn: Callable[..., Any]) -> tf.data.Dataset:
    """Does what `dataset.map(fn)` does for any `fn`, and as `map_` does if that is safe.

    It is not if `fn` has state or names a device, nor with a loop, whose turns would not overlap.
    """
    if _is_untuned(dataset):
        traced = _trace(fn, dataset.element_spec)
        graph = traced.function.graph.as_graph_def()
        has_state = traced.function.function_def.signature.is_stateful
        if not (has_state or graph.library.function or any(node.device for node in graph.node)):
            return _map(dataset, traced)
    return dataset.map(fn)


def _map(dataset: tf.data.Dataset, traced: Any) -> tf.data.Dataset:
    options: dict[str, Any] = {"preserve_cardinality": True, "use_inter_op_parallelism": False}
    return _apply(tf.raw_ops.MapDataset, dataset, traced, traced.output_structure, **options)


def flat_map(dataset: tf.data.Dataset, fn: Callable[..., Any]) -> tf.data.Dataset:
    """Does what `dataset.flat_map(fn)` does."""
    traced = traced_step(fn, dataset.element_spec)
    return _apply(tf.raw_ops.FlatMapDataset, dataset, traced, traced.output_structure.element_spec)


def filter_(dataset: tf.data.Dataset, fn: Callable[..., Any]) -> tf.data.Dataset:
    """Does what `dataset.filter(fn)` does."""
    traced = traced_step(fn, dataset.element_spec)
    return _apply(tf.raw_ops.FilterDataset, dataset, traced, dataset.element_spec, "predicate")


def scan(dataset: tf.data.Dataset, state: Any, fn: Callable[..., Any]) -> tf.data.Dataset:
    """Does what `dataset.scan(state, fn)` does, for a state of tensors that keep their shapes."""
    traced = traced_step(fn, (structure.type_spec_from_value(state), dataset.element_spec))
    options = {"initial_state": tf.nest.flatten(state), "preserve_cardinality": True}
    return _apply(tf.raw_ops.ScanDataset, dataset, traced, traced.output_structure[1], **options)


def shuffle(dataset: tf.data.Dataset, size: tf.Tensor, seed: tf.Tensor) -> tf.data.Dataset:
    """Does what `dataset.shuffle(size, seed)` does, but whatever the global seed is."""
    spec, variant = dataset.element_spec, tf.data.experimental.to_variant(dataset)
    options = {"seed": seed, "seed2": 1, "reshuffle_each_iteration": False, **flat_layout(spec)}
    variant = tf.raw_ops.ShuffleDataset(input_dataset=variant, buffer_size=size, **options)
    return tf.data.experimental.from_variant(variant, spec)


def kept_rows(dataset: tf.data.Dataset, fn: Callable[..., Any], size: Any) -> tf.data.Dataset:
    """Returns batches of `size` of the rows for which `fn` of their batch is true.

    With no `size`, that of the first batch is taken. `rebatch` takes only dense tensors, so each
    row of any other travels as one encoded item.
    """
    spec = dataset.element_spec
    try:
        row = tf.nest.map_structure(lambda each: each._unbatch(), spec)
    except ValueError:
        raise ValueError(
            f"filter needs rows in each part of a batch, but that is {spec}."
        ) from None
    batched = tf.nest.map_structure(lambda each: each._batch(None), row)

    def mask(*items: Any) -> tuple[tf.Tensor, ...]:
        kept = tf.convert_to_tensor(tf.function(fn)(*items))
        if kept.dtype != tf.bool or not kept.shape.is_compatible_with([None]):
            raise ValueError(f"fn must return a vector with a boolean for each row, not {kept}.")
        flat = structure.to_batched_tensor_list(spec, items if type(spec) is tuple else items[0])
        for tensor in flat:
            tf.debugging.assert_equal(
                tf.shape(tensor)[0], tf.size(kept), "one boolean for each row"
            )
        return tuple(tf.gather(tensor, tf.where(kept)[:, 0]) for tensor in flat)

    masked = without_empty(dataset.map(_as_is(mask)))
    first = without_empty(dataset).take(1)
    rows = (
        masked.rebatch(size)
        if size
        else first.flat_map(_as_is(lambda *batch: masked.rebatch(row_count(batch))))
    )
    return rows.map(_as_is(lambda *flat: structure.from_compatible_tensor_list(batched, flat)))


def row_count(batch: Structure) -> tf.Tensor:
    """Returns the length of the longest part of a batch. It takes a few ops for any dense parts."""
    parts = [each for each in tf.nest.flatten(batch) if _has_rows(each)]
    lengths = [each.nrows(tf.int64) for each in parts if isinstance(each, tf.RaggedTensor)]
    lengths += [each.dense_shape[0] for each in parts if isinstance(each, tf.SparseTensor)]
    dense = [each for each in parts if isinstance(each, tf.Tensor)]
    for dtype in dict.fromkeys(each.dtype for each in dense):
        group = [each for each in dense if each.dtype == dtype]
        firsts = [*itertools.accumulate((each.shape.rank for each in group[:-1]), initial=0)]
        lengths.append(tf.reduce_max(tf.gather(tf.concat(tf.shape_n(group, tf.int64), 0), firsts)))
    return tf.reduce_max(lengths)


def is_empty(batch: Structure) -> bool:
    """Returns what `row_count(batch) == 0` does for eager values, with no op."""
    lengths = [each.shape[0] for each in tf.nest.flatten(batch) if _has_rows(each)]
    return bool(lengths) and all(length == 0 for length in lengths)


@_as_is
def without_empty(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Leaves out the batches that have no rows. It adds nothing if none can be so."""
    lengths = [each.shape[0] for each in tf.nest.flatten(dataset.element_spec) if _has_rows(each)]
    if not lengths or any(lengths):
        return dataset
    keep = filter_ if _is_untuned(dataset) else tf.data.Dataset.filter
    return keep(dataset, _as_is(lambda *batch: row_count(batch) > 0))


def untuned(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Keeps tf.data from rewriting a dataset for each iterator, and from measuring each element."""
    options = tf.data.Options()
    options.experimental_optimization.apply_default_optimizations = False
    options.autotune.enabled = False
    return dataset.with_options(options)


def _is_untuned(dataset: tf.data.Dataset) -> bool:
    options = dataset._options_attr
    rewrites = options.experimental_optimization.apply_default_optimizations
    return rewrites is False and options.autotune.enabled is False


def _has_rows(value: Any) -> bool:
    return bool(getattr(getattr(value, "shape", None), "rank", None))


def flat_layout(spec: Any) -> dict[str, Any]:
    """Returns the attributes of a dataset op that gives elements of `spec`."""
    types, shapes = structure.get_flat_tensor_types(spec), structure.get_flat_tensor_shapes(spec)
    return {"output_types": types, "output_shapes": shapes}


def traced_step(fn: Callable[..., Any], spec: Any) -> Any:
    """Traces a function of a dataset's elements, for one device."""
    return _trace(_as_is(fn), spec)


def _trace(fn: Callable[..., Any], spec: Any) -> Any:
    return StructuredFunctionWrapper(
        fn, "psclient", input_structure=spec, defun_kwargs={_ONE_DEVICE: True}
    )


def _apply(
    op: Any, dataset: tf.data.Dataset, traced: Any, spec: Any, role: str = "f", **options: Any
) -> Any:
    variant = op(
        input_dataset=tf.data.experimental.to_variant(dataset),
        other_arguments=traced.function.captured_inputs,
        **{role: traced.function},
        **flat_layout(spec),
        **options,
    )
    result = tf.data.experimental.from_variant(variant, spec)
    result._options_attr = dataset._options_attr  # the op passes these on, but Python would not
    return result
