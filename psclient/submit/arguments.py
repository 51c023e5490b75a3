"""Matching the arguments of `schedule` to the flat inputs of a trace."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from psclient.tfcompat.eager import EagerTensor, tensor_type
from psclient.tfcompat.functions import (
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

DEFERRED = (RemoteValue, PerWorkerValues)
"""Arguments whose tensors are known only at dispatch."""

_LITERALS = frozenset({bool, bytes, float, int, str, type(None)})


class DeferredTensor(NamedTuple):
    """One of the tensors of a deferred argument."""

    source: RemoteValue | PerWorkerValues
    position: int


class NoKey(Exception):
    """Only TensorFlow can tell which trace this argument needs."""


def key_of(value: Any) -> Hashable:
    """Arguments with equal keys use the same trace."""
    kind: Any = type(value)
    if kind is EagerTensor:
        return tensor_type(value)
    if kind in _LITERALS:
        return kind, value
    if kind is tuple or kind is list:
        return kind, *map(key_of, value)
    if kind is dict:
        return kind, *value, *map(key_of, value.values())
    if isinstance(value, RemoteValue):
        return RemoteValue, remote_value.kind_of(value)
    if isinstance(value, PerWorkerValues):
        return PerWorkerValues, per_worker.kind_of(value)
    if isinstance(value, np.ndarray | np.number):
        return np.ndarray, value.dtype, value.shape
    raise NoKey


def specs_for_deferred(structure: Any) -> Any:
    """`structure` as it is traced. Containers without deferred arguments keep their identity."""
    if not any(isinstance(leaf, DEFERRED) for leaf in tf.nest.flatten(structure)):
        return structure
    return tf.nest.map_structure(_spec_if_deferred, structure)


def _spec_if_deferred(leaf: Any) -> Any:
    if isinstance(leaf, RemoteValue):
        return remote_value.spec_of(leaf)
    return per_worker.spec_of(leaf) if isinstance(leaf, PerWorkerValues) else leaf


class ArgumentBinder:
    """Flattens arguments in the order of one trace's inputs, checking each against its type."""

    def __init__(self, concrete: Any) -> None:
        self._name = concrete.graph.name
        self._signature = concrete.function_type
        self._parameters = [(p.name, p.type_constraint) for p in parameters_of(concrete)]
        self._repeats = repeated_inputs(concrete)
        self._widths: dict[Hashable, int] = {}

    def bind(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Returns an eager tensor or a `DeferredTensor` for each input, or raises `TypeError`."""
        if kwargs or len(args) != len(self._parameters):
            args = self._in_order(fn, args, kwargs)
        flat: list[Any] = []
        for (name, constraint), value in zip(self._parameters, args, strict=True):
            if value is _NOT_GIVEN:
                continue
            try:
                self._flatten(constraint, value, flat)
            except (AssertionError, AttributeError, TypeError, ValueError) as error:
                raise TypeError(
                    f"The argument {name!r} does not fit {self._name}, which was traced for "
                    f"{constraint}: {error}"
                ) from None
        if self._repeats:
            return [tensor for position, tensor in enumerate(flat) if position not in self._repeats]
        return flat

    def _in_order(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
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
        if isinstance(value, DEFERRED):
            flat += [
                DeferredTensor(value, position)
                for position in range(self._width(constraint, value))
            ]
        elif type(constraint) is tf.TensorSpec:
            flat.append(self._as_tensor(constraint, value))
        elif (branches := pair_with_type(constraint, value)) is not None:
            for branch in branches:
                self._flatten(*branch, flat)
        else:
            flat += cast_to_tensors(constraint, value)

    def _width(self, constraint: Any, value: Any) -> int:
        """How many tensors a deferred argument consists of, once it is known to fit."""
        key = id(constraint), key_of(value)
        width = self._widths.get(key)
        if width is None:
            spec = _spec_if_deferred(value)
            if not spec_fits(spec, constraint):
                raise TypeError(f"it is {spec}.")
            width = remember(self._widths, key, len(constraint.flatten()))
        return width

    def _as_tensor(self, spec: tf.TensorSpec, value: Any) -> tf.Tensor:
        if type(value) is not EagerTensor:
            # The copy lets the caller fill the same array again while this one is queued.
            value = value.copy() if isinstance(value, np.ndarray) else value
            value = tf.convert_to_tensor(value, spec.dtype)
        key = id(spec), tensor_type(value)
        if key not in self._widths:
            if not spec.is_compatible_with(value):
                raise TypeError(f"it has shape {value.shape} and type {value.dtype.name}.")
            remember(self._widths, key, 1)
        return value


_NOT_GIVEN = object()


def remember(cache: dict[Hashable, Any], key: Hashable, value: Any) -> Any:
    """Stores and returns `value`. Keys can be endless, as shapes are, so the cache is bounded."""
    if len(cache) >= 4096:
        cache.clear()
    cache[key] = value
    return value
