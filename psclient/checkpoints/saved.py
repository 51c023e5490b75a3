"""Opening a checkpoint, and making sure that it is whole before anything is taken from it."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from psclient.checkpoints import manifest, older_formats
from psclient.checkpoints.index_file import parse_index
from psclient.checkpoints.transfers import StoredTensor, in_batches, run_by_device
from psclient.membership.membership import Membership
from psclient.rpc.tensors import device_of
from psclient.tfcompat.checkpoints import GRAPH_KEY, bad_data_file
from psclient.tfcompat.keras.preprocessing import Encoding

_STORAGE_ERRORS = (
    tf.errors.DeadlineExceededError,
    tf.errors.PermissionDeniedError,
    tf.errors.ResourceExhaustedError,
    tf.errors.UnauthenticatedError,
    tf.errors.UnavailableError,
    tf.errors.UnknownError,
)


class DamagedCheckpoint(Exception):
    """A file of a checkpoint is missing, short or corrupt. The message names it."""


class SavedCheckpoint:
    """A checkpoint whose files are all there at full length, or else making it raises.

    Attributes:
        path: The common start of its files' names, such as "directory/ckpt-3".
        graph: TensorFlow's graph of the objects that were saved.
        rules: What its names say about its items.
        items: The objects whose state it holds.
        describes_layers: Whether it was saved with notes. If not, it says nothing about layers.
        notes: What it knows of layers, modules and optimizers besides their variables.
        progress: How far each running `fit` had got.
        saved_at: When it was saved, in seconds since 1970.
        io_device: Where its files are read, unless each ps reads them itself. `verify` sets it.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.io_device: str | None = None
        index_file = f"{path}.index"
        self._check_file(index_file, 1)
        with tf.io.gfile.GFile(index_file, "rb") as opened:
            data = opened.read()  # first, so that a failing file system is not taken for damage
        try:
            reader = tf.train.load_checkpoint(path)
            self._index = parse_index(path, data)
            if reader.get_variable_to_shape_map().keys() != self._index.entries.keys():
                raise DamagedCheckpoint(f"{index_file} is corrupt")
        except (tf.errors.OpError, RuntimeError, DecodeError, LookupError, ValueError) as error:
            if isinstance(error, _STORAGE_ERRORS):
                raise
            raise DamagedCheckpoint(f"{index_file} is short or corrupt") from None
        for file, size in self._index.file_sizes.items():
            self._check_file(file, size)
        if GRAPH_KEY not in self._index.entries:
            raise ValueError(f"{path} was not written by psclient or by tf.train.Checkpoint.")
        self.graph = TrackableObjectGraph.FromString(self.read_text(GRAPH_KEY))
        has_manifest = manifest.MANIFEST_KEY in self._index.entries
        text = self.read_text(manifest.MANIFEST_KEY) if has_manifest else None
        found, self.rules = older_formats.convert(text, self.graph.nodes, path)
        self.saved_at, self.items, self.progress = found.saved_at, found.items, found.progress
        self.describes_layers, self.notes = found.notes is not None, found.notes or []
        self._encodings: dict[str, Encoding] = {}

    def encoding_of(self, name: str) -> Encoding:
        """Returns the encoding of the preprocessing layer that was saved under this name."""
        if name not in self._encodings:
            (found,) = (n.encoding for n in self.notes if n.name.path == name and n.encoding)
            with tf.device("CPU:0"):
                arrays = [self.read(self.slices_of(k))[0].numpy() if k else None for k in found[2:]]
            self._encodings[name] = Encoding(found.kind, found.settings, *arrays)
        return self._encodings[name]

    def shape_of(self, key: str) -> tuple[int, ...]:
        return tuple(dim.size for dim in self._index.entries[key].shape.dim)

    def dtype_of(self, key: str) -> tf.DType:
        return tf.as_dtype(self._index.entries[key].dtype)

    def slices_of(self, key: str) -> list[StoredTensor]:
        """Returns the pieces in which a tensor is stored, which may be one for the whole."""
        entry, shape, dtype = self._index.entries[key], self.shape_of(key), self.dtype_of(key)
        if not entry.slices:
            return [StoredTensor(key, "", dtype, entry.size, range(shape[0]) if shape else None)]
        slices = []
        for piece in entry.slices:
            # TensorFlow saves itself a copy only if a slice is asked for in the very same words.
            texts = [f"{e.start},{e.length}" if e.HasField("length") else "-" for e in piece.extent]
            spec = " ".join([*map(str, shape), ":".join(texts)])
            sizes = [
                extent.length if extent.HasField("length") else size
                for extent, size in zip(piece.extent, shape, strict=True)
            ]
            first = piece.extent[0].start
            rows = range(first, first + sizes[0]) if tuple(sizes[1:]) == shape[1:] else None
            slices.append(StoredTensor(key, spec, dtype, math.prod(sizes) * dtype.size, rows))
        return slices

    def read_text(self, key: str) -> bytes:
        """Returns a tensor that is one string."""
        with tf.device("CPU:0"):
            return self.read([StoredTensor(key, "", tf.string, 0)])[0].numpy()

    def verify(self, membership: Membership, io_device: str | None) -> None:
        """Reads all its data, a little at a time, and so checks every checksum."""
        self.io_device = io_device
        on_ps = [device_of(member.task) for member in membership.of_job("ps")]
        stored = (piece for key in self._index.entries for piece in self.slices_of(key))
        batches = in_batches(stored, lambda tensor: tensor.bytes)

        def read(device: str, batch: list[StoredTensor]) -> None:
            with tf.device(device):
                self.read(batch)

        pairs = zip(itertools.cycle([io_device] if io_device else on_ps), batches)
        run_by_device((device, functools.partial(read, device, batch)) for device, batch in pairs)

    def read(self, batch: list[StoredTensor]) -> Any:
        """Returns some tensors or slices, which are read on the current device."""
        keys, specs, dtypes, *_ = zip(*batch, strict=True)
        try:
            return tf.raw_ops.RestoreV2(
                prefix=self.path, tensor_names=keys, shape_and_slices=specs, dtypes=dtypes
            )
        except (tf.errors.DataLossError, tf.errors.OutOfRangeError) as error:
            files, number = list(self._index.file_sizes), bad_data_file(error)
            if number is None and len(batch) == 1:
                number = self._index.entries[keys[0]].shard_id
            name = f"{self.path}.data-*" if number is None else files[number]
            raise DamagedCheckpoint(f"{name} is corrupt") from None

    @staticmethod
    def _check_file(file: str, least_size: int) -> None:
        try:
            size = tf.io.gfile.stat(file).length
        except tf.errors.NotFoundError:
            raise DamagedCheckpoint(f"{file} is missing") from None
        if size < least_size:
            raise DamagedCheckpoint(f"{file} is short, with {size:,} bytes")
