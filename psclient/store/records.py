"""The records that Python fills in and the kernels read. An array is given by its address."""

from __future__ import annotations

from typing import Any

import numpy as np

from psclient.store.specs import NUMBER_COUNT


def _record(*integers: str, **others: tuple[type, Any]) -> np.dtype:
    fields = [(name, *kind) for name, kind in others.items()]
    return np.dtype([*fields, *((name, np.int64) for name in " ".join(integers).split())], True)


FLOAT32, FLOAT64, FLOAT16, BFLOAT16 = range(4)
"""The `encoding` of a table's values, as in `specs.FLOAT_TYPES`. Any other type has -1."""

TABLE = _record(
    "rows width encoding values",  # how many rows there is room for, and the variable's own array
    "taken",  # no row from here on has been used
    "random",  # the state of stochastic rounding
    # A dynamic table. `kernels/index.py` explains these.
    "is_dynamic entries index index_size index_most place_mask live free",
    "step used_now admit_after expire_after admissions evictions version quota quota_version",
    "samples columns column_count oldest bins oldest_size oldest_at oldest_end oldest_step",
    # The rule by which rows catch up, if any. `kernels/rules.py` explains these.
    "rule now settled stamps history period window sweep cursor followed_at anchor",
    # What has changed since each snapshot. `kernels/changes.py` explains these.
    "era changed all_changed_in snapshots snapshot_count removed removed_size removals",
    lock=(np.int64, 8),
    slots=(np.int64, 3),
    numbers=(np.float64, NUMBER_COUNT),
)
"""The state of one `Table`. It begins with its lock."""

COLUMN = _record("address row_bytes fill")
"""A slot of a dynamic table. `fill` is the address of the row that a new id gets."""

SNAPSHOT = _record(
    "era since",  # the era that it began, and the first of those whose changes it wants
    "cursor taken",  # it wants no row before the first of these places, nor from the second on
    "columns column_count",  # each is a `COLUMN`, whose `fill` is unused
    "kept row_bytes kept_at used free free_count",
)
"""What a snapshot shares with the kernels."""

# What a request has for one part by rows, and what the reply to a lookup has. An id is an int64 for
# a dynamic table, and otherwise a uint32 that counts from the part's first row.
IDS, SIGHTINGS, QUOTA, SUMS, SQUARES = range(5)
REQUEST_ARRAYS = 5
ROWS, COUNTS = range(2)
REPLY_ARRAYS = 2

TASK = _record(
    "kind flags rule table column row_bytes",
    "array reply numbers",  # its first array in the request and the reply, and that of its numbers
    slots=(np.int64, 3),
)
"""One access of one part, as a ps carries it out. The `rule` of an `ADD` is from `ADDED_TYPES`."""

ADDED_TYPES = "float32", "float64", "int64"
"""The types that a kernel adds to. Python adds to the others."""

SEGMENT = _record(
    "piece pieces",  # its first `PIECE`, and how many it has
    "rows width row_bytes gradient_bytes is_dynamic is_float64",
    "admits sends_sightings sends_squares wraps",
    "stride",  # the bytes from one id's row to the next, in its result or its gradient
)
"""One access by rows, as a caller routes it."""

PIECE = _record(
    "first",  # its first row or bucket
    "frame array reply",  # its `FRAME`, and its first array among all requests, and all replies
    "quota",  # the address of its quota and that quota's version
)
"""The share of a `SEGMENT` that goes to one part."""

FRAME = _record("array arrays text_bytes reply replies")
"""What goes to one ps: its first array among all and their count, and the same for its reply."""

DISTINCT = _record(
    "key",
    "row square",  # its rank among its piece's ids and repeated ids, and later where those lie
    seen=(np.int32, ()),
    piece=(np.int32, ()),
)
"""One of the different ids of a `SEGMENT`."""

OUT_OF_RANGE, TOO_MANY_IDS, MALFORMED, MISLAID = 1, 2, 3, 4
"""Why a kernel has refused a request."""

RUN = 1024
"""A dense variable is updated in runs of so many values."""
