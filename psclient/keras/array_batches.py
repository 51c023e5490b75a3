"""The batches of NumPy arrays, without the copy of them all that Keras makes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from psclient.data.column_groups import ColumnGroups
from psclient.kinds import Structure
from psclient.tfcompat.keras.fitting import NumpyPass

DEFAULT_BATCH_SIZE = 32  # as in Keras
_BLOCK_BATCHES, _BLOCK_BYTES = 32, 2 << 20  # the most that is gathered at a time


def numpy_rows(x: Any) -> int:
    """Returns the length of a NumPy array, or of each in a dict, tuple or list. Otherwise 0."""
    parts = x.values() if isinstance(x, Mapping) else x if isinstance(x, tuple | list) else [x]
    lengths = {len(part) if isinstance(part, np.ndarray) and part.ndim else 0 for part in parts}
    return lengths.pop() if len(lengths) == 1 else 0


def packed_batches(data: NumpyPass, groups: ColumnGroups) -> Iterator[Structure]:
    """Yields the batches of a pass, packed."""
    arrays, size, order = data.arrays, data.batch_size, data.order()
    batch_bytes = sum(array[:size].nbytes for array in arrays)
    step = size * min(_BLOCK_BATCHES, math.ceil(_BLOCK_BYTES / max(1, batch_bytes)))
    whole = len(arrays[0]) // size * size
    for start, end in itertools.pairwise(sorted({*range(0, whole, step), whole, len(arrays[0])})):
        rows = slice(start, end) if order is None else order[start:end]
        yield from groups.packed_rows(arrays, rows, min(size, end - start))
