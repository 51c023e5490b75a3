"""Reads the bytes and the lines of a `FileShard` with Python, on a worker."""

from __future__ import annotations

import sys
from collections.abc import Iterator

import pyarrow as pa

from psclient.data.readers.file_shards import WHOLE_FILE, FileShard
from psclient.data.readers.storage import Storage

BLOCK_BYTES = 1 << 21
LONGEST_LINE = 1 << 26
TOO_LONG = f"has a line of more than {LONGEST_LINE >> 20} MiB, which is the limit."


def byte_blocks(shard: FileShard) -> Iterator[bytes]:
    """Yields a shard's content, after decompression. It raises if any of that is missing."""
    try:
        with shard.file.open() as source:
            if shard.end != WHOLE_FILE and source.size() < shard.size:
                raise OSError("It has become shorter.")
            source.seek(shard.start)
            left = sys.maxsize if shard.end == WHOLE_FILE else shard.weight
            if shard.storage in (Storage.GZIP, Storage.ZLIB):  # pyarrow's gzip reads both
                source, left = pa.CompressedInputStream(source, "gzip"), sys.maxsize
            while block := source.read(min(BLOCK_BYTES, left)):
                left -= len(block)
                yield block
            if 0 < left <= shard.weight:
                raise OSError("It has become shorter.")
    except OSError as error:
        raise type(error)(f"{shard} cannot be read to its end: {error}") from None


def line_blocks(shard: FileShard) -> Iterator[bytes]:
    """Yields a shard's lines, many at a time. Each ends in LF, and has no CR."""
    begun: list[bytes] = []
    for block in byte_blocks(shard):
        block = block.replace(b"\r", b"\n" if shard.storage == Storage.CR_LINES else b"")
        end = block.rfind(b"\n") + 1
        if sum(map(len, begun)) + (block.find(b"\n") if end else len(block)) > LONGEST_LINE:
            raise ValueError(f"{shard} {TOO_LONG}")
        if end:
            yield b"".join([*begun, memoryview(block)[:end]])
            begun = []
        begun.append(block[end:])
    if any(begun):
        yield b"".join([*begun, b"\n"])
