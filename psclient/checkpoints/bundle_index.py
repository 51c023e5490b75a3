"""The index of a *bundle*, which is TensorFlow's format for the tensors of one checkpoint.

A bundle is an index and some data files, which hold the bytes of each tensor with nothing between.
A large tensor is stored as *slices*. The index is an uncompressed LevelDB table. Its first key is
empty and has a header. Each tensor and each slice has a key and a `BundleEntryProto`.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf
from tensorflow.core.protobuf.tensor_bundle_pb2 import BundleEntryProto, BundleHeaderProto

from psclient.rpc.protobuf import read_varint, varint
from psclient.store.files import extend_checksum

_FOOTER_BYTES = 48
_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_BLOCK_BYTES = 16 << 10
_MASK_DELTA = 0xA282EAD8
_ALL = 0, -1  # the span of a whole axis

Spans = tuple[tuple[int, int], ...]
"""The start and the length of a slice along each axis."""


class StoredTensor(NamedTuple):
    """A tensor, or one slice of it, as it lies in a data file.

    Attributes:
        shape: That of the whole tensor.
        spans: Those of a slice, or `None` for a whole tensor.
        file: The number of its data file.
    """

    key: str
    dtype: tf.DType
    shape: tuple[int, ...]
    spans: Spans | None = None
    file: int = 0
    offset: int = 0
    bytes: int = 0
    checksum: int = 0

    @property
    def own_shape(self) -> tuple[int, ...]:
        pairs = zip(self.spans or itertools.repeat(_ALL), self.shape, strict=False)
        return tuple(size if length < 0 else length for (_, length), size in pairs)

    @property
    def rows(self) -> range | None:
        """Its rows in the whole tensor, or `None` for a scalar or a slice that splits rows."""
        shape, first = self.own_shape, self.spans[0][0] if self.spans else 0
        return range(first, first + shape[0]) if shape and shape[1:] == self.shape[1:] else None

    @property
    def slice_spec(self) -> str:
        """TensorFlow saves itself a copy only if a slice is asked for in these very words."""
        texts = ("-" if length < 0 else f"{start},{length}" for start, length in self.spans or ())
        return " ".join([*map(str, self.shape), ":".join(texts)]) if self.spans else ""

    def with_rows(self, rows: range) -> StoredTensor:
        """Returns a slice of the same tensor, or the whole if that has no other rows."""
        is_whole = len(rows) == (self.shape[0] if self.shape else 1)
        spans = (rows.start, len(rows)), *[_ALL] * (len(self.shape) - 1)
        return self._replace(spans=None if is_whole else spans)


def data_file(path: str, number: int, count: int) -> str:
    return f"{path}.data-{number:05}-of-{count:05}"


def encode(tensors: Iterable[StoredTensor], file_count: int) -> bytes:
    """Returns the index of some tensors and slices."""
    entries: dict[bytes, BundleEntryProto] = {}
    # At every read, TensorFlow compares each slice that is out of order with all the others.
    for each in sorted(tensors, key=lambda each: each.spans or ()):
        key, place = each.key.encode(), {"offset": each.offset, "size": each.bytes}
        if each.spans:
            if key not in entries:
                entries[key] = _entry(each.dtype, each.shape)
            extents = [{"start": a, "length": n} if n >= 0 else {} for a, n in each.spans]
            entries[key].slices.add(extent=extents)
            key = _key_of_slice(key, each.spans)
        checksum = _masked(each.checksum)
        entries[key] = _entry(
            each.dtype, each.own_shape, shard_id=each.file, crc32c=checksum, **place
        )
    header = BundleHeaderProto(num_shards=file_count, version={"producer": 1})
    pairs = [(key, entry.SerializeToString()) for key, entry in sorted(entries.items())]
    return _encode_table([(b"", header.SerializeToString()), *pairs])


def decode(data: bytes) -> tuple[dict[str, list[StoredTensor]], int]:
    """Returns the slices of each tensor in order, and the number of data files.

    Raises:
        ValueError: The index is short or corrupt.
    """
    if len(data) < _FOOTER_BYTES or not data.endswith(_MAGIC):
        raise ValueError("An index has no footer.")
    _, at = _block(data, data, len(data) - _FOOTER_BYTES)  # the first that it lists is unused
    directory, _ = _block(data, data, at)
    values = dict(p for _, place in _pairs(directory) for p in _pairs(_block(data, place, 0)[0]))
    count, tensors = BundleHeaderProto.FromString(values.pop(b"")).num_shards, {}
    for key in [key for key in values if key[0]]:
        entry = BundleEntryProto.FromString(values[key])
        shape = tuple(dim.size for dim in entry.shape.dim)
        whole = StoredTensor(key.decode(), tf.as_dtype(entry.dtype), shape)
        every = sorted(
            tuple((e.start, e.length) if e.HasField("length") else _ALL for e in piece.extent)
            for piece in entry.slices
        )
        own = [BundleEntryProto.FromString(values[_key_of_slice(key, spans)]) for spans in every]
        slices: Sequence[Spans | None] = every
        tensors[whole.key] = [
            StoredTensor(*whole[:3], spans, e.shard_id, e.offset, e.size, _unmasked(e.crc32c))
            for spans, e in zip(slices or [None], own or [entry], strict=True)
        ]
    return tensors, count


def encode_text(text: bytes) -> tuple[bytes, int]:
    """Returns the bytes and the checksum of a tensor that is one string."""
    checksum = extend_checksum(0, struct.pack("<I", len(text)))
    rest = struct.pack("<I", _masked(checksum)) + text
    return varint(len(text)) + rest, extend_checksum(checksum, rest)


def decode_text(data: bytes, checksum: int) -> bytes:
    """Returns the string in a tensor's bytes, or raises `ValueError` if they are corrupt."""
    text = data[read_varint(data, 0)[1] + 4 :]
    if encode_text(text) != (data, checksum):
        raise ValueError("A text has another checksum.")
    return text


def _entry(dtype: tf.DType, shape: Sequence[int], **fields: int) -> BundleEntryProto:
    dims = [{"size": size} for size in shape]
    return BundleEntryProto(dtype=dtype.as_datatype_enum, shape={"dim": dims}, **fields)


def _masked(checksum: int) -> int:
    return ((checksum >> 15 | checksum << 17) + _MASK_DELTA) & 0xFFFFFFFF


def _unmasked(masked: int) -> int:
    turned = (masked - _MASK_DELTA) & 0xFFFFFFFF
    return (turned >> 17 | turned << 15) & 0xFFFFFFFF


def _key_of_slice(key: bytes, spans: Spans) -> bytes:
    """Returns a zero, the tensor's key, its rank and the spans, in a code that keeps order."""
    numbers = map(_ordered, itertools.chain(*spans))
    return b"".join(
        [b"\0", key.replace(b"\0", b"\0\xff"), b"\0\1\1", bytes([len(spans)]), *numbers]
    )


def _ordered(number: int) -> bytes:
    """Encodes a number from -1 up. It begins with a set bit for each of its bytes, and a zero."""
    if number < 0:
        return b"\x7f"
    size = number.bit_length() // 7 + 1
    return (((1 << size) - 1) << 7 * size | number).to_bytes(size, "big")


# LevelDB's tables.


def _encode_table(pairs: Sequence[tuple[bytes, bytes]]) -> bytes:
    table = bytearray()

    def add_block(own: Sequence[tuple[bytes, bytes]]) -> bytes:
        block, starts = bytearray(), []
        for key, value in own:
            starts.append(len(block))
            block += b"\0" + varint(len(key)) + varint(len(value)) + key + value
        block += struct.pack(f"<{len(starts or [0]) + 1}I", *(starts or [0]), len(starts or [0]))
        place, checked = varint(len(table)) + varint(len(block)), bytes(block) + b"\0"
        table.extend(checked + struct.pack("<I", _masked(extend_checksum(0, checked))))
        return place

    ends = itertools.accumulate(len(key) + len(value) for key, value in pairs)
    blocks = itertools.groupby(zip(pairs, ends, strict=True), lambda each: each[1] // _BLOCK_BYTES)
    runs = ([pair for pair, _ in block] for _, block in blocks)
    directory = [(run[-1][0], add_block(run)) for run in runs]
    footer = add_block([]) + add_block(directory)
    return bytes(table) + footer.ljust(_FOOTER_BYTES - len(_MAGIC), b"\0") + _MAGIC


def _block(data: bytes, reference: bytes, at: int) -> tuple[bytes, int]:
    """Returns the block whose offset and size stand at `at`, and where those two numbers end."""
    offset, at = read_varint(reference, at)
    size, at = read_varint(reference, at)
    end = offset + size + 1
    checked, checksum = data[offset:end], data[end : end + 4]
    if struct.pack("<I", _masked(extend_checksum(0, checked))) != checksum or checked[-1]:
        raise ValueError("A block of an index has another checksum, or is compressed.")
    return checked[:-1], at


def _pairs(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yields the keys and values of a block. Each key omits what it shares with the one before."""
    end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)  # a list of offsets follows
    key, at = b"", 0
    while at < end:
        shared, at = read_varint(block, at)
        own, at = read_varint(block, at)
        size, at = read_varint(block, at)
        key, at = key[:shared] + block[at : at + own], at + own
        yield key, block[at : at + size]
        at += size
