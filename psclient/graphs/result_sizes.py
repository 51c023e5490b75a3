"""The ops that keep a closure's results within what one response can carry."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import tensorflow as tf

from psclient.rpc import large_tensors, tensors

_BYTES_PER_STRING = 6  # the most that its tag and its length take


def may_be_large(specs: Iterable[tf.TensorSpec]) -> bool:
    """Returns whether tensors of these specs may together be more than one chunk."""
    sizes = [tensors.size_of_spec(spec) for spec in specs if spec.dtype not in tensors.OPAQUE]
    return None in sizes or sum(filter(None, sizes)) > large_tensors.CHUNK_BYTES


def within_limit(outputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Adds ops that pass `outputs` on, or fail if those are past the limit.

    A server that tried to send them would end itself. See `test_a_result_past_the_limit`.
    """
    size = tf.add_n([_bytes_of(t) for t in outputs if t.dtype not in tensors.OPAQUE])
    message = ["The result is too large: it has", size, f"bytes, and {large_tensors.LIMIT_TEXT}."]
    fits = tf.raw_ops.Assert(condition=size <= large_tensors.LIMIT_BYTES, data=message)
    with tf.control_dependencies([fits]):
        return [tf.identity(output) for output in outputs]


def without_large_entries(entries: tf.Tensor) -> tf.Tensor:
    """Adds ops that empty each large entry of the log. The client then fetches it in chunks."""
    return tf.where(tf.strings.length(entries) > large_tensors.CHUNK_BYTES, "", entries)


def _bytes_of(tensor: tf.Tensor) -> tf.Tensor:
    count = tf.raw_ops.Size(input=tensor, out_type=tf.int64)
    if tensor.dtype != tf.string:
        return count * tensor.dtype.size
    lengths = tf.cast(tf.strings.length(tensor), tf.int64)
    return tf.reduce_sum(lengths) + count * _BYTES_PER_STRING
