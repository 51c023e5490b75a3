"""Reads shards with a user's generator function, which runs on the workers.

Its batches are checked against their `output_signature`, and are carried as flat arrays.
A dense value is one array. A ragged value is its row splits, the outermost first, and then its
values. A sparse value is its indices, its values and its shape.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import reprlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from psclient.data.readers.python_source import PickledShard, python_read_fn
from psclient.kinds import Structure
from psclient.tfcompat.data.dataset_steps import map_

_SPECS = (tf.TensorSpec, tf.RaggedTensorSpec, tf.SparseTensorSpec)


def shards_and_read_fn(
    shards: Iterable[Any], generator_fn: Callable[[Any], Iterable[Any]], output_signature: Any
) -> tuple[list[PickledShard], Callable[[Any], tf.data.Dataset]]:
    """Checks and pickles the arguments of `from_generator`, and returns shards and a `read_fn`."""
    if isinstance(shards, str | bytes | Mapping) or not isinstance(shards, Iterable):
        raise ValueError(f"shards must be a list, not {shards!r}.")
    if not callable(generator_fn):
        raise ValueError(
            f"generator_fn must be a function of one shard, not {generator_fn!r}. Pass the "
            "function itself, and do not call it."
        )
    if not (shards := list(shards)):
        raise ValueError("shards is empty: there must be at least one.")
    signature = Signature(output_signature)
    read = python_read_fn(functools.partial(_read, generator_fn, signature), signature.dtypes)
    return [*map(PickledShard, shards)], lambda shard: map_(read(shard), signature.to_batch)


def _read(
    generator_fn: Callable[[Any], Iterable[Any]], signature: Signature, shard: Any
) -> Generator[list[np.ndarray], None, None]:
    """Yields the arrays of each batch of a shard. It runs on the worker."""
    batches = generator_fn(shard)
    if isinstance(batches, Mapping | np.ndarray) or not isinstance(batches, Iterable):
        raise TypeError(f"generator_fn must yield batches, but returned {type(batches).__name__}.")
    iterator = iter(batches)
    try:
        for batch in iterator:
            yield signature.to_arrays(batch)
    finally:
        if isinstance(iterator, Generator):
            iterator.close()


class Signature:
    """An `output_signature`, which turns a batch into arrays and their tensors into a batch.

    Attributes:
        dtypes: The type of each array.
    """

    def __init__(self, output_signature: Any) -> None:
        self._specs = _checked(output_signature)
        self.dtypes = [dtype for spec in tf.nest.flatten(self._specs) for dtype in _dtypes(spec)]

    def to_arrays(self, batch: Structure) -> list[np.ndarray]:
        """Returns copies of a batch's arrays, or raises `ValueError` if the batch does not fit."""
        return list(_arrays(self._specs, batch, "batch"))

    def to_batch(self, *tensors: tf.Tensor) -> Any:
        """Puts the tensors of those arrays together again."""
        remaining = iter(tensors)
        leaves = [_rebuilt(spec, remaining) for spec in tf.nest.flatten(self._specs)]
        return tf.nest.pack_sequence_as(self._specs, leaves)


def _checked(specs: Any) -> Any:
    """Returns a signature with tuples in place of its lists, as `tf.data` needs, or raises."""
    if isinstance(specs, tf.RaggedTensorSpec) and not specs.ragged_rank:
        return tf.TensorSpec(specs.shape, specs.dtype)
    if isinstance(specs, _SPECS):
        return specs
    if isinstance(specs, Mapping) and specs:
        return {key: _checked(spec) for key, spec in specs.items()}
    if isinstance(specs, list | tuple) and specs:
        return getattr(specs, "_make", tuple)(map(_checked, specs))
    raise ValueError(
        "output_signature must be a tf.TensorSpec, tf.RaggedTensorSpec or tf.SparseTensorSpec, or "
        f"tuples and dicts of those, but has {specs!r}."
    )


def _dtypes(spec: Any) -> list[tf.DType]:
    """Returns the types of the arrays that carry one value."""
    if isinstance(spec, tf.RaggedTensorSpec):
        return [spec.row_splits_dtype] * spec.ragged_rank + [spec.dtype]
    return [tf.int64, spec.dtype, tf.int64] if isinstance(spec, _SPECS[2]) else [spec.dtype]


def _arrays(specs: Any, value: Any, where: str) -> Iterator[np.ndarray]:
    """Yields the arrays of the part of a batch that `where` names, in the order of `tf.nest`."""
    if isinstance(specs, tf.TensorSpec):
        array = _typed(value, specs.dtype, where)
        _check_shape(array.shape, specs, where)
        yield array
    elif isinstance(specs, tf.RaggedTensorSpec):
        yield from _ragged_arrays(specs, value, where)
    elif isinstance(specs, tf.SparseTensorSpec):
        yield from _sparse_arrays(specs, value, where)
    elif isinstance(specs, dict):
        if not hasattr(value, "keys") or set(value.keys()) != set(specs):
            raise _mismatch(where, _kind_of(value), _kind_of(specs))
        for key in sorted(specs):
            yield from _arrays(specs[key], value[key], f"{where}[{key!r}]")
    else:
        if not isinstance(value, list | tuple) or len(value) != len(specs):
            raise _mismatch(where, _kind_of(value), _kind_of(specs))
        for index, spec in enumerate(specs):
            yield from _arrays(spec, value[index], f"{where}[{index}]")


def _typed(value: Any, dtype: tf.DType, where: str) -> np.ndarray:
    """Returns a new array of `dtype`. It may round a float, and changes no other value."""
    value = value.numpy() if isinstance(value, tf.Tensor) else value
    if dtype == tf.string:
        array = np.array(value, object, order="C")
        if all(issubclass(kind, str | bytes) for kind in set(map(type, array.flat))):
            return array
        stray = next(item for item in array.flat if not isinstance(item, str | bytes))
        raise _mismatch(where, f"the value {reprlib.repr(stray)}", "strings")
    try:
        array = np.asarray(value)
        array = np.array(array.tolist()) if array.dtype == object else array
    except ValueError:
        found = f"{_kind_of(value)} whose items differ in shape"
        raise _mismatch(where, found, "a dense tensor") from None
    if array.dtype == dtype.as_numpy_dtype or not array.size:
        return np.array(array, dtype.as_numpy_dtype, order="C")
    if array.dtype.kind not in ("biufc" if dtype.is_complex else "biuf"):
        raise _mismatch(where, reprlib.repr(value), f"{dtype.name} numbers")
    with np.errstate(invalid="ignore"):
        cast = array.astype(dtype.as_numpy_dtype, order="C")
        if dtype == tf.uint64 and array.dtype.kind == "f":
            # NumPy rounds a list to floats if only some of its numbers fit in int64.
            with contextlib.suppress(OverflowError, ValueError):
                cast = np.array(value, np.uint64, order="C")
    if (dtype.is_integer or dtype.is_bool) and (changed := cast != array).any():
        raise _mismatch(where, f"the value {array[changed][0]}", dtype.name)
    return cast


def _ragged_arrays(spec: tf.RaggedTensorSpec, value: Any, where: str) -> list[np.ndarray]:
    """Returns the arrays of a ragged tensor, or of nested lists or arrays."""
    splits = []
    for _ in range(spec.ragged_rank):
        value = value.numpy() if isinstance(value, tf.Tensor) else value
        if hasattr(value, "row_splits"):
            splits.append(np.array(value.row_splits))
            value = value.values
            continue
        if not _is_rows(value) or not all(map(_is_rows, value)):
            raise _mismatch(where, reprlib.repr(value), f"rows of the shape {spec.shape}")
        splits.append(np.cumsum([0, *map(len, value)]))
        value = list(itertools.chain.from_iterable(value))
    values = _typed(value, spec.dtype, where)
    if not values.ndim:
        raise _mismatch(where, reprlib.repr(value), f"rows of the shape {spec.shape}")
    if not len(values) and spec.shape.rank:
        values = values.reshape([0, *(size or 0 for size in spec.shape[len(splits) + 1 :])])
    for extreme in (np.min, np.max):
        sizes = [extreme(np.diff(each)) if len(each) > 1 else None for each in splits]
        _check_shape((len(splits[0]) - 1, *sizes, *values.shape[1:]), spec, where)
    return [*(each.astype(spec.row_splits_dtype.as_numpy_dtype) for each in splits), values]


def _sparse_arrays(spec: tf.SparseTensorSpec, value: Any, where: str) -> list[np.ndarray]:
    """Returns the arrays of a `tf.SparseTensor`."""
    if not hasattr(value, "dense_shape"):
        raise _mismatch(where, _kind_of(value), "a tf.SparseTensor")
    shape = np.array(value.dense_shape, np.int64)
    _check_shape(tuple(shape), spec, where)
    indices = np.array(value.indices, np.int64).reshape(-1, len(shape))
    return [indices, _typed(value.values, spec.dtype, where), shape]


def _rebuilt(spec: Any, tensors: Iterator[tf.Tensor]) -> Any:
    """Takes the tensors of one value, and returns that value with the static shape of `spec`."""

    def take(shape: Any) -> tf.Tensor:
        tensor = next(tensors)
        tensor.set_shape(shape)
        return tensor

    if isinstance(spec, tf.TensorSpec):
        return take(spec.shape)
    if isinstance(spec, tf.SparseTensorSpec):
        sparse = tf.SparseTensor(
            take([None, spec.shape.rank]), take([None]), take([spec.shape.rank])
        )
        sparse.set_shape(spec.shape)
        return sparse
    rank = spec.ragged_rank
    sizes = spec.shape.as_list() if spec.shape.rank else [None] * (rank + 1)
    splits = [take([sizes[0] + 1 if sizes[0] and not level else None]) for level in range(rank)]
    value = take([None, *sizes[rank + 1 :]] if spec.shape.rank else None)
    for row_splits, size in reversed(list(zip(splits, sizes[1:], strict=False))):
        if size is None:
            value = tf.RaggedTensor.from_row_splits(value, row_splits, validate=False)
        else:
            length = tf.constant(size, row_splits.dtype)
            rows = tf.size(row_splits, row_splits.dtype)
            value = tf.RaggedTensor.from_uniform_row_length(value, length, rows - 1, validate=False)
    return value


def _check_shape(shape: tuple[Any, ...], spec: Any, where: str) -> None:
    if not spec.shape.is_compatible_with(shape):
        raise _mismatch(where, f"the shape {tf.TensorShape(shape)}", str(spec.shape))


def _is_rows(value: Any) -> bool:
    """Returns whether `value` is a list, or an array that is not a scalar."""
    return isinstance(value, list | tuple | range) or len(getattr(value, "shape", ())) > 0


def _kind_of(value: Any) -> str:
    """Returns the outermost structure of a value in words."""
    if hasattr(value, "keys"):
        return f"the keys {list(value.keys())}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of {len(value)}"
    return f"a value of type {type(value).__name__}"


def _mismatch(where: str, found: str, expected: str) -> ValueError:
    return ValueError(f"{where} has {found}, but output_signature asks for {expected}.")
