"""Reading one pass over some data in the client, in a way that can step back."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from psclient.kinds import Structure

_TENSOR_BYTES = 512
_BATCHES_PER_SIZE = 16  # measuring a batch of strings takes milliseconds
_DIGESTS = 16  # of a pass's first batches, which show whether it comes in the same order again


class PassReader:
    """An iterator over the batches of one pass, which can give the latest ones again.

    Args:
        room: How many bytes of batches to keep. With `None` it makes no digests either.
        unpack: Returns what the digest of a batch is made from.

    Attributes:
        passes: How many passes came before this one.
        offset: The number of the next batch.
        needed_from: No batch before this number is kept. Any thread may set it.
        digests: A checksum of each of the first few batches.
        length: How many batches there are, once the end has been met.
    """

    def __init__(
        self,
        batches: Iterator[Any],
        passes: int,
        room: int | None,
        unpack: Callable[[Any], Structure] = lambda batch: batch,
    ) -> None:
        self.passes = passes
        self.offset = self.needed_from = 0
        self.digests: list[int] = []
        self.length: int | None = None
        self._batches: Iterator[Any] | None = batches  # until it fails
        self._room, self._unpack = room, unpack
        self._kept: dict[int, tuple[Any, int]] = {}  # each batch and its bytes, the oldest first
        self._kept_bytes = self._batch_bytes = 0
        self._count = 0  # of the batches that have been read

    @classmethod
    def ended(cls, passes: int, length: int) -> PassReader:
        """Returns a reader that is at the end of a pass."""
        reader = cls(iter(()), passes, None)
        reader.offset = reader.length = reader._count = length
        return reader

    def __iter__(self) -> PassReader:
        return self

    def __next__(self) -> Any:
        if self.offset == self.length:
            raise StopIteration
        batch = self._kept[self.offset][0] if self.offset < self._count else self._read()
        self.offset += 1
        return batch

    def step_back(self, offset: int) -> bool:
        """Goes back to an earlier batch, if all from there on are kept. Returns whether it did."""
        if self._batches is None or not (offset in self._kept or offset == self._count):
            return False
        self.offset = offset
        return True

    def follow(self, digests: list[int], offset: int) -> bool:
        """Skips to `offset` if the pass begins as `digests` say, and returns whether it did.

        If it does not, this steps back to the start if it can.
        """
        for number, digest in enumerate(digests if self._room else digests[:offset]):
            if next(self, None) is None or self.digests[number] != digest:
                self.step_back(0)
                return False
        self.needed_from = offset
        while self.offset < offset and next(self, None) is not None:
            pass
        return self.offset == offset or self.step_back(offset)

    def _read(self) -> Any:
        batches, self._batches = self._batches, None  # an error may have cost it a batch
        assert batches is not None
        batch, self._batches = next(batches, None), batches
        if batch is None:
            self.length = self._count
            raise StopIteration
        if self._room is not None and self._count < _DIGESTS:
            columns = _tensors_of(self._unpack(batch))
            texts = (tf.io.serialize_tensor(tensor).numpy() for tensor in columns)
            self.digests.append(zlib.crc32(b"".join(texts)))
        if self._room:
            self._keep(batch, self._room)
        self._count += 1
        return batch

    def _keep(self, batch: Structure, room: int) -> None:
        if self._count % _BATCHES_PER_SIZE == 0:
            self._batch_bytes = sum(map(_bytes_of, _tensors_of(batch)))
        size = self._batch_bytes
        self._kept[self._count], self._kept_bytes = (batch, size), self._kept_bytes + size
        oldest = self._count + 1 - len(self._kept)
        while self._kept and (oldest < self.needed_from or self._kept_bytes > room):
            self._kept_bytes -= self._kept.pop(oldest)[1]
            oldest += 1


def _tensors_of(batch: Structure) -> list[tf.Tensor]:
    return [each for each in tf.nest.flatten(batch, expand_composites=True) if each is not None]


def _bytes_of(tensor: tf.Tensor) -> int:
    """Returns about how much memory a tensor takes, with its Python object."""
    array = tensor.numpy() if tensor.dtype == tf.string else None
    texts = 0 if array is None else sum(map(len, np.asarray(array, object).flat))
    return _TENSOR_BYTES + tensor.shape.num_elements() * tensor.dtype.size + texts
