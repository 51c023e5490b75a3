"""Tracing a `read_fn` into functions that open a shard on a worker."""

from __future__ import annotations

import contextlib
import os
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import tensorflow as tf

from psclient.runtime import _private
from psclient.runtime.datasets import warn_of_python_ops

_POSITION = tf.TensorSpec([], tf.int64)


class Opener(NamedTuple):
    """A concrete function that takes a position and `arguments`, and returns an iterator there."""

    function: Any
    element_spec: Any
    arguments: Sequence[tf.Tensor] = ()


class Reader:
    """Traces `read_fn` once, with the shard as tensors, or else once for each shard as it is."""

    def __init__(self, shards: Sequence[Any], read_fn: Callable[[Any], Any]) -> None:
        self._shards = shards
        self._read_fn = read_fn
        self._warned = False
        self._each: dict[int, Opener] = {}
        self._common: Opener | None = None
        # A `read_fn` that is simply wrong fails again in `opener`, and the user sees it there.
        with contextlib.suppress(Exception):
            self._common = self._trace_for_all()

    def opener(self, index: int) -> Opener:
        shard = self._shards[index]
        if self._common:
            with tf.device(None):
                arguments = [tf.convert_to_tensor(a) for a in tf.nest.flatten(_as_arrays(shard))]
            return self._common._replace(arguments=arguments)
        if index not in self._each:
            self._each[index] = self._trace(lambda: self._read_fn(shard), [])
        return self._each[index]

    def _trace_for_all(self) -> Opener | None:
        first = _as_arrays(self._shards[0])
        specs = [tf.type_spec_from_value(array) for array in tf.nest.flatten(first)]
        for shard in self._shards:
            arrays = _as_arrays(shard)
            tf.nest.assert_same_structure(first, arrays)
            specs = list(map(_covering, specs, tf.nest.flatten(arrays)))
        opener = self._trace(
            lambda *flat: self._read_fn(tf.nest.pack_sequence_as(first, flat)), specs
        )
        # If no op uses it, `read_fn` has treated the tensor as Python text, as an f-string does.
        used = any(tensor.consumers() for tensor in opener.function.inputs[1 : 1 + len(specs)])
        return opener if used else None

    def _trace(self, read: Callable[..., Any], specs: list[tf.TensorSpec]) -> Opener:
        element_specs = []

        def open_shard(position: tf.Tensor, *shard: tf.Tensor) -> tf.Tensor:
            dataset = read(*shard)
            if not isinstance(dataset, tf.data.Dataset):
                raise ValueError(f"read_fn must return a tf.data.Dataset, not {dataset!r}.")
            element_specs.append(dataset.element_spec)
            return _private.iterator_handle(iter(dataset.skip(position)))

        with tf.variable_creator_scope(_refuse_variable):
            function = tf.function(open_shard).get_concrete_function(_POSITION, *specs)
        self._warned = self._warned or warn_of_python_ops(function.graph.as_graph_def())
        return Opener(function, element_specs[-1])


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
        parts = [_as_arrays(part) for part in shard]
        return type(shard)(*parts) if hasattr(shard, "_fields") else tuple(parts)
    array = np.asarray(os.fspath(shard) if isinstance(shard, os.PathLike) else shard)
    if array.dtype.kind in "US":
        return array.astype(object)
    is_python_float = array.dtype == np.float64 and not hasattr(shard, "dtype")
    return array.astype(np.float32) if is_python_float else array


def _covering(spec: tf.TensorSpec, array: np.ndarray) -> tf.TensorSpec:
    if tf.as_dtype(array.dtype) != spec.dtype:
        raise TypeError("The shards differ in type.")
    if spec.shape.is_compatible_with(array.shape):
        return spec
    return tf.TensorSpec(spec.shape.most_specific_compatible_shape(array.shape), spec.dtype)


def _refuse_variable(*_: Any, **__: Any) -> NoReturn:
    raise ValueError("Creating variables in `read_fn` is not allowed.")
