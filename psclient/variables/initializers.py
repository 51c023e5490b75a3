"""Computing some rows of what a Keras 3 initializer would give, without computing the rest.

The rows hold the numbers that the whole would have held there, however the variable is split.
"""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from psclient.kinds import Initializer
from psclient.tfcompat.keras.state import keras_fans
from psclient.tfcompat.tracing.random_streams import RandomStream

Rows = Callable[[int, int], tf.Tensor]
"""Returns a variable's initial rows from one number up to another, on the current device."""

_Shape = tuple[int, ...]
_BLOCK_BYTES = 8 << 20
_TRUNCATED_STDDEV = 0.87962566103423978  # of a standard normal that is cut off at -2 and 2


def row_blocks(first: int, stop: int, row_bytes: int) -> Iterator[tuple[int, int]]:
    """Yields ranges that cover these rows, each small enough to be a temporary tensor."""
    step = max(1, _BLOCK_BYTES // max(1, row_bytes))
    for start in range(first, stop, step):
        yield start, min(start + step, stop)


def write_rows(part: Any, first: int, rows: Rows) -> None:
    """Has a part's task compute and write its rows, the first of which is `first` in the whole."""
    for start, stop in row_blocks(0, len(part.rows), part.bytes // max(1, len(part.rows))):
        with tf.device(part.device):
            block = rows(first + start, first + stop)
        part.write_rows(range(start, stop), block)


def repeated_value(initializer: Initializer, shape: _Shape) -> Any:
    """Returns the number or the row that `initializer` puts in every row, or else `None`."""
    if _is(initializer, "Zeros") or _is(initializer, "Ones"):
        return int(_is(initializer, "Ones"))
    if _is(initializer, "Constant") and len(np.shape(initializer.value)) < len(shape):
        return initializer.value
    return None


def rows_of(initializer: Initializer, shape: _Shape, dtype: tf.DType) -> Rows | None:
    """Returns a way to compute rows of `initializer(shape, dtype)`, or `None` if there is none."""
    for kind, make_rows in _KINDS.items():
        if _is(initializer, kind) and (dtype.is_floating or kind == "Identity"):
            return make_rows(initializer, shape, dtype)
    return None


def _is(initializer: Initializer, kind: str) -> bool:
    """Returns whether `initializer` computes what Keras's class `kind` does."""
    built_in = getattr(sys.modules["keras"].initializers, kind, None)
    return built_in is not None and type(initializer).__call__ is built_in.__call__


def _random(
    distribution: str, shift: Any, scale: Any, seed: Any, shape: _Shape, dtype: tf.DType
) -> Rows | None:
    if any(len(np.shape(each)) >= len(shape) for each in (shift, scale)):
        return None  # each row has a distribution of its own
    stream, width = RandomStream(distribution, seed, dtype), math.prod(shape[1:])

    def rows(first: int, stop: int) -> tf.Tensor:
        return (
            tf.reshape(stream.draw(first * width, stop * width), [-1, *shape[1:]]) * scale + shift
        )

    return rows


def _uniform_between(low: Any, high: Any, seed: Any, shape: _Shape, dtype: tf.DType) -> Rows | None:
    low, high = tf.cast(low, dtype), tf.cast(high, dtype)
    return _random("uniform", low, high - low, seed, shape, dtype)


def _variance_scaling(initializer: Initializer, shape: _Shape, dtype: tf.DType) -> Rows | None:
    fan_in, fan_out = keras_fans(initializer, shape)
    fan = {"fan_in": fan_in, "fan_out": fan_out}.get(initializer.mode, (fan_in + fan_out) / 2)
    variance, seed = initializer.scale / max(1, fan), initializer.seed
    if initializer.distribution == "uniform":
        limit = math.sqrt(3 * variance)
        return _uniform_between(-limit, limit, seed, shape, dtype)
    if initializer.distribution == "truncated_normal":
        stddev = math.sqrt(variance) / _TRUNCATED_STDDEV
        return _random("truncated_normal", 0.0, stddev, seed, shape, dtype)
    return _random("normal", 0.0, math.sqrt(variance), seed, shape, dtype)


def _identity(initializer: Initializer, shape: _Shape, dtype: tf.DType) -> Rows | None:
    def rows(first: int, stop: int) -> tf.Tensor:
        ids = tf.range(first, stop, dtype=tf.int64)
        return initializer.gain * tf.one_hot(ids, shape[1], dtype=dtype)

    return rows if len(shape) == 2 else None


def _orthogonal(initializer: Initializer, shape: _Shape, dtype: tf.DType) -> Rows | None:
    """Computes Q, of a tall normal matrix A = QR, as A times the inverse of R.

    R is the Cholesky factor of A'A, which is summed block by block. For a matrix that is nearly
    square, R would be as large as the whole, so there is no way to compute its rows alone.
    """
    short, long = sorted([math.prod(shape[:-1]), shape[-1]])
    if len(shape) < 2 or long < 8 * short:
        return None
    stream = RandomStream("normal", initializer.seed, dtype)
    blocks = [*row_blocks(0, long, short * tf.float64.size)]

    def normal(first: int, stop: int) -> tf.Tensor:
        return tf.reshape(stream.draw(first * short, stop * short), [-1, short])

    products = tf.zeros([short, short], tf.float64)
    for block in blocks:
        exact = tf.cast(normal(*block), tf.float64)
        products += tf.matmul(exact, exact, transpose_a=True)
    inverse = tf.linalg.inv(tf.transpose(tf.linalg.cholesky(products)))
    factor = tf.cast(inverse * tf.cast(initializer.gain, tf.float64), dtype)

    def rows(first: int, stop: int) -> tf.Tensor:
        first, stop = (each * math.prod(shape[1:-1]) for each in (first, stop))
        if shape[-1] == short:
            flat = normal(first, stop) @ factor
        else:  # the variable is Q transposed
            columns = factor[:, first:stop]
            flat = tf.transpose(tf.concat([normal(*block) @ columns for block in blocks], 0))
        return tf.reshape(flat, [-1, *shape[1:]])

    return rows


def _stft(initializer: Initializer, shape: _Shape, dtype: tf.DType) -> Rows | None:
    if len(shape) != 3 or shape[1] != 1:
        return None
    cosines = copy.copy(initializer)
    cosines.side = "real"
    window = cosines((shape[0], 1, 2), dtype.name)[:, :, :1]  # all that is left at frequency 0
    frequencies = tf.cast(tf.range(shape[2]), dtype) / (2 * shape[2] - 2)
    wave = tf.cos if initializer.side == "real" else tf.sin

    def rows(first: int, stop: int) -> tf.Tensor:
        times = tf.cast(tf.range(first, stop), dtype)[:, None, None]
        return wave(-2 * times * frequencies * math.pi) * window[first:stop]

    return rows


_KINDS: dict[str, Callable[[Any, _Shape, tf.DType], Rows | None]] = {
    "RandomUniform": lambda i, *of: _uniform_between(i.minval, i.maxval, i.seed, *of),
    "RandomNormal": lambda i, *of: _random("normal", i.mean, i.stddev, i.seed, *of),
    "TruncatedNormal": lambda i, *of: _random("truncated_normal", i.mean, i.stddev, i.seed, *of),
    "VarianceScaling": _variance_scaling,
    "Identity": _identity,
    "Orthogonal": _orthogonal,
    "STFT": _stft,
}
