"""The dataset that takes arrays from a Python reader, in the process that iterates over it.

`psclient.cluster.python_readers` says what a reader is, and runs it.
"""

from __future__ import annotations

import os
import reprlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from psclient.cluster import python_readers
from psclient.cluster.python_readers import CLOSE, OPEN, TAKE
from psclient.pickling import pickler
from psclient.tfcompat.data.dataset_steps import filter_, map_
from psclient.tfcompat.data.py_funcs import stateful_dataset
from psclient.tfcompat.tracing.function_definitions import nodes_of
from psclient.tfcompat.tracing.op_conventions import calls_python

_LONGEST_PATH = 500
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 200


class PickledShard:
    """A shard that reaches its reader as a Python value. `read_fn` gets it as a string tensor.

    Attributes:
        value: The shard itself.
        pickled: Its bytes.
    """

    def __init__(self, value: Any) -> None:
        self.value = value
        self.pickled = _pickled(value, "A shard")

    def __str__(self) -> str:
        """Returns the shard in one short line, for an error message."""
        is_path = isinstance(self.value, str | os.PathLike)
        return str(self.value)[:_LONGEST_PATH] if is_path else _SHORT.repr(self.value)


def python_read_fn(
    reader: Callable[[Any], Iterator[list[np.ndarray]]], dtypes: Sequence[tf.DType]
) -> Callable[[Any], tf.data.Dataset]:
    """Returns a `read_fn` of a `PickledShard`, whose elements are the arrays that `reader` yields.

    Each element is a tuple of tensors, which have `dtypes` and unknown shapes.
    """
    pickled_reader = _pickled(reader, "generator_fn, or something that it uses,")
    python_readers.enable()  # for when the client itself reads a shard

    def open_reader(shard: tf.Tensor) -> tf.Tensor:
        return _command(OPEN, [tf.constant(pickled_reader), shard], [tf.int64])[0]

    def take(reader_id: tf.Tensor) -> tuple[tf.Tensor, tuple[tf.Tensor, ...]]:
        stand_ins = {dtype: tf.zeros([], dtype) for dtype in dtypes}
        arguments = [reader_id, *(stand_ins[dtype] for dtype in dtypes)]
        ready, *arrays = _command(TAKE, arguments, [tf.bool, *dtypes])
        ready.set_shape([])
        return ready, tuple(arrays)

    def close(reader_id: tf.Tensor) -> tf.Tensor:
        return _command(CLOSE, [reader_id], [tf.int64])[0]

    def read(shard: PickledShard | tf.Tensor) -> tf.data.Dataset:
        pickled = tf.constant(shard.pickled) if isinstance(shard, PickledShard) else shard
        spec = tf.TensorSpec([], tf.bool), tuple(tf.TensorSpec(None, dtype) for dtype in dtypes)
        # While a reader is slow, the filter asks again and again, and can be cancelled each time.
        attempts = stateful_dataset(pickled, open_reader, take, close, spec)
        return map_(filter_(attempts, lambda ready, _: ready), lambda _, arrays: arrays)

    return read


def warn_of_python_ops(graph: tf.compat.v1.GraphDef) -> bool:
    """Warns if a dataset's graph calls Python in the client, and returns whether it did warn."""
    found = any(
        calls_python(node) and node.attr["token"].s != python_readers.TOKEN.encode()
        for node in nodes_of(graph)
    )
    if found:
        warnings.warn(
            "This dataset holds a py_function, numpy_function or from_generator. That Python code "
            "exists in the client only, so every worker's data has to come from this one process. "
            "Use psclient.ShardedDataset.from_generator, which runs Python on the workers, or "
            "read and parse with TensorFlow's own ops.",
            stacklevel=4,
        )
    return found


def _command(command: int, arguments: list[tf.Tensor], dtypes: list[tf.DType]) -> list[tf.Tensor]:
    """Adds the op that gives one command to the readers of its process."""
    inputs = [tf.constant(command), *arguments]
    return tf.raw_ops.PyFunc(input=inputs, token=python_readers.TOKEN, Tout=dtypes)


def _pickled(value: Any, subject: str) -> bytes:
    """Pickles `value`. The error starts with `subject`."""
    try:
        return pickler.dumps(value)
    except Exception as error:
        raise ValueError(
            f"{subject} cannot be pickled, so it cannot be sent to the workers: {error}. Open "
            "files and connections inside generator_fn."
        ) from error
