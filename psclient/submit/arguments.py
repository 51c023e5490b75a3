"""Matching the arguments of `schedule` to the flat inputs of a concrete function.

A deferred argument is a `RemoteValue` or a `PerWorkerValues`. Its tensors are known only when a
worker takes the closure, so until then a `DeferredTensor` stands for each of them.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from psclient.kinds import ConcreteFunction, Structure
from psclient.rpc import large_tensors, tensors
from psclient.tfcompat.eager import EagerTensor, array_view, tensor_type
from psclient.tfcompat.tracing.functions import (
    cast_to_tensors,
    default_arguments,
    keyword_name,
    pair_with_type,
    parameters_of,
    repeated_inputs,
    spec_fits,
)
from psclient.values import per_worker, remote_value
from psclient.values.per_worker import PerWorkerValues
from psclient.values.remote_value import RemoteValue

_DEFERRED_TYPES = (RemoteValue, PerWorkerValues)

_LITERAL_TYPES = frozenset({bool, bytes, float, int, str, type(None)})


class DeferredTensor(NamedTuple):
    """Stands for one tensor of a `RemoteValue` or a per-worker value, until the closure runs.

    Attributes:
        source: The argument.
        position: The index of the tensor among the flat tensors of `source`.
    """

    source: RemoteValue | PerWorkerValues
    position: int


class NoTraceKeyError(Exception):
    """Raised for an argument whose type is so unusual that only TensorFlow can pick its trace."""


class _TooLargeError(Exception):
    """Raised with the size of an array that is past the limit, before the array is copied."""


def trace_key(value: Any) -> Hashable:
    """Returns a key for an argument. Arguments with equal keys can use the same trace."""
    value_type: Any = type(value)
    if value_type is EagerTensor:
        return tensor_type(value)
    if value_type in _LITERAL_TYPES:
        return value_type, value
    if value_type is tuple or value_type is list:
        return value_type, *map(trace_key, value)
    if value_type is dict:
        return value_type, *value, *map(trace_key, value.values())
    if isinstance(value, RemoteValue):
        return RemoteValue, remote_value.spec_key(value)
    if isinstance(value, PerWorkerValues):
        return PerWorkerValues, per_worker.spec_key(value)
    if isinstance(value, np.ndarray | np.number):
        return np.ndarray, value.dtype, value.shape
    raise NoTraceKeyError


def specs_for_deferred(structure: Structure) -> Any:
    """Returns `structure` with each deferred argument replaced by its spec, ready for tracing.

    So is each large array, which TensorFlow would copy twice only to learn its spec. A structure
    with neither is returned itself, and not a copy of it.
    """
    leaves = tf.nest.flatten(structure)
    if not any(isinstance(leaf, _DEFERRED_TYPES) or _is_large_array(leaf) for leaf in leaves):
        return structure
    return tf.nest.map_structure(_spec_if_deferred, structure)


def _is_large_array(leaf: Any) -> bool:
    numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"
    return numeric and leaf.nbytes > large_tensors.CHUNK_BYTES


def _spec_if_deferred(leaf: Any) -> Any:
    if _is_large_array(leaf):
        return tf.TensorSpec(leaf.shape, leaf.dtype)
    if isinstance(leaf, RemoteValue):
        return remote_value.spec_of(leaf)
    return per_worker.spec_of(leaf) if isinstance(leaf, PerWorkerValues) else leaf


def copy_arrays(structure: Structure) -> Any:
    """Returns a copy of `structure` and of the arrays in it, so that the caller may change them."""
    return tf.nest.map_structure(
        lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, structure
    )


def tensor_from_array(array: np.ndarray, dtype: tf.DType | None = None) -> tf.Tensor:
    """Returns a tensor that shares no memory with `array`, so that the caller may fill it again."""
    if _is_large_array(array):  # TensorFlow usually copies it, and another copy would be costly
        tensor = tf.convert_to_tensor(array, dtype)
        if not np.may_share_memory(array_view(tensor), array):
            return tensor
    return tf.convert_to_tensor(array.copy(), dtype)


class ArgumentBinder:
    """Flattens arguments into the inputs of one concrete function, and checks their types."""

    def __init__(self, concrete: ConcreteFunction) -> None:
        self._name = concrete.graph.name
        self._signature = concrete.function_type
        self._parameters = [(p.name, p.type_constraint) for p in parameters_of(concrete)]
        self._repeated_positions = repeated_inputs(concrete)
        # The pairs of parameter type and argument type that are known to fit.
        self._tensor_counts: dict[Hashable, int] = {}

    def bind(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Returns an eager tensor or a `DeferredTensor` for each input, or raises `TypeError`."""
        if kwargs or len(args) != len(self._parameters):
            args = self._as_positional(fn, args, kwargs)
        flat: list[Any] = []
        for (name, constraint), value in zip(self._parameters, args, strict=True):
            if value is _NOT_GIVEN:
                continue
            try:
                self._flatten(constraint, value, flat)
            except _TooLargeError as error:
                large_tensors.check_size(f"The argument {name!r} of {self._name}", *error.args)
            except (AssertionError, AttributeError, TypeError, ValueError) as error:
                raise TypeError(
                    f"The argument {name!r} does not fit {self._name}, which was traced for "
                    f"{constraint}: {error}"
                ) from None
        if self._repeated_positions:
            return [
                tensor
                for position, tensor in enumerate(flat)
                if position not in self._repeated_positions
            ]
        return flat

    def check_sizes(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Raises `ValueError` for the first argument that takes the total past the limit."""
        if kwargs or len(args) != len(self._parameters):
            args = self._as_positional(fn, args, kwargs)
        size = 0
        for (name, constraint), value in zip(self._parameters, args, strict=True):
            flat: list[Any] = []
            if value is not _NOT_GIVEN:
                self._flatten(constraint, value, flat)
            size += tensors.size_in([t for t in flat if type(t) is not DeferredTensor])
            large_tensors.check_size(f"The argument {name!r} of {self._name}", size)

    def _as_positional(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Returns one value for each parameter, in order, with the defaults filled in."""
        keywords = {keyword_name(name): value for name, value in kwargs.items()}
        try:
            given = self._signature.bind_partial(*args, **keywords).arguments
        except TypeError as error:
            raise TypeError(f"The arguments do not fit {self._name}: {error}.") from None
        given = {**default_arguments(fn), **given}
        for name, constraint in self._parameters:
            # A Python value is part of the trace, and need not be given again.
            if name not in given and constraint.flatten():
                raise TypeError(f"{self._name} is missing its argument {name!r}.")
        return [given.get(name, _NOT_GIVEN) for name, _ in self._parameters]

    def _flatten(self, constraint: Any, value: Any, flat: list[Any]) -> None:
        """Appends the tensors of `value` to `flat`. `constraint` is the type it must have."""
        if isinstance(value, _DEFERRED_TYPES):
            flat += [
                DeferredTensor(value, position)
                for position in range(self._tensor_count(constraint, value))
            ]
        elif type(constraint) is tf.TensorSpec:
            flat.append(self._as_tensor(constraint, value))
        elif (children := pair_with_type(constraint, value)) is not None:
            for child in children:
                self._flatten(*child, flat)
        else:
            flat += cast_to_tensors(constraint, value)

    def _tensor_count(self, constraint: Any, value: Any) -> int:
        """Checks that a deferred argument fits, and returns how many tensors it has."""
        key = id(constraint), trace_key(value)
        count = self._tensor_counts.get(key)
        if count is None:
            spec = _spec_if_deferred(value)
            if not spec_fits(spec, constraint):
                raise TypeError(f"it is {spec}.")
            count = add_to_cache(self._tensor_counts, key, len(constraint.flatten()))
        return count

    def _as_tensor(self, spec: tf.TensorSpec, value: Any) -> tf.Tensor:
        if type(value) is not EagerTensor:
            if isinstance(value, np.ndarray):
                if (size := value.size * spec.dtype.size) > large_tensors.LIMIT_BYTES:
                    raise _TooLargeError(size)
                value = tensor_from_array(value, spec.dtype)
            else:
                value = tf.convert_to_tensor(value, spec.dtype)
        key = id(spec), tensor_type(value)
        if key not in self._tensor_counts:
            if not spec.is_compatible_with(value):
                raise TypeError(f"it has shape {value.shape} and type {value.dtype.name}.")
            add_to_cache(self._tensor_counts, key, 1)
        return value


_NOT_GIVEN = object()


def add_to_cache(cache: dict[Hashable, Any], key: Hashable, value: Any) -> Any:
    """Stores `value` in `cache`, and returns it.

    A full cache is emptied first, because keys have shapes in them and so can be endless.
    """
    if len(cache) >= 4096:
        cache.clear()
    cache[key] = value
    return value
