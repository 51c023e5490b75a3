"""What a dynamic table stores. Checkpoints hold these values, so their meaning must stay.

A table is three variables, which are split into parts in the same way:

- `rows` has the embeddings.
- `entries` has, for each row, the id that owns it and a *mark*. A free row has a mark of 0.
- `state` has a few counters. Each part changes only its own first row of them.

The high bits of a mark are the step in which the id was last used, so an older row has a smaller
mark. Its low bits are how often the id has been seen, or else the flags of an admitted id.
"""

from __future__ import annotations

import tensorflow as tf

STEP_SHIFT = 22
LOW_BITS = (1 << STEP_SHIFT) - 1
ADMITTED = 1 << 21
FRESH = 1 << 20
"""Set from a row's admission until its first update, which resets its optimizer state."""

MOST_SIGHTINGS = FRESH - 1
NEVER = 1 << 40
"""The `expire_after` of a table whose rows do not expire."""

# The columns of `state`. The stamp changes whenever an id gets a row.
STAMP, STEP, ADMISSIONS, EVICTIONS = range(4)
STATE_WIDTH = 4

_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - (1 << 64)  # as a fraction of 2 ** 64


def scrambled(ids: tf.Tensor) -> tf.Tensor:
    """Returns numbers whose high bits depend on all the bits of each id."""
    return ids * tf.constant(_GOLDEN_RATIO, tf.int64)


def part_numbers(ids: tf.Tensor, count: int | tf.Tensor) -> tf.Tensor:
    """Returns which of `count` parts each id belongs in."""
    high = tf.cast(tf.bitwise.right_shift(scrambled(ids), 33), tf.int32)
    return high % tf.cast(count, tf.int32)


def least_mark(step: tf.Tensor, expire_after: int | tf.Tensor) -> tf.Tensor:
    """Returns the smallest mark of a row that is in use after `step` steps."""
    return tf.maximum((step + 1 - expire_after) * (1 << STEP_SHIFT), 1)


def has(marks: tf.Tensor, flag: int) -> tf.Tensor:
    """Returns which marks have a flag."""
    return tf.bitwise.bitwise_and(marks, flag) > 0
