"""What an epoch reports: how far it has got, and the sums of its steps' outputs.

Here `spec` is the structure and types of a step's outputs, and `sums` is a flat list with one array
for each output that is not `None`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf


@dataclass(frozen=True)
class EpochResult:
    """The number of batches in an epoch and their summed outputs, from `Client.run_epoch`.

    For an epoch that was resumed, it covers the earlier part too.

    Attributes:
        batches: How many batches the epoch had.
        total: The sum of the step's outputs, in their structure, as float64 or int64. Each batch
            counts exactly once.
    """

    batches: int
    total: Any


def check_summable(spec: Any) -> None:
    """Raises unless every output is a tensor of numbers or booleans, or is `None`."""
    for leaf in tf.nest.flatten(spec):
        is_numbers = isinstance(leaf, tf.TensorSpec) and (
            leaf.dtype.is_floating or leaf.dtype.is_integer or leaf.dtype.is_bool
        )
        if leaf is not None and not is_numbers:
            raise ValueError(f"run_epoch sums what the step returns, and cannot sum a {leaf}.")


def zeros(spec: Any) -> list[np.ndarray]:
    """Returns the sums of an epoch in which no batch has run."""
    return [
        _widened(
            np.zeros(leaf.shape if leaf.shape.is_fully_defined() else (), leaf.dtype.as_numpy_dtype)
        )
        for leaf in tf.nest.flatten(spec)
        if leaf is not None
    ]


def match_spec(sums: Sequence[np.ndarray], spec: Any) -> bool:
    """Returns whether `sums` has the length, the shapes and the kinds of outputs like `spec`."""
    leaves = [leaf for leaf in tf.nest.flatten(spec) if leaf is not None]
    return len(sums) == len(leaves) and all(
        leaf.shape.is_compatible_with(total.shape)
        and (not total.size or leaf.dtype.is_floating == (total.dtype.kind == "f"))
        for leaf, total in zip(leaves, sums, strict=True)
    )


def add(sums: Sequence[np.ndarray] | None, outputs: Sequence[Sequence[Any]]) -> list[np.ndarray]:
    """Returns new sums, which also include the flat `outputs` of some more batches."""
    added = []
    for index, column in enumerate(zip(*outputs, strict=True)):
        terms = [*([sums[index]] if sums else []), *column]
        shapes = {term.shape for term in terms}
        if len(shapes) > 1:
            raise ValueError(
                f"run_epoch sums what the step returns, but an output has the shapes {shapes} in "
                "different batches. Reduce it in the step."
            )
        added.append(np.sum([_widened(term) for term in terms], axis=0))
    return added


def pack(sums: Sequence[np.ndarray], spec: Any) -> Any:
    """Returns `sums` in the structure of the step's outputs, with scalars as numpy numbers."""
    flat = iter(sums)
    return tf.nest.map_structure(lambda leaf: leaf and next(flat)[()], spec)


def _widened(array: Any) -> np.ndarray:
    """Converts to int64 or float64, so that a long sum neither overflows nor loses precision."""
    return np.asarray(array, np.int64 if array.dtype.kind in "biu" else np.float64)


@dataclass(frozen=True)
class EpochProgress:
    """How far an epoch has got. The `progress` function of `Client.run_epoch` is given one.

    Attributes:
        epoch: Which epoch this is, counting from 0.
        shards: How many shards there are.
        finished_shards: How many of them have been read to the end.
        batches: How many batches have been run.
        total: The sum of their outputs.
    """

    epoch: int
    shards: int
    finished_shards: int
    batches: int
    total: Any


ProgressFn = Callable[[EpochProgress], object]
