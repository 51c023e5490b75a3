"""Tracing a `read_fn` into functions that open a shard on a worker."""

from __future__ import annotations

import contextlib
import os
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import tensorflow as tf

from psclient.data.per_worker_dataset import warn_of_python_ops
from psclient.data.sources import map_tuple
from psclient.tfcompat.datasets import iterator_handle

_POSITION = tf.TensorSpec([], tf.int64)


class ShardOpener(NamedTuple):
    """A concrete function that takes a position and `arguments`, and returns an iterator there."""

    function: Any
    element_spec: Any
    arguments: Sequence[tf.Tensor] = ()


class ShardReader:
    """Traces `read_fn` once, with the shard as tensors, or else once for each shard as it is."""

    def __init__(self, shards: Sequence[Any], read_fn: Callable[[Any], Any]) -> None:
        self._shards = shards
        self._read_fn = read_fn
        self._warned = False
        self._each: dict[int, ShardOpener] = {}
        self._common: ShardOpener | None = None
        # A `read_fn` that is simply wrong fails again in `opener`, and the user sees it there.
        with contextlib.suppress(Exception):
            self._common = self._trace_for_all()

    def opener(self, index: int) -> ShardOpener:
        shard = self._shards[index]
        if self._common:
            with tf.device(None):
                arguments = [tf.convert_to_tensor(a) for a in tf.nest.flatten(_as_arrays(shard))]
            return self._common._replace(arguments=arguments)
        if index not in self._each:
            self._each[index] = self._trace(lambda: self._read_fn(shard), [])
        return self._each[index]

    def read_here(self, index: int) -> tf.data.Dataset:
        """The shard's batches, for the client itself to read."""
        shard = self._shards[index]
        if self._common:
            shard = tf.nest.map_structure(tf.convert_to_tensor, _as_arrays(shard))
        return self._read_fn(shard)

    def _trace_for_all(self) -> ShardOpener | None:
        first = _as_arrays(self._shards[0])
        specs = [tf.type_spec_from_value(array) for array in tf.nest.flatten(first)]
        for shard in self._shards:
            arrays = _as_arrays(shard)
            tf.nest.assert_same_structure(first, arrays)
            specs = list(map(_covering, specs, tf.nest.flatten(arrays)))

        def read(*flat: tf.Tensor) -> Any:
            with _refusing_to_be_text(flat):
                return self._read_fn(tf.nest.pack_sequence_as(first, flat))

        opener = self._trace(read, specs)
        used = any(tensor.consumers() for tensor in opener.function.inputs[1 : 1 + len(specs)])
        return opener if used else None

    def _trace(self, read: Callable[..., Any], specs: list[tf.TensorSpec]) -> ShardOpener:
        element_specs = []

        def open_shard(position: tf.Tensor, *shard: tf.Tensor) -> tf.Tensor:
            dataset = read(*shard)
            if not isinstance(dataset, tf.data.Dataset):
                raise ValueError(f"read_fn must return a tf.data.Dataset, not {dataset!r}.")
            element_specs.append(dataset.element_spec)
            return iterator_handle(iter(dataset.skip(position)))

        with tf.variable_creator_scope(_refuse_variable):
            function = tf.function(open_shard).get_concrete_function(_POSITION, *specs)
        self._warned = self._warned or warn_of_python_ops(function.graph.as_graph_def())
        return ShardOpener(function, element_specs[-1])


def describe(shards: Sequence[Any], index: int) -> str:
    """Names a shard in an error."""
    leaves = [leaf for leaf in tf.nest.flatten(shards[index]) if not hasattr(leaf, "shape")]
    paths = [os.fspath(leaf) for leaf in leaves if isinstance(leaf, str | os.PathLike)]
    detail = ", ".join(paths[:3]) or (reprlib.repr(shards[index]) if leaves else "")
    return f"shard {index} ({detail})" if detail else f"shard {index}"


def _as_arrays(shard: Any) -> Any:
    """Tuples and dicts stay as they are, and anything else in them becomes one array."""
    if isinstance(shard, Mapping):
        return {key: _as_arrays(part) for key, part in shard.items()}
    if isinstance(shard, tuple):
        return map_tuple(_as_arrays, shard)
    if hasattr(shard, "dtype"):
        array = np.asarray(shard)
        return array.astype(object) if array.dtype.kind in "US" else array
    plain = tf.nest.map_structure(
        lambda x: os.fspath(x) if isinstance(x, os.PathLike) else x, shard
    )
    kinds = set(map(type, tf.nest.flatten(plain)))
    if kinds in ({str}, {bytes}):
        return np.array(plain, object)
    array = np.asarray(plain)
    if len(kinds) > 1 or array.dtype == object:
        raise TypeError("This shard would not be the same as a tensor.")
    return array.astype(np.float32) if kinds == {float} else array


@contextlib.contextmanager
def _refusing_to_be_text(tensors: Sequence[tf.Tensor]) -> Iterator[None]:
    """Otherwise `str(path)` or an f-string would quietly describe the tensor, and not the shard."""

    def refuse(*_: object) -> NoReturn:
        raise TypeError("read_fn needs the shard's Python value.")

    kind = type(tensors[0])
    mute = type(kind.__name__, (kind,), {"__slots__": (), "__str__": refuse, "__repr__": refuse})
    try:
        for tensor in tensors:
            tensor.__class__ = mute
        yield
    finally:
        for tensor in tensors:
            tensor.__class__ = kind


def _covering(spec: tf.TensorSpec, array: np.ndarray) -> tf.TensorSpec:
    if tf.as_dtype(array.dtype) != spec.dtype:
        raise TypeError("The shards differ in type.")
    if spec.shape.is_compatible_with(array.shape):
        return spec
    return tf.TensorSpec(spec.shape.most_specific_compatible_shape(array.shape), spec.dtype)


def _refuse_variable(*_: Any, **__: Any) -> NoReturn:
    raise ValueError("Creating variables in `read_fn` is not allowed.")
