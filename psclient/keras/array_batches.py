"""The batches of NumPy arrays, without the copy of them all that Keras makes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from psclient.data.column_groups import ColumnGroups
from psclient.kinds import Structure
from psclient.rpc import tensors
from psclient.tfcompat.keras.fitting import NumpyPass

DEFAULT_BATCH_SIZE = 32  # as in Keras
_BLOCK_BYTES = 2 << 20  # of the rows that are gathered at a time, which should fit in a cache


def numpy_rows(x: Any) -> int:
    """Returns the length of a NumPy array, or of each in a dict, tuple or list. Otherwise 0."""
    parts = x.values() if isinstance(x, Mapping) else x if isinstance(x, tuple | list) else [x]
    lengths = {len(part) if isinstance(part, np.ndarray) and part.ndim else 0 for part in parts}
    return lengths.pop() if len(lengths) == 1 else 0


def packed_batches(data: NumpyPass, groups: ColumnGroups) -> Iterator[Structure]:
    """Yields the batches of a pass, packed."""
    arrays, size, order = data.arrays, data.batch_size, data.order()
    batch_bytes = sum(array[:size].nbytes for array in arrays)
    step = size * math.ceil(_BLOCK_BYTES / max(1, batch_bytes))
    for first in range(0, len(arrays[0]), step):
        rows = slice(first, first + step)
        block = groups.stacks(arrays, rows if order is None else order[rows])
        for start in range(0, block[0].shape[1], size):
            with tf.device(tensors.LOCAL_CPU):
                packed = groups.pack_stacks([stack[:, start : start + size] for stack in block])
            yield packed
