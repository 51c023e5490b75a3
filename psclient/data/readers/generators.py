"""Reads shards with a user's generator function, which runs on the workers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from psclient.data.readers.python_source import PickledShard, python_read_fn
from psclient.data.readers.signatures import Signature
from psclient.tfcompat.data.dataset_steps import map_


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
