"""Writing a checkpoint's files from the ps tasks, and what that shares with reading them.

A *slice* is some rows of a tensor that a checkpoint stores together. TensorFlow reads a slice whole
in order to give any of it. So a large part is written as many slices, and each is read as it lies.
"""

from __future__ import annotations

import functools
import os
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf
from absl import logging

from psclient.kinds import Trackable
from psclient.membership.membership import Membership
from psclient.rpc import tensors
from psclient.tfcompat.checkpoints import ObjectGraph, save_all_but
from psclient.tfcompat.patches import own_executor
from psclient.variables.entries import RANGE_BYTES, Entry, VariablePart, rows_spec

CLIENT_DEVICE = tensors.device_of(tensors.CLIENT)
# One op reads or writes this much at most, unless a single slice is larger.
_BATCH_BYTES = 32 << 20
_Piece = TypeVar("_Piece")
Job = tuple[str, Callable[[], object]]
"""A device, and something to do there."""

Check = Callable[[Sequence[str], Sequence[tf.Tensor]], object]
"""Is shown some keys with what is about to be written under each, and raises to stop the save."""

# TensorFlow reads a slice of these as it lies, but cannot join slices into a whole.
_UNJOINABLE = {tf.float16, tf.string, tf.uint16, tf.uint32, tf.uint64}


class StoredTensor(NamedTuple):
    """A tensor, or one slice of it, as it lies in a data file.

    Attributes:
        slice_spec: How TensorFlow describes the slice. It is empty for a whole tensor.
        rows: Its rows in the whole tensor, or `None` for a scalar or a slice that splits rows.
    """

    key: str
    slice_spec: str
    dtype: tf.DType
    bytes: int
    rows: range | None = None


class _Slice(NamedTuple):
    """A part, or some `rows` of it, and where that goes in the checkpoint."""

    part: VariablePart
    rows: range | None
    key: str
    spec: str
    first_row: int

    @property
    def bytes(self) -> int:
        whole = self.part.bytes
        return whole * len(self.rows) // len(self.part.rows) if self.rows else whole


class CheckpointFiles:
    """The files of one checkpoint while it is written in the folder `scratch`.

    Attributes:
        io_device: Where to write. By default each part is written by its own task.
        device: Where to write what belongs to no task.
        check: Sees each variable before it is written.
    """

    def __init__(self, scratch: str, io_device: str | None) -> None:
        self.io_device, self.device = io_device, io_device or CLIENT_DEVICE
        self.check: Check = lambda keys, values: None
        self._scratch = scratch
        self._prefixes: list[str] = []

    def new_prefix(self) -> str:
        """Names one more file. They are merged in the order of naming."""
        self._prefixes.append(os.path.join(self._scratch, uuid.uuid4().hex))
        return self._prefixes[-1]

    def add_all_but(
        self,
        root: Any,
        hidden: Sequence[Trackable],
        is_left_out: Callable[[Trackable], bool],
        options: tf.train.CheckpointOptions,
    ) -> ObjectGraph:
        """Has TensorFlow write the state under `root`, without some variables."""
        graph, wrote_any = save_all_but(root, hidden, is_left_out, self.new_prefix(), options)
        if not wrote_any:
            self._prefixes.pop()
        return graph

    def finish(self, path: str, constants: Mapping[str, Any]) -> None:
        """Writes each text or array under its key, and makes all the files into `path`."""
        with tf.device(self.device):
            values = [tf.constant(each) for each in constants.values()]
            save_tensors(self.device, self.new_prefix(), [*constants], [""] * len(values), values)
            tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=self._prefixes, destination_prefix=path, delete_old_dirs=False
            )


def write_entries(
    files: CheckpointFiles, entries: Mapping[str, Entry], *, read_whole: bool = False
) -> None:
    """Writes each variable under its key.

    Args:
        read_whole: Whether TensorFlow must be able to read each variable in one piece.
    """
    by_device: dict[str, list[_Slice]] = {}
    for key, entry in entries.items():
        if read_whole and entry.dtype in _UNJOINABLE and len(entry.parts) > 1:
            _write_joined(key, entry, files.new_prefix(), files.io_device or entry.parts[0].device)
            continue
        for piece in _slices(key, entry):
            by_device.setdefault(tensors.device_of(piece.part.task), []).append(piece)
    batches = [
        (files.io_device or device, batch)
        for device, slices in by_device.items()
        for batch in in_batches(slices, lambda piece: piece.bytes)
    ]
    # At every read, TensorFlow compares each slice that is out of order with all the others.
    batches.sort(key=lambda pair: max(pair[1], key=lambda piece: piece.bytes).first_row)
    run_by_device(
        (device, functools.partial(_write, batch, files.new_prefix(), device, files.check))
        for device, batch in batches
    )


def _slices(key: str, entry: Entry) -> Iterator[_Slice]:
    for part, first in zip(entry.parts, entry.first_rows, strict=True):
        if part.is_large and len(part.rows) > 1:
            for rows in part.ranges(part.rows):
                spec = rows_spec(entry.shape, shifted(rows, first))
                yield _Slice(part, rows, key, spec, first + rows.start)
        elif len(entry.parts) > 1:
            spec = rows_spec(entry.shape, range(first, first + part.shape[0]))
            yield _Slice(part, None, key, spec, first)
        else:
            yield _Slice(part, None, key, "", 0)


def _write(batch: list[_Slice], prefix: str, device: str, check: Check) -> None:
    values = [each.part.read_rows(each.rows) if each.rows else each.part.read() for each in batch]
    keys, specs = [each.key for each in batch], [each.spec for each in batch]
    check(keys, values)
    save_tensors(device, prefix, keys, specs, values)


def _write_joined(key: str, entry: Entry, prefix: str, device: str) -> None:
    """Writes a partitioned variable as one tensor, which `device` holds for a moment."""
    pieces = []
    for part in entry.parts:
        for rows in part.ranges(part.rows) if part.bytes > RANGE_BYTES else [None]:
            piece = part.read_rows(rows) if rows else part.read()  # no message may exceed 2 GiB
            with tf.device(device):
                pieces.append(tf.identity(piece))
    with tf.device(device):
        whole = tf.concat(pieces, 0)
    pieces.clear()
    save_tensors(device, prefix, [key], [""], [whole])


def save_tensors(
    device: str, prefix: str, keys: Sequence[str], specs: Sequence[str], values: Sequence[Any]
) -> None:
    """Has `device` write one file, with each of `values` under its key and slice."""
    with tf.device(device):
        tf.raw_ops.SaveV2(prefix=prefix, tensor_names=keys, shape_and_slices=specs, tensors=values)


def shifted(rows: range, by: int) -> range:
    return range(rows.start + by, rows.stop + by)


def choose_io_device(membership: Membership, file: str) -> str | None:
    """Returns `None` if each ps can read `file`, and otherwise the client's device."""
    for member in membership.of_job("ps"):
        try:
            if channel := member.channel:
                channel.run("ReadFile", [tensors.encode_strings([file.encode()], ())])
        except tf.errors.OpError:
            text = "%s cannot see %s, so checkpoints will pass through the client."
            logging.warning(text, member, os.path.dirname(file))
            return CLIENT_DEVICE
    return None


def in_batches(pieces: Iterable[_Piece], size: Callable[[_Piece], int]) -> Iterator[list[_Piece]]:
    """Yields runs of pieces that are small enough to be held in memory together."""
    batch: list[_Piece] = []
    total = 0
    for piece in pieces:
        if batch and total + size(piece) > _BATCH_BYTES:
            yield batch
            batch, total = [], 0
        batch.append(piece)
        total += size(piece)
    if batch:
        yield batch


def run_by_device(jobs: Iterable[Job]) -> None:
    """Runs the jobs of each device one after another, and the devices side by side.

    It returns, or raises the first error, only when no job is running. After an error or Ctrl-C no
    further job starts.
    """
    waiting: dict[str, list[Callable[[], object]]] = {}
    for device, job in jobs:
        waiting.setdefault(device, []).append(job)
    errors: list[BaseException] = []

    def run(own: list[Callable[[], object]]) -> None:
        try:
            with own_executor():
                for job in own:
                    if not errors:
                        job()
        except BaseException as error:
            errors.append(error)

    if (main := threading.main_thread()) is threading.current_thread() and not main.is_alive():
        run([job for own in waiting.values() for job in own])  # in `atexit`, 3.12 starts no thread
        waiting.clear()
    # Not a `ThreadPoolExecutor`, which refuses work once the main thread has ended.
    name = "psclient-checkpoint"
    threads = [threading.Thread(target=run, args=(own,), name=name) for own in waiting.values()]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    except BaseException as error:
        errors.insert(0, error)
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()
    if errors:
        raise errors[0]
