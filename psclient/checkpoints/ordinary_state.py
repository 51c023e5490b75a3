"""Writing what is not in the store: ordinary variables, and whatever TensorFlow saves itself.

Nothing keeps their old values, so they are written while training pauses, a few tens of MB at a
time. These are plain ops. `tf.train.Checkpoint` would trace a new function for every save, and
servers never free all that a function took.

TensorFlow's op writes a bundle of its own, in a scratch folder. A large data file of that is then
renamed, and a small one is copied. An object store renames nothing, so there a ps with the store
appends its variables to its own data file, and all else passes through the client. With
Keras 3, all such state is the client's own. Its memory is then the scratch folder, so that the
pause never waits for a disk that an earlier save is keeping busy.
"""

from __future__ import annotations

import functools
import math
import os
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from psclient import paths
from psclient.checkpoints import storage
from psclient.checkpoints.bundle import Bundle
from psclient.checkpoints.bundle_index import StoredTensor
from psclient.checkpoints.bundle_writer import BundleWriter, Holder
from psclient.checkpoints.transfers import (
    THROUGH_CLIENT,
    Job,
    Route,
    client_device,
    in_batches,
    run_by_device,
    shifted,
)
from psclient.kinds import Trackable
from psclient.rpc import tensors
from psclient.store.specs import DTYPES
from psclient.tfcompat.checkpoints import ObjectGraph, is_mutable_table, save_all_but
from psclient.variables.entries import RANGE_BYTES, Entry, VariablePart
from psclient.variables.registry import variable_registry
from psclient.variables.stored.stores import cluster_stores

UNJOINABLE = {tf.float16, tf.string, tf.uint16, tf.uint32, tf.uint64}
"""TensorFlow reads a slice of these types as it lies, but cannot join slices into a whole."""

_SMALL_BYTES = 1 << 20
_IN_MEMORY_BYTES = 4 << 20

Check = Callable[[Sequence[str], Sequence[tf.Tensor]], object]
"""Is shown some keys with what is about to be written under each, and raises to stop the save."""


class _Slice(NamedTuple):
    """A part, or some `rows` of it, and what that is in the checkpoint."""

    part: VariablePart
    rows: range | None
    tensor: StoredTensor

    @property
    def bytes(self) -> int:
        whole = self.part.bytes
        return whole * len(self.rows) // len(self.part.rows) if self.rows else whole

    def read(self) -> tf.Tensor:
        return self.part.read_rows(self.rows) if self.rows else self.part.read()


class OrdinaryState:
    """The ordinary state of one checkpoint, on its way into `files`.

    Args:
        scratch: A folder beside the checkpoint.
        entries: The ordinary variables, by key.
        objects: All that is saved.
        read_whole: Whether TensorFlow must be able to read each of those in one piece.

    Attributes:
        sizes: How much each store will append to its data file.
    """

    def __init__(
        self,
        scratch: str,
        route: Route,
        options: tf.train.CheckpointOptions,
        entries: Mapping[str, Entry],
        objects: Iterable[Trackable],
        *,
        read_whole: bool = False,
    ) -> None:
        self._options, self._entries, self._read_whole = options, entries, read_whole
        by_tensorflow = route.is_direct and not route.has_store
        self._appends = paths.is_url(scratch) and not by_tensorflow and not read_whole
        self._own_scratch = ""
        if not options.experimental_sharding_callback and _is_little(entries.values(), objects):
            self._own_scratch, self._appends = f"ram://psclient-save-{uuid.uuid4().hex}", False
            storage.make_folder(self._own_scratch)
        elif self._appends:
            self._own_scratch = tempfile.mkdtemp(prefix="psclient-")
        self._scratch = self._own_scratch or scratch
        self._scratch_route = THROUGH_CLIENT if self._own_scratch else route
        self._prefixes: list[str] = []
        self._small: list[tuple[StoredTensor, Bundle]] = []
        parts = [
            part for entry in entries.values() for part in entry.parts if self._is_appended(part)
        ]
        self.sizes = [(_holder_of(part), part.bytes) for part in parts]

    def close(self) -> None:
        if self._own_scratch:
            storage.delete_folder(self._own_scratch)

    def write_objects(
        self,
        root: Any,
        hidden: Sequence[Trackable],
        is_left_out: Callable[[Trackable], bool],
    ) -> ObjectGraph:
        """Has TensorFlow write the state under `root`, without some variables."""
        options = self._scratch_route.applied_to(self._options)
        graph, wrote_any = save_all_but(root, hidden, is_left_out, self._new_prefix(), options)
        if not wrote_any:
            self._prefixes.pop()
        return graph

    def write_arrays(self, arrays: Mapping[str, Any]) -> None:
        """Writes some arrays of the client's, which may be of strings."""
        if arrays:
            wholes = [StoredTensor(key, tf.string, ()) for key in arrays]
            with tf.device(device := self._scratch_route.io_device or client_device()):
                _save(device, self._new_prefix(), wholes, [*map(tf.constant, arrays.values())])

    def write_variables(self, files: BundleWriter, check: Check) -> None:
        io_device, jobs = self._scratch_route.io_device, list[Job]()
        by_device: dict[str, list[_Slice]] = {}
        for key, entry in self._entries.items():
            if self._read_whole and entry.dtype in UNJOINABLE and len(entry.parts) > 1:
                _write_joined(key, entry, self._new_prefix(), io_device or entry.parts[0].device)
                continue
            for piece in _slices(key, entry):
                device = tensors.device_of(piece.part.task)
                if self._is_appended(piece.part):
                    jobs.append((device, functools.partial(_append, piece, files, check)))
                else:
                    by_device.setdefault(device, []).append(piece)
        for device, slices in by_device.items():
            for batch in in_batches(slices, lambda piece: piece.bytes):
                place = io_device or device, self._new_prefix()
                jobs.append((place[0], functools.partial(_write, batch, *place, check)))
        run_by_device(jobs)

    def gather(self, files: BundleWriter) -> list[StoredTensor]:
        """Has `files` adopt TensorFlow's large data files. Returns what `copy_small` will add."""
        for bundle in map(Bundle, self._prefixes):
            by_file: dict[int, list[StoredTensor]] = {}
            for each in bundle.slices():
                by_file.setdefault(each.file, []).append(each)
            for number, own in by_file.items():
                if self._own_scratch or sum(each.bytes for each in own) <= _SMALL_BYTES:
                    self._small += [(each, bundle) for each in own]
                else:
                    adopted = files.adopt(bundle.file(number))
                    files.tensors += [each._replace(file=adopted) for each in own]
        return [each for each, _ in self._small]

    def copy_small(self, files: BundleWriter) -> None:
        files.copy((each, bundle.extent_of(each)) for each, bundle in self._small)

    def _is_appended(self, part: VariablePart) -> bool:
        is_plain = part.task.job == "ps" and part.dtype.name in DTYPES
        return self._appends and is_plain and part.bytes > 0

    def _new_prefix(self) -> str:
        self._prefixes.append(os.path.join(self._scratch, uuid.uuid4().hex))
        return self._prefixes[-1]


def _is_little(entries: Collection[Entry], objects: Iterable[Trackable]) -> bool:
    """Returns whether some variables are small, and neither they nor a lookup table is on a ps."""
    parts = [*map(variable_registry().part_of, filter(is_mutable_table, objects))]
    parts += [part for entry in entries for part in entry.parts]
    sizes = [entry.bytes if entry.shape.is_fully_defined() else math.inf for entry in entries]
    return sum(sizes) <= _IN_MEMORY_BYTES and all(each.task.job != "ps" for each in parts)


def _holder_of(part: VariablePart) -> Holder:
    return Holder(cluster_stores(), part.task.index)


def _slices(key: str, entry: Entry) -> Iterator[_Slice]:
    whole = StoredTensor(key, entry.dtype, tuple(entry.shape) if entry.bytes else ())
    for part, first in zip(entry.parts, entry.first_rows, strict=True):
        if part.is_large and len(part.rows) > 1:
            for rows in part.ranges(part.rows):
                yield _Slice(part, rows, whole.with_rows(shifted(rows, first)))
        elif len(entry.parts) > 1:
            whole = whole._replace(shape=tuple(entry.shape))
            yield _Slice(part, None, whole.with_rows(range(first, first + part.shape[0])))
        else:
            yield _Slice(part, None, whole)


def _append(piece: _Slice, files: BundleWriter, check: Check) -> None:
    check([piece.tensor.key], [value := piece.read()])
    files.add(piece.tensor, value, _holder_of(piece.part))


def _write(batch: list[_Slice], device: str, prefix: str, check: Check) -> None:
    values = [each.read() for each in batch]
    check([each.tensor.key for each in batch], values)
    _save(device, prefix, [each.tensor for each in batch], values)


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
    _save(device, prefix, [StoredTensor(key, entry.dtype, ())], [whole])


def _save(device: str, prefix: str, saved: Sequence[StoredTensor], values: Sequence[Any]) -> None:
    """Has `device` write one bundle, with each of `values` under its key and slice."""
    keys, specs = [each.key for each in saved], [each.slice_spec for each in saved]
    with tf.device(device):
        tf.raw_ops.SaveV2(prefix=prefix, tensor_names=keys, shape_and_slices=specs, tensors=values)
