"""Opening a checkpoint, and making sure that it is whole before anything is taken from it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from psclient.checkpoints import manifest, older_formats, storage
from psclient.checkpoints.bundle import Bundle, DamagedCheckpoint, has_plain_checksum
from psclient.checkpoints.bundle_index import StoredTensor
from psclient.checkpoints.bundle_writer import Holder
from psclient.checkpoints.tables import SavedTable
from psclient.checkpoints.transfers import THROUGH_CLIENT, Job, Route, in_batches, run_by_device
from psclient.tfcompat.checkpoints import GRAPH_KEY
from psclient.tfcompat.keras.preprocessing import Encoding

_COPIED_BYTES = 1 << 20  # of a variable that TensorFlow gets a local copy of, to restore it later


class SavedCheckpoint:
    """A checkpoint whose files are all there at full length, or else making it raises.

    It is a full checkpoint, or the increment after `earlier`. Both show all of the state alike.

    Attributes:
        path: The common start of its files' names, such as "directory/ckpt-3".
        chain: The bundle of its full checkpoint, and of each increment up to its own.
        graph: TensorFlow's graph of the objects that were saved.
        rules: What its names say about its items.
        items: The objects whose state it holds.
        tables: The tables that it has records of, by the key of each column and of the entries.
        describes_layers: Whether it was saved with notes. If not, it says nothing about layers.
        notes: What it knows of layers, modules and optimizers besides their variables.
        progress: How far each running `fit` had got.
        saved_at: When it was saved, in seconds since 1970.
        digest: As the manifest has it.
        is_last: Whether nothing in its directory comes after it, so that an increment may.
        route: Who reads its files. `verify` sets it.
    """

    def __init__(self, path: str, earlier: SavedCheckpoint | None = None) -> None:
        self.saved_at: float
        self.path, self.route, self.is_last = path, THROUGH_CLIENT, False
        self._bundle = bundle = Bundle(path)
        self.chain: list[Bundle] = [*(earlier.chain if earlier else ()), bundle]
        if GRAPH_KEY not in bundle.tensors:
            raise ValueError(f"{path} was not written by psclient or by tf.train.Checkpoint.")
        self.graph = TrackableObjectGraph.FromString(bundle.read_text(GRAPH_KEY))
        has_manifest = manifest.MANIFEST_KEY in bundle.tensors
        text = bundle.read_text(manifest.MANIFEST_KEY) if has_manifest else None
        found, self.rules = older_formats.convert(text, self.graph.nodes, path)
        if found.follows != (earlier and earlier.saved_at):
            raise DamagedCheckpoint(f"the checkpoint that {path} follows is missing")
        self.saved_at, self.items, self.progress = found.saved_at, found.items, found.progress
        self.describes_layers, self.notes = found.notes is not None, found.notes or []
        self.digest = found.digest
        self.tables: dict[str, SavedTable] = {}
        for record in found.tables:
            before = earlier.tables[record.earlier[0] or ""] if earlier and record.earlier else None
            keys = filter(None, [*record.keys, record.entries])
            self.tables.update(dict.fromkeys(keys, SavedTable(bundle, record, before)))
        self._inherited = {key: earlier.bundle_of(key) for key in found.inherited if earlier}
        self._encodings: dict[str, Encoding] = {}

    @property
    def full_path(self) -> str:
        return self.chain[0].path

    def bundle_of(self, key: str) -> Bundle:
        return self._inherited.get(key, self._bundle)

    def encoding_of(self, name: str) -> Encoding:
        """Returns the encoding of the preprocessing layer that was saved under this name."""
        if name not in self._encodings:
            (found,) = (n.encoding for n in self.notes if n.name.path == name and n.encoding)
            arrays = [self.read_whole(key) if key else None for key in found[2:]]
            self._encodings[name] = Encoding(found.kind, found.settings, *arrays)
        return self._encodings[name]

    def has_changes(self, key: str) -> bool:
        """Returns whether a tensor is spread over several checkpoints of the chain."""
        return key in self.tables and self.tables[key].has_changes

    def whole_of(self, key: str) -> StoredTensor:
        if self.has_changes(key):
            return self.tables[key].whole_of(key)
        return StoredTensor(*self.slices_of(key)[0][:3])

    def shape_of(self, key: str) -> tuple[int, ...]:
        return self.whole_of(key).shape

    def dtype_of(self, key: str) -> tf.DType:
        return self.whole_of(key).dtype

    def slices_of(self, key: str) -> list[StoredTensor]:
        """Returns how a tensor with no changes is stored, which may be as one whole."""
        return self.bundle_of(key).tensors[key]

    def table_of(self, key: str, entries: str | None = None) -> SavedTable | None:
        """Returns the table that a tensor is a column of, unless only TensorFlow can read that."""
        if key in self.tables or not self.bundle_of(key).has_rows(key):
            return self.tables.get(key)
        return SavedTable.of_tensors(self.bundle_of(key), [key], entries)

    def read_text(self, key: str) -> bytes:
        return self.bundle_of(key).read_text(key)

    def read_whole(self, key: str) -> np.ndarray:
        return self.bundle_of(key).read_whole(key)

    def is_for_tensorflow(self, key: str) -> bool:
        """Returns whether TensorFlow finds a tensor at `for_tensorflow`."""
        if key not in self._bundle.tensors:
            return False
        is_small = sum(each.bytes for each in self.slices_of(key)) <= _COPIED_BYTES
        is_variable = key.endswith(f"/{manifest.VARIABLE_VALUE}")
        return storage.tensorflow_reads(self.path) or is_small or not is_variable

    def for_tensorflow(
        self, options: tf.train.CheckpointOptions
    ) -> tuple[str, tf.train.CheckpointOptions]:
        """Returns the path and the options with which TensorFlow restores objects from it."""
        own = [key for key in self._bundle.tensors if not key.startswith(manifest.OWN_KEYS)]
        path = self._bundle.for_tensorflow(filter(self.is_for_tensorflow, own))
        return path, options if path == self.path else THROUGH_CLIENT.applied_to(options)

    def verify(self, route: Route) -> None:
        """Reads all its own data, a little at a time, and so checks every checksum."""
        self.route, bundle = route, self._bundle
        texts = GRAPH_KEY, manifest.MANIFEST_KEY
        slices = [each for each in bundle.slices() if each.key not in texts and each.bytes]
        slices.sort(key=lambda each: (each.file, each.offset))
        by_ps = route.is_direct and not route.has_store  # of which only TensorFlow's ops can read
        plain = [each for each in slices if has_plain_checksum(each) and not by_ps]
        others = [each for each in slices if not has_plain_checksum(each) or by_ps]
        readers = itertools.cycle(route.readers)
        jobs: list[Job] = []
        for check, own in (self._check_bytes, plain), (self._check_by_tensorflow, others):
            for batch in in_batches(own, lambda each: each.bytes):
                device, holder = next(readers)
                jobs.append((device, functools.partial(check, device, holder, batch)))
        run_by_device(jobs)

    def _check_bytes(self, _: str, holder: Holder | None, batch: Sequence[StoredTensor]) -> None:
        extents = [*map(self._bundle.extent_of, batch)]
        if holder:
            found = holder.ask("check", extents=extents)[0].view(np.int64).tolist()
        else:
            with storage.reader() as files:
                found = [*map(files.checksum_of, extents)]
        for stored, checksum in zip(batch, found, strict=True):
            if checksum != stored.checksum:
                raise self._bundle.corrupt(stored)

    def _check_by_tensorflow(self, device: str, _: object, batch: Sequence[StoredTensor]) -> None:
        with tf.device(device):
            self._bundle.restore(batch)
