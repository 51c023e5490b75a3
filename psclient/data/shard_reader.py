"""Traces a `read_fn` into TensorFlow functions that open a shard on a worker."""

from __future__ import annotations

import contextlib
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import tensorflow as tf

from psclient.data.batch_size import traced_batch_size
from psclient.data.python_ops import warn_of_python_ops
from psclient.data.readers.arrays import map_tuple
from psclient.data.readers.python_source import PickledShard
from psclient.tfcompat.data.datasets import iterator_handle, iterator_of

_POSITION = tf.TensorSpec([], tf.int64)


class ShardOpener(NamedTuple):
    """A traced function that opens one shard, with the arguments to call it with.

    Attributes:
        function: Takes a position and then `arguments`. It returns the handle of an iterator that
            has skipped that many batches.
        element_spec: The structure and types of one batch.
        arguments: The shard as tensors. It is empty if the function was traced for this shard
            alone.
        batch_size: It is `None` unless the trace shows it.
    """

    function: Any
    element_spec: Any
    arguments: Sequence[tf.Tensor] = ()
    batch_size: int | None = None


class ShardReader:
    """Makes the `ShardOpener` for each shard of one dataset.

    If it can, it traces `read_fn` once for all shards, with the shard as tensors. If `read_fn`
    needs the shard's Python value, it traces it again for each shard.

    Args:
        shards: The shards.
        read_fn: Takes one shard, and returns its batches.
        current_shard: Returns the shard of an index as it is to be read now, if that can differ
            from its entry in `shards`.
        warn: Whether to warn of Python ops.
    """

    def __init__(
        self,
        shards: Sequence[Any],
        read_fn: Callable[[Any], Any],
        current_shard: Callable[[int], Any] | None = None,
        *,
        warn: bool = True,
    ) -> None:
        self._shards = shards
        self._current_shard = current_shard or shards.__getitem__
        self._read_fn = read_fn
        self._warned = not warn  # about Python ops, which is done once
        self._opener_by_shard: dict[int, ShardOpener] = {}  # used if there is no shared opener
        self._shared_opener: ShardOpener | None = None
        # Any error here means that `read_fn` cannot take tensors. If it is simply wrong, it fails
        # again in `opener`, where the user sees the error.
        with contextlib.suppress(Exception):
            self._shared_opener = self._trace_shared_opener()

    def opener(self, index: int) -> ShardOpener:
        """Returns the opener of shard number `index`, and traces it if that is needed."""
        shard = self._current_shard(index)
        if self._shared_opener:
            with tf.device(None):
                arguments = [tf.convert_to_tensor(a) for a in tf.nest.flatten(_as_arrays(shard))]
            return self._shared_opener._replace(arguments=arguments)
        if index not in self._opener_by_shard:
            self._opener_by_shard[index] = self._trace(lambda: self._read_fn(shard), [])
        return self._opener_by_shard[index]

    def batch_size(self, index: int) -> int | None:
        """Returns the batch size in shard number `index`, or `None` if no trace shows it."""
        try:
            return (self._shared_opener or self.opener(index)).batch_size
        except Exception:  # the user sees this error when the shard is run
            return None

    def read_in_client(self, index: int) -> Iterable[Any]:
        """Returns the batches of shard number `index`, for the client itself to read.

        A trace that has captured a table is for the workers, so then `read_fn` is called again.
        """
        shared = self._shared_opener
        if shared and all(each.dtype != tf.resource for each in shared.function.captured_inputs):
            handle = shared.function(tf.zeros([], tf.int64), *self.opener(index).arguments)
            return iterator_of(handle, shared.element_spec)
        shard = self._current_shard(index)
        if self._shared_opener:
            shard = tf.nest.map_structure(tf.convert_to_tensor, _as_arrays(shard))
        return self._read_fn(shard)

    def _trace_shared_opener(self) -> ShardOpener | None:
        """Traces `read_fn` with the shard as tensors, and raises if that cannot be done.

        It returns `None` if the graph does not use those tensors, because then every shard would
        read the same data.
        """
        first = _as_arrays(self._shards[0])
        specs = [tf.type_spec_from_value(array) for array in tf.nest.flatten(first)]
        for shard in self._shards:
            arrays = _as_arrays(shard)
            tf.nest.assert_same_structure(first, arrays)
            specs = list(map(_widen_spec, specs, tf.nest.flatten(arrays)))

        def read(*flat: tf.Tensor) -> Any:
            with _forbid_formatting(flat):
                return self._read_fn(tf.nest.pack_sequence_as(first, flat))

        opener = self._trace(read, specs)
        used = any(tensor.consumers() for tensor in opener.function.inputs[1 : 1 + len(specs)])
        return opener if used else None

    def _trace(self, read: Callable[..., Any], specs: list[tf.TensorSpec]) -> ShardOpener:
        """Traces a function that calls `read` with tensors of `specs`, and skips to a position."""
        element_specs, batch_sizes = [], []

        def open_shard(position: tf.Tensor, *shard: tf.Tensor) -> tf.Tensor:
            dataset = read(*shard)
            if not isinstance(dataset, tf.data.Dataset):
                raise ValueError(f"read_fn must return a tf.data.Dataset, not {dataset!r}.")
            element_specs.append(dataset.element_spec)
            batch_sizes.append(traced_batch_size(dataset))
            return iterator_handle(iter(dataset.skip(position)))

        with tf.variable_creator_scope(_refuse_variable):
            function = tf.function(open_shard).get_concrete_function(_POSITION, *specs)
        self._warned = self._warned or warn_of_python_ops(function.graph.as_graph_def())
        return ShardOpener(function, element_specs[-1], batch_size=batch_sizes[-1])


def describe_shard(shards: Sequence[Any], index: int) -> str:
    """Returns a shard's number, with its paths or a short form of its value, for an error."""
    if isinstance(shards[index], PickledShard):
        return f"shard {index} ({shards[index]})"
    leaves = [leaf for leaf in tf.nest.flatten(shards[index]) if not hasattr(leaf, "shape")]
    paths = [os.fspath(leaf) for leaf in leaves if isinstance(leaf, str | os.PathLike)]
    detail = ", ".join(paths[:3]) or (reprlib.repr(shards[index]) if leaves else "")
    return f"shard {index} ({detail})" if detail else f"shard {index}"


def _as_arrays(shard: Any) -> Any:
    """Converts a shard to numpy arrays, and keeps the tuples and dicts around them.

    It raises `TypeError` if that would change a value, as in a list that mixes integers and floats.
    """
    if isinstance(shard, PickledShard):
        return np.array(shard.pickled, object)
    if isinstance(shard, Mapping):
        return {key: _as_arrays(item) for key, item in shard.items()}
    if isinstance(shard, tuple):
        return map_tuple(_as_arrays, shard)
    if hasattr(shard, "dtype"):
        array = np.asarray(shard)
        return array.astype(object) if array.dtype.kind in "US" else array
    plain = tf.nest.map_structure(
        lambda x: os.fspath(x) if isinstance(x, os.PathLike) else x, shard
    )
    kinds = set(map(type, tf.nest.flatten(plain)))
    if kinds in ({str}, {bytes}):
        return np.array(plain, object)
    array = np.asarray(plain)
    if len(kinds) > 1 or array.dtype == object:
        raise TypeError("This shard would not be the same as a tensor.")
    return array.astype(np.float32) if kinds == {float} else array


@contextlib.contextmanager
def _forbid_formatting(tensors: Sequence[tf.Tensor]) -> Iterator[None]:
    """Makes `str` and `repr` of `tensors` raise within the block.

    TensorFlow formats a symbolic tensor as its name and shape. So `str(path)` in a `read_fn` would
    give the same wrong text for every shard, with no error. Raising makes `ShardReader` trace each
    shard with its Python value. See `test_shards_are_never_misread_as_tensors`.
    """

    def refuse(*_: object) -> NoReturn:
        raise TypeError("read_fn needs the shard's Python value.")

    kind = type(tensors[0])
    unformattable = type(
        kind.__name__, (kind,), {"__slots__": (), "__str__": refuse, "__repr__": refuse}
    )
    try:
        for tensor in tensors:
            tensor.__class__ = unformattable
        yield
    finally:
        for tensor in tensors:
            tensor.__class__ = kind


def _widen_spec(spec: tf.TensorSpec, array: np.ndarray) -> tf.TensorSpec:
    """Returns the most exact spec that fits both `spec` and `array`."""
    if tf.as_dtype(array.dtype) != spec.dtype:
        raise TypeError("The shards differ in type.")
    if spec.shape.is_compatible_with(array.shape):
        return spec
    return tf.TensorSpec(spec.shape.most_specific_compatible_shape(array.shape), spec.dtype)


def _refuse_variable(*_: Any, **__: Any) -> NoReturn:
    """Raises, as the variable creator that is in force while `read_fn` is traced."""
    raise ValueError("Creating variables in `read_fn` is not allowed.")
