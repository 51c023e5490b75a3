"""How a file's bytes are stored, as its name or the `compression` argument says."""

from __future__ import annotations

import enum
import gzip
import re
import zlib

import tensorflow as tf

HEAD_BYTES = 1 << 16


class Storage(enum.IntEnum):
    """How a file is stored: plain, with gzip or zlib, or as text whose lines end in CR.

    A shard carries one as a number.
    """

    PLAIN = 0
    GZIP = 1
    ZLIB = 2
    CR_LINES = 3
    """Plain text whose lines end in CR alone, as Excel saves it on a Mac."""


_BY_ARGUMENT = {"none": Storage.PLAIN, "gzip": Storage.GZIP, "zlib": Storage.ZLIB}
_ARGUMENT_ALIASES = {"": "none", "gz": "gzip"}
_BY_SUFFIX = {"gz": Storage.GZIP} | dict.fromkeys(("zz", "zlib", "deflate"), Storage.ZLIB)
_GZIP_START = b"\x1f\x8b\x08"
_REPACK = "Unpack it, or compress it with gzip."
# The first bytes of each kind of file that is not plain data, and what to say of it.
_OTHER_KINDS = {
    re.escape(
        _GZIP_START
    ): 'is compressed, but its name does not show it. Pass compression="gzip".',
    rb"x[\x01\x9c\xda]": 'is compressed, but its name does not show it. Pass compression="zlib".',
    rb"BZh[1-9]1AY&SY": f"is compressed with bzip2. {_REPACK}",
    rb"\xfd7zXZ\0": f"is compressed with xz. {_REPACK}",
    rb"\x28\xb5\x2f\xfd": f"is compressed with Zstandard. {_REPACK}",
    rb"\x04\x22\x4d\x18": f"is compressed with LZ4. {_REPACK}",
    rb"PK\x03\x04": "is a zip file or an Excel workbook. Unpack it, or save it as CSV.",
    rb"PAR1\x15": "is a Parquet file. Use ShardedDataset.from_parquet.",
}


def storage_of(path: str, compression: str | None) -> Storage:
    """Returns the form that `compression` names, or without it the form that the path shows."""
    if compression is None:
        return _BY_SUFFIX.get(path.rpartition(".")[2].lower(), Storage.PLAIN)
    name = str(compression).lower()
    if (name := _ARGUMENT_ALIASES.get(name, name)) not in _BY_ARGUMENT:
        raise ValueError(f'compression must be "gzip", "zlib" or "none", not {compression!r}.')
    return _BY_ARGUMENT[name]


def compression_type(storage: tf.Tensor) -> tf.Tensor:
    """Returns TensorFlow's name for the compression of a `Storage` number."""
    return tf.gather(["", "GZIP", "ZLIB", ""], storage)


def read_head(path: str, storage: Storage) -> bytes:
    """Returns up to `HEAD_BYTES` from the start of a file's content, after decompression."""
    with tf.io.gfile.GFile(path, "rb") as file:
        try:
            if storage == Storage.GZIP:
                return gzip.GzipFile(fileobj=file, mode="rb").read(HEAD_BYTES)
            if storage == Storage.ZLIB:
                return zlib.decompressobj().decompress(file.read(2 * HEAD_BYTES), HEAD_BYTES)
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(
                f"{path} cannot be decompressed as {storage.name.lower()}: {error}. If it is not "
                'compressed, pass compression="none".'
            ) from None
        return file.read(HEAD_BYTES)


def starts_as_gzip(path: str) -> bool:
    """Returns whether a file begins as every gzip file does."""
    return read_head(path, Storage.PLAIN).startswith(_GZIP_START)


def refuse_other_kinds(path: str, head: bytes) -> None:
    """Raises if a file's content begins as that of a compressed or a packed file does."""
    for start, problem in _OTHER_KINDS.items():
        if re.match(start, head):
            raise ValueError(f"{path} {problem}")
