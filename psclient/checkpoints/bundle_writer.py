"""`BundleWriter`: a few large data files, each written in its final place, and then their index."""

from __future__ import annotations

import contextlib
import itertools
import threading
import uuid
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from psclient.checkpoints import bundle_index, storage
from psclient.checkpoints.bundle_index import StoredTensor
from psclient.cluster.store_ops import open_file
from psclient.store.files import Extent, FileWriter
from psclient.store.saves import Reading
from psclient.store.store import command
from psclient.variables.stored.stores import Stores

FILE_BYTES = 64 << 30
"""A file of this size is followed by another. pyarrow can write at most 100 GB to one in S3."""

_COPIED_BYTES = 32 << 20


class Holder(NamedTuple):
    """One store, which has data files of its own."""

    stores: Stores
    task: int

    @property
    def device(self) -> str:
        return self.stores.device(self.task)

    def ask(self, name: str, /, *arrays: np.ndarray, **options: Any) -> list[np.ndarray]:
        return self.stores.ask(self.task, command(name, **options), *arrays)

    def check_access(self, file: str) -> None:
        """Raises `OSError` unless it can read a file, which is not empty."""
        self.ask("check", extents=[(storage.address_of(file), 0, 1)])


class DataFile:
    """One data file, which `writer` writes, or else this process. One thread uses it at a time."""

    def __init__(self, number: int, path: str, save: str, writer: Holder | None) -> None:
        self.number, self.bytes = number, 0
        self._options = {"save": save, "file": storage.address_of(path)}
        self._writer = writer
        self._own = None if writer else FileWriter(open_file, self._options["file"])

    def append(self, value: Any, checksum: int = 0) -> int:
        """Writes an array or a tensor, and returns `checksum` extended by it."""
        if self._own:
            self.bytes += (array := np.asarray(value)).nbytes
            return self._own.append(array, checksum)
        assert self._writer
        self.bytes += value.shape.num_elements() * value.dtype.size
        text, result = (
            command("append", checksum=checksum, **self._options),
            tf.TensorSpec([], "int64"),
        )
        return int(self._writer.stores.ask_by_op(self._writer.task, text, [value], result))

    def take(
        self, holder: Holder, readings: Sequence[Reading], size: int, checksum: int | None = None
    ) -> list[int]:
        """Writes `size` bytes from a store's snapshots. See that store's command `take`."""
        if not self._own:
            self.bytes += size
            (found,) = holder.ask("take", readings=readings, checksum=checksum, **self._options)
            return found.view(np.int64).tolist()
        checksums = [checksum or 0]
        for reading in readings:  # one at a time, since a ps holds each reply twice
            for array in holder.ask("take", save=self._options["save"], readings=[reading]):
                checksums.append(self.append(array, 0 if checksum is None else checksums[-1]))
        return checksums[1:]

    def close(self) -> None:
        if self._own:
            self._own.close()
        elif self._writer:
            self._writer.ask("close_file", **self._options)

    def abandon(self) -> None:
        if self._own:
            with contextlib.suppress(*storage.ERRORS):
                self._own.close()


class BundleWriter(contextlib.ExitStack):
    """The files of one bundle while they are written, which must be within a `with` block.

    Args:
        sizes: The most bytes that each store may write.
        is_direct: Whether each ps can write to `path`. If not, its data passes through here.

    Attributes:
        save: The name by which the stores know this.
        tensors: What has been written. Any thread may add to it.
    """

    def __init__(
        self, path: str, sizes: Iterable[tuple[Holder, int]], *, is_direct: bool = False
    ) -> None:
        super().__init__()
        self.path, self.save = path, uuid.uuid4().hex
        self.tensors: list[StoredTensor] = []
        self._is_direct = is_direct
        self._count = 1
        self._spare: dict[Holder | None, list[int]] = {None: [0]}
        self._files: dict[Holder | None, DataFile] = {}
        self._adopted: dict[int, str] = {}
        self._lock = threading.Lock()
        totals: dict[Holder, int] = {}
        for holder, size in sizes:
            totals[holder] = totals.get(holder, 0) + size
        for holder, size in totals.items():
            self._spare[holder] = [*range(self._count, self._count + size // FILE_BYTES + 1)]
            self._count += len(self._spare[holder])

    def file_of(self, holder: Holder | None) -> DataFile:
        """Returns the file for what a store holds, or the client's own."""
        file, spare = self._files.get(holder), self._spare[holder]
        if not file or (file.bytes >= FILE_BYTES and spare):
            if file:
                file.close()
            number = spare.pop(0)
            writes = holder and self._is_direct and holder.stores.task(holder.task).job == "ps"
            path = bundle_index.data_file(self.path, number, self._count)
            file = self._files[holder] = DataFile(
                number, path, self.save, holder if writes else None
            )
            with self._lock:
                self.callback(file.abandon)
        return file

    def adopt(self, path: str) -> int:
        """Has a finished file become a data file, and returns its number. None may be open yet."""
        assert not self._files
        self._adopted[self._count] = path
        self._count += 1
        return self._count - 1

    def add(self, tensor: StoredTensor, value: Any, holder: Holder | None = None) -> None:
        """Writes an array of numbers, or a tensor that is on the task of `holder`."""
        file = self.file_of(holder)
        offset, checksum = file.bytes, file.append(value)
        self.note(tensor, file, offset, file.bytes - offset, checksum)

    def add_array(self, key: str, array: np.ndarray) -> None:
        self.add(StoredTensor(key, tf.as_dtype(array.dtype), array.shape), array)

    def add_text(self, key: str, text: bytes) -> None:
        (data, checksum), file = bundle_index.encode_text(text), self.file_of(None)
        self.note(StoredTensor(key, tf.string, ()), file, file.bytes, len(data), checksum)
        file.append(np.frombuffer(data, np.uint8))

    def copy(self, tensors: Iterable[tuple[StoredTensor, Extent]]) -> None:
        """Copies tensors or slices of any type, each from where it lies in another bundle."""
        with storage.reader() as files:
            for tensor, (address, offset, size) in tensors:
                file = self.file_of(None)
                self.note(tensor, file, file.bytes, size, tensor.checksum)
                for start, stop in itertools.pairwise([*range(0, size, _COPIED_BYTES), size]):
                    run = np.empty(stop - start, np.uint8)
                    files.read_into(run, [(address, offset + start, len(run))])
                    file.append(run)

    def note(
        self, tensor: StoredTensor, file: DataFile, offset: int, size: int, checksum: int
    ) -> None:
        """Records where a tensor or a slice has been written."""
        place = {"file": file.number, "offset": offset, "bytes": size, "checksum": checksum}
        self.tensors.append(tensor._replace(**place))  # type: ignore[arg-type]

    def close_file(self, holder: Holder | None) -> None:
        if file := self._files.pop(holder, None):
            file.close()

    def finish(self) -> int:
        """Closes the data files, and then writes the index. Returns the bytes of all."""
        for holder in [*self._files]:
            self.close_file(holder)
        for number, path in self._adopted.items():
            storage.move(path, bundle_index.data_file(self.path, number, self._count))
        storage.write(f"{self.path}.index", index := bundle_index.encode(self.tensors, self._count))
        return len(index) + sum(each.bytes for each in self.tensors)
