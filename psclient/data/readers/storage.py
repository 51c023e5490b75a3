"""How a file's bytes are stored, as its name or the `compression` argument says."""

from __future__ import annotations

import enum
import re

import pyarrow as pa

from psclient.data.readers.files import File

HEAD_BYTES = 1 << 16


class Storage(enum.Enum):
    """How a file is stored: plain, with gzip or zlib, or as text whose lines end in CR alone."""

    PLAIN, GZIP, ZLIB, CR_LINES = range(4)


_BY_ARGUMENT = {"none": Storage.PLAIN, "gzip": Storage.GZIP, "zlib": Storage.ZLIB}
_ARGUMENT_ALIASES = {"": "none", "gz": "gzip"}
_BY_SUFFIX = {"gz": Storage.GZIP} | dict.fromkeys(("zz", "zlib", "deflate"), Storage.ZLIB)
GZIP_START = b"\x1f\x8b\x08"
_REPACK = "Unpack it, or compress it with gzip."
# The first bytes of each kind of file that is not plain data, and what to say of it.
_OTHER_KINDS = {
    GZIP_START: 'is compressed, but its name does not show it. Pass compression="gzip".',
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


def read_head(file: File, storage: Storage, size: int = HEAD_BYTES) -> bytes:
    """Returns the start of a file's content, after decompression."""
    with file.open() as source:
        if storage not in (Storage.GZIP, Storage.ZLIB):
            return source.read(size)
        try:
            return pa.CompressedInputStream(source, "gzip").read(size)
        except OSError as error:
            if not re.search("zlib|Truncated", str(error)):
                raise
            raise ValueError(
                f"{file.name} cannot be decompressed as {storage.name.lower()}: {error}. If it is "
                'not compressed, pass compression="none".'
            ) from None


def refuse_other_kinds(path: str, head: bytes) -> None:
    """Raises if a file's content begins as that of a compressed or a packed file does."""
    for start, problem in _OTHER_KINDS.items():
        if re.match(start, head):
            raise ValueError(f"{path} {problem}")
