"""`PartFiles`: the client's record of the files that workers have written, and its requests."""

from __future__ import annotations

import functools
import json
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from psclient.checkpoints import storage
from psclient.data.epochs.epoch_runner import EpochRunner
from psclient.data.readers.python_source import PickledShard, python_read_fn
from psclient.data.sharded import ShardedDataset, dataset_internals
from psclient.data.writers import held_rows
from psclient.rpc import tensors
from psclient.rpc.channel import EagerChannel
from psclient.tfcompat.data.datasets import iterator_handle

Names = tuple[bytes, bytes]
"""What a worker knows a part by: the name of its keeper, and its own."""


class WrittenFile(NamedTuple):
    """A file that counts, with the columns in which it has bytes that are not text."""

    path: str
    rows: int
    binary: list[str]


class PartFiles:
    """The files of one output folder. The thread of each worker uses it for that worker's parts.

    Args:
        folder: Names the folder in errors.
        scratch: Where the files are written.

    Attributes:
        written: The files that count, by keys that sort as their rows do.
    """

    def __init__(self, folder: str, scratch: str) -> None:
        self.written: dict[tuple[int, ...], WrittenFile] = {}
        self._folder, self._scratch = folder, scratch
        self._keepers: dict[EagerChannel, tuple[bytes, Any]] = {}  # each with its iterator
        self._types = ""  # of the columns
        self._open_keeper = _trace_keeper_opener()

    def begin(self, channel: EagerChannel) -> Names:
        """Returns the names of a new part. The first on a worker checks that it sees the folder."""
        if channel not in self._keepers:
            name = _new_name()
            operand = tensors.encode_strings([PickledShard(name).pickled], ())
            self._keepers[channel] = (
                name,
                channel.run_and_keep(self._open_keeper, [operand], tf.resource),
            )
            if not storage.is_there(self.write(channel, (name, name), 0).path):
                raise self._cannot_write(channel, "what it writes is not there for the client")
        return self._keepers[channel][0], _new_name()

    def write(self, channel: EagerChannel, part: Names, batches: int) -> WrittenFile:
        """Has a worker write the first so many batches of a part, and free it."""
        path = self._path(_new_name().decode())
        address = tensors.encode_strings([storage.address_of(path).encode()], ())
        operands = [tensors.encode_strings(part, (2,)), tensors.encode_int(batches), address]
        types = {"Tin": [tf.string, tf.int64, tf.string], "Tout": [tf.string]}
        (answer,) = channel.run("PyFunc", operands, None, token=held_rows.WRITE, **types)
        problem, types, rows, binary = json.loads(tensors.decode_array(answer))
        if problem:
            raise self._cannot_write(channel, problem)
        self._types = self._types or types
        if batches and types != self._types:
            raise ValueError(f"Some shards give the columns {self._types}, and others {types}.")
        return WrittenFile(path, rows, binary)

    def with_one_schema(self, epochs: EpochRunner) -> list[str]:
        """Returns the files in order. If some have bytes where others have text, all get bytes."""
        files = [self.written[key] for key in sorted(self.written)]
        binary, paths = {name for file in files for name in file.binary}, [f.path for f in files]
        if odd := [index for index, file in enumerate(files) if {*file.binary} != binary]:
            *addresses, copy = map(storage.address_of, [*paths, self._path(held_rows.ANY_NAME)])
            rewrite = functools.partial(held_rows.rewrite, binary, addresses, copy)
            copies = ShardedDataset.from_generator(odd, rewrite, tf.TensorSpec([], tf.string))
            words = [*epochs.values_in_order(tf.identity, dataset_internals(copies), None)]
            for index, word in zip(odd, words, strict=True):
                paths[index] = self._path(word.fetch().decode())
        return paths

    def close(self) -> None:
        """Frees all that the workers hold. No call may be running. It can be used again."""
        while self._keepers:
            channel, (_, iterator) = self._keepers.popitem()
            channel.release(iterator)

    def _path(self, word: str) -> str:
        return f"{self._scratch}/{word}.parquet"

    def _cannot_write(self, channel: EagerChannel, problem: str) -> OSError:
        return OSError(
            f"{channel} cannot write to {self._folder}: {problem}. The client and every worker "
            "need that folder, on a disk that they share or in an object store."
        )


def _new_name() -> bytes:
    return uuid.uuid4().hex.encode()


def _trace_keeper_opener() -> Callable[..., Any]:
    """Returns a function that takes a pickled name, and returns that keeper's iterator."""
    read = python_read_fn(held_rows.keeper, [tf.bool])

    @tf.function(autograph=False)
    def open_keeper(name: tf.Tensor) -> tf.Tensor:
        iterator = iter(read(name))
        with tf.control_dependencies(next(iterator)):
            return tf.identity(iterator_handle(iterator))

    return open_keeper.get_concrete_function(tf.TensorSpec([], tf.string))
