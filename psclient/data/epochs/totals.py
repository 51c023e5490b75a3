"""Summing the outputs of an epoch's steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf


@dataclass(frozen=True)
class EpochResult:
    """What `Client.run_epoch` returns. For a resumed epoch, it covers the earlier part too.

    Attributes:
        batches: How many batches the epoch had.
        total: The sum of the step's outputs, in their structure, as float64 or int64. Each batch
            counts exactly once.
    """

    batches: int
    total: Any


def check_summable(spec: Any) -> None:
    for leaf in tf.nest.flatten(spec):
        is_numbers = isinstance(leaf, tf.TensorSpec) and (
            leaf.dtype.is_floating or leaf.dtype.is_integer or leaf.dtype.is_bool
        )
        if leaf is not None and not is_numbers:
            raise ValueError(f"run_epoch sums what the step returns, and cannot sum a {leaf}.")


def zeros(spec: Any) -> list[np.ndarray]:
    """The sums of no batches."""
    return [
        _widened(
            np.zeros(leaf.shape if leaf.shape.is_fully_defined() else (), leaf.dtype.as_numpy_dtype)
        )
        for leaf in tf.nest.flatten(spec)
        if leaf is not None
    ]


def fit(sums: Sequence[np.ndarray], spec: Any) -> bool:
    """Whether `sums` can be of outputs like `spec`."""
    leaves = [leaf for leaf in tf.nest.flatten(spec) if leaf is not None]
    return len(sums) == len(leaves) and all(
        leaf.shape.is_compatible_with(total.shape) for leaf, total in zip(leaves, sums, strict=True)
    )


def add(sums: Sequence[np.ndarray] | None, outputs: Sequence[Sequence[Any]]) -> list[np.ndarray]:
    """New sums, with the flat `outputs` of some more batches."""
    added = []
    for position, column in enumerate(zip(*outputs, strict=True)):
        terms = [*([sums[position]] if sums else []), *column]
        shapes = {term.shape for term in terms}
        if len(shapes) > 1:
            raise ValueError(
                f"run_epoch sums what the step returns, but an output has the shapes {shapes} in "
                "different batches. Reduce it in the step."
            )
        added.append(np.sum([_widened(term) for term in terms], axis=0))
    return added


def pack(sums: Sequence[np.ndarray], spec: Any) -> Any:
    flat = iter(sums)
    return tf.nest.map_structure(lambda leaf: leaf and next(flat)[()], spec)


def _widened(array: Any) -> np.ndarray:
    return np.asarray(array, np.int64 if array.dtype.kind in "biu" else np.float64)
