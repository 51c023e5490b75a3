"""Reading from a checkpoint's index how long each data file must be, and what is in it.

TensorFlow reports a short data file only when a read runs off its end, and does not name the file.
An index is an uncompressed LevelDB table from each tensor's key to a `BundleEntryProto`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tensorflow.core.protobuf.tensor_bundle_pb2 import BundleEntryProto, BundleHeaderProto

from psclient.rpc.protobuf import read_varint

_FOOTER_BYTES = 48
_SLICE_KEY = b"\0"  # the key of one slice of a tensor starts with this


class Index(NamedTuple):
    """The contents of an index file.

    Attributes:
        file_sizes: The least size of each data file, by its path.
        entries: The description of each whole tensor, by its key.
    """

    file_sizes: dict[str, int]
    entries: dict[str, BundleEntryProto]


def parse_index(path: str, data: bytes) -> Index:
    """Parses the index file of the checkpoint `path`. Have TensorFlow check its checksums first."""
    _, at = _block(data, len(data) - _FOOTER_BYTES)  # the first block that it lists is unused
    directory, _ = _block(data, at)
    pairs = [pair for _, place in _pairs(directory) for pair in _pairs(_block(data, 0, place)[0])]
    count = BundleHeaderProto.FromString(pairs[0][1]).num_shards
    sizes, entries = [0] * count, {}
    for key, value in pairs[1:]:
        entry = BundleEntryProto.FromString(value)
        sizes[entry.shard_id] = max(sizes[entry.shard_id], entry.offset + entry.size)
        if not key.startswith(_SLICE_KEY):
            entries[key.decode()] = entry
    files = {f"{path}.data-{number:05}-of-{count:05}": size for number, size in enumerate(sizes)}
    return Index(files, entries)


def _block(data: bytes, at: int, reference: bytes | None = None) -> tuple[bytes, int]:
    """Returns the block whose offset and size stand at `at`, and where those two numbers end."""
    offset, at = read_varint(reference or data, at)
    size, at = read_varint(reference or data, at)
    return data[offset : offset + size], at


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
