"""Finds the batch size of a dataset that a user's `read_fn` has built."""

from __future__ import annotations

import re

import tensorflow as tf

# Both hold names from `tf.raw_ops`. See `test_the_batch_size_inside_a_read_fn_is_checked`.
# The second input of each of these is the batch size.
_BATCHING_OPS = re.compile(r"(Batch|PaddedBatch|ParallelBatch|Rebatch)Dataset(V2)?")
# These neither split nor join the elements of their first input.
_ELEMENT_KEEPING_OPS = re.compile(
    r"(AssertCardinality|Cache|Filter|IgnoreErrors|Map|Options|ParallelMap|Prefetch|Repeat|Shard"
    r"|Shuffle|Skip|Take|TakeWhile)Dataset(V\d)?"
)


def traced_batch_size(dataset: tf.data.Dataset) -> int | None:
    """Returns the size of the last `batch` in a dataset that is being traced, if that is certain.

    It returns `None` if the size is not a constant, or if a later step may regroup the batches.
    The static shape of an element is no guide, because its first axis need not be the batch.
    """
    variant = tf.data.experimental.to_variant(dataset)
    if not tf.is_symbolic_tensor(variant):  # the dataset was built outside the trace
        return None
    op = variant.op
    while _ELEMENT_KEEPING_OPS.fullmatch(op.type):
        op = op.inputs[0].op
    size = tf.get_static_value(op.inputs[1]) if _BATCHING_OPS.fullmatch(op.type) else None
    return int(size.item()) if size is not None and size.size == 1 else None
