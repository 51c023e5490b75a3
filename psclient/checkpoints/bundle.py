"""`Bundle`: the tensors in one set of files, and who reads them."""

from __future__ import annotations

import bisect
import functools
import math
import os
import tempfile
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from psclient.checkpoints import bundle_index, storage
from psclient.checkpoints.bundle_index import StoredTensor
from psclient.checkpoints.bundle_writer import BundleWriter
from psclient.store.files import Extent
from psclient.store.pieces import SavedArray
from psclient.store.specs import DTYPES

_UNSUMMED = tf.string, tf.variant  # whose checksums are not those of their bytes


class DamagedCheckpoint(Exception):
    """A file of a checkpoint is missing, short or corrupt. The message names it."""


class Bundle:
    """An index whose data files are all there at full length, or else making it raises.

    Attributes:
        path: The common start of its files' names.
        tensors: The slices of each tensor, in order. There may be one for the whole.
        bytes: The size of all its files.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        _check_file(index := f"{path}.index", 1)
        data = storage.read(index)
        try:
            self.tensors, self._file_count = bundle_index.decode(data)
        except (DecodeError, LookupError, TypeError, ValueError):
            raise DamagedCheckpoint(f"{index} is short or corrupt") from None
        sizes: dict[int, int] = {}
        for each in self.slices():
            sizes[each.file] = max(sizes.get(each.file, 0), each.offset + each.bytes)
        for number, size in sorted(sizes.items()):
            if size:
                _check_file(self.file(number), size)
        self.bytes = len(data) + sum(sizes.values())
        self._rows: dict[str, list[range]] = {}
        self._copies: dict[frozenset[str], tempfile.TemporaryDirectory[str]] = {}

    def slices(self) -> list[StoredTensor]:
        return [each for slices in self.tensors.values() for each in slices]

    def file(self, number: int) -> str:
        return bundle_index.data_file(self.path, number, self._file_count)

    def extent_of(self, stored: StoredTensor) -> Extent:
        return storage.address_of(self.file(stored.file)), stored.offset, stored.bytes

    def has_rows(self, key: str) -> bool:
        """Returns whether a tensor is of numbers, and is stored so that any rows can be read."""
        first = self.tensors[key][0]
        return first.dtype.name in DTYPES and (not first.spans or bool(self._rows_of(key)))

    def array_of(self, key: str, rows: range) -> SavedArray:
        """Returns where some rows of a tensor lie."""
        slices, spans, extents = self.tensors[key], self._rows_of(key), []
        width = math.prod(slices[0].shape[1:])
        row_bytes = width * slices[0].dtype.size
        first = max(0, bisect.bisect_right(spans, rows.start, key=lambda span: span.start) - 1)
        for number in range(first, bisect.bisect_left(spans, rows.stop, key=lambda s: s.start)):
            span, (address, offset, _) = spans[number], self.extent_of(slices[number])
            start, stop = max(span.start, rows.start), min(span.stop, rows.stop)
            if size := max(0, stop - start) * row_bytes:
                extents.append((address, offset + (start - span.start) * row_bytes, size))
        return SavedArray(slices[0].dtype.name, width, extents)

    def read_whole(self, key: str) -> np.ndarray:
        """Returns a tensor, which this process reads."""
        whole = self.tensors[key][0]._replace(spans=None)
        if not self.has_rows(key):
            with tf.device("CPU:0"):
                return self.restore([whole])[0].numpy()
        count = whole.shape[0] if whole.shape else 1
        with storage.reader() as files:
            return self.array_of(key, range(count)).read(count, files).reshape(whole.shape)

    def read_text(self, key: str) -> bytes:
        """Returns a tensor that is one string."""
        (stored,) = self.tensors[key]
        with storage.reader() as files:
            files.read_into(data := np.empty(stored.bytes, np.uint8), [self.extent_of(stored)])
        try:
            return bundle_index.decode_text(data.tobytes(), stored.checksum)
        except ValueError:
            raise self.corrupt(stored) from None

    def restore(self, batch: Sequence[StoredTensor]) -> Any:
        """Has TensorFlow read some tensors or slices, on the current device if it can."""
        keys = [each.key for each in batch]
        path = self.for_tensorflow(keys)
        read = functools.partial(
            tf.raw_ops.RestoreV2,
            prefix=path,
            tensor_names=keys,
            shape_and_slices=[each.slice_spec for each in batch],
            dtypes=[each.dtype for each in batch],
        )
        try:
            if path == self.path:
                return read()
            with tf.device(None), tf.device("CPU:0"):
                return read()
        except (tf.errors.DataLossError, tf.errors.OutOfRangeError):
            for each in batch if batch[1:] else ():  # to find which file it is
                self.restore([each])
            raise self.corrupt(batch[0]) from None

    def for_tensorflow(self, keys: Iterable[str]) -> str:
        """Returns a path from which TensorFlow reads some tensors, which may be a local copy."""
        if storage.tensorflow_reads(self.path):
            return self.path
        if (wanted := frozenset(keys)) not in self._copies:
            folder = tempfile.TemporaryDirectory(prefix="psclient-")
            with BundleWriter(os.path.join(folder.name, "copy"), ()) as copy:
                own = [each for key in wanted for each in self.tensors[key]]
                own.sort(key=self.extent_of)
                copy.copy((each, self.extent_of(each)) for each in own)
                copy.finish()
            self._copies[wanted] = folder
        return os.path.join(self._copies[wanted].name, "copy")

    def corrupt(self, stored: StoredTensor) -> DamagedCheckpoint:
        return DamagedCheckpoint(f"{self.file(stored.file)} is corrupt")

    def _rows_of(self, key: str) -> list[range]:
        """Returns the rows of each slice, or none if a user's own way of sharding splits rows."""
        if key not in self._rows:
            found = [each.rows if each.shape else range(1) for each in self.tensors[key]]
            self._rows[key] = [] if None in found else found  # type: ignore[assignment]
        return self._rows[key]


def has_plain_checksum(stored: StoredTensor) -> bool:
    return stored.dtype not in _UNSUMMED


def _check_file(file: str, least_size: int) -> None:
    if not (status := storage.status_of(file)):
        raise DamagedCheckpoint(f"{file} is missing")
    if status.bytes < least_size:
        raise DamagedCheckpoint(f"{file} is short, with {status.bytes:,} bytes")
