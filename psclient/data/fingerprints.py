"""Describes a shard in a few values that are the same whenever a program has the same data.

Nothing here depends on a file's directory or time, or on an object's address. Checkpoints hold
these values, so a change to how they are computed needs a new format of the position.
"""

from __future__ import annotations

import datetime
import hashlib
import numbers
import os
import stat
import tempfile
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from psclient import paths

_LONGEST_TEXT = 100
_FILE_SAMPLE_BYTES = 4096  # read at the start, in the middle and at the end
_GZIP_MAGIC = b"\x1f\x8b"
_ARRAY_SAMPLE_SIZE = 1024
_ARRAY_SAMPLE_STEP = 2_654_435_761  # a large prime, so that the sample covers rows and columns


class Fingerprint(NamedTuple):
    """The names, size and checksum of one shard, which tell whether its data has changed.

    Attributes:
        names: The last part of each path in the shard.
        values: The rest of the shard, as text.
        size: The bytes in its files. It is `None` unless the size of each one is known.
        content: A checksum of parts of its files. It is `None` unless each one has been read.
    """

    names: str
    values: str
    size: int | None
    content: str | None

    def matches(self, other: Fingerprint) -> bool:
        """Returns whether both are for the same data. Names count only if content is unknown."""
        if self.values != other.values:
            return False
        if None not in (self.size, other.size) and self.size != other.size:
            return False
        if self.content and other.content:
            return self.content == other.content
        return self.names == other.names

    def __str__(self) -> str:
        """Returns the shard in words, for an error message."""
        facts = [] if self.size is None else [f"{self.size} bytes"]
        facts += [f"checksum {self.content}"] if self.content else []
        files = f"{self.names} ({', '.join(facts)})" if facts else self.names
        return " with ".join(filter(None, [files, self.values]))


def fingerprint(shard: Any, listed_sizes: Mapping[str, int | None], *, read: bool) -> Fingerprint:
    """Returns the fingerprint of a shard. It never waits for a remote file system.

    Args:
        shard: The shard, as the user gave it.
        listed_sizes: The sizes that were found when a pattern was matched. URLs have no other.
        read: Whether to read parts of local files for a checksum.
    """
    try:
        leaves = [shard] if isinstance(shard, str) else tf.nest.flatten(shard)
    except (TypeError, ValueError):  # a dict whose keys cannot be sorted
        leaves = [shard]
    files, values = [], []
    for leaf in map(_plain, leaves):
        if isinstance(leaf, str) and (_is_full_path(leaf) or os.path.isfile(leaf)):
            files.append(leaf)
        else:
            values.append(_text_of(leaf))
    sizes = [listed_sizes.get(path) if paths.is_url(path) else _size_of(path) for path in files]
    size = sum(filter(None, sizes)) if files and None not in sizes else None
    content = _content_of(files) if read and size is not None else None
    names = ", ".join(map(_name_of, files))
    return Fingerprint(_shortened(names), _shortened(", ".join(values)), size, content)


def checksum(data: bytes | str) -> str:
    """Returns eight hexadecimal digits that depend on all of `data`."""
    if isinstance(data, str):
        data = data.encode(errors="backslashreplace")
    return hashlib.blake2b(data, digest_size=4).hexdigest()


def _plain(leaf: Any) -> Any:
    """Converts a tensor to an array, a scalar to a Python value, and a path or bytes to text."""
    if isinstance(leaf, str):
        return str(leaf)
    if isinstance(leaf, tf.Tensor) and not tf.is_symbolic_tensor(leaf):
        leaf = leaf.numpy()
    if isinstance(leaf, np.ndarray | np.generic) and not leaf.ndim:
        leaf = leaf.item()
    return os.fsdecode(leaf) if isinstance(leaf, bytes | os.PathLike) else leaf


def _text_of(leaf: Any) -> str:
    """Returns a value as text. All objects of other types get the same text."""
    if isinstance(leaf, np.ndarray):
        return f"an array of shape {leaf.shape} (checksum {_array_checksum(leaf)})"
    if isinstance(leaf, str):
        return _name_of(leaf) if _is_full_path(leaf) else f"'{leaf}'"
    if leaf is None or isinstance(leaf, numbers.Number | range | datetime.date):
        return str(leaf)
    return "an object"


def _array_checksum(array: np.ndarray) -> str:
    """Returns a checksum of some elements from all over an array, or of all if it is small."""
    indexes = np.arange(min(array.size, _ARRAY_SAMPLE_SIZE), dtype=np.int64)
    sample = np.asarray(array).flat[indexes * _ARRAY_SAMPLE_STEP % max(1, array.size)]
    if sample.dtype.kind in "biuf":  # one width for each kind, so that a cast does not count
        with np.errstate(all="ignore"):
            return checksum(sample.astype("<f4" if sample.dtype.kind == "f" else "<i8").tobytes())
    return checksum(",".join(_text_of(_plain(item)) for item in sample.tolist()))


def _is_full_path(text: str) -> bool:
    """Returns whether `text` is an absolute path or a URL."""
    return text.startswith("/") or paths.is_url(text)


def _name_of(path: str) -> str:
    """Returns the last part of a path, unless that is a temporary name, which no two runs share."""
    path = path.partition("?")[0] if paths.is_url(path) else path
    directory, _, name = path.rstrip("/").rpartition("/")
    is_temporary = name.startswith(tempfile.gettempprefix()) and directory == tempfile.gettempdir()
    return "a temporary path" if is_temporary else name


def _size_of(path: str) -> int | None:
    """Returns the size of a local file, or `None` if the client sees no such file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def _content_of(files: list[str]) -> str | None:
    """Returns a checksum of parts of some files, or `None` unless all are local and readable."""
    if any(map(paths.is_url, files)):
        return None
    try:
        return checksum("".join(checksum(_sample_of(path)) for path in files))
    except OSError:
        return None


def _sample_of(path: str) -> bytes:
    """Returns the start, the middle and the end of a file.

    A gzip file starts with the time at which it was written, and ends with a checksum of its
    content. So only that end is used.
    """
    with open(path, "rb") as file:
        start = file.read(_FILE_SAMPLE_BYTES)
        size = file.seek(0, os.SEEK_END)
        if start.startswith(_GZIP_MAGIC):
            file.seek(max(0, size - 8))
            return file.read()
        last = max(0, size - _FILE_SAMPLE_BYTES)
        file.seek(last // 2)
        middle = file.read(_FILE_SAMPLE_BYTES)
        file.seek(last)
        return start + middle + file.read(_FILE_SAMPLE_BYTES)


def _shortened(text: str) -> str:
    """Replaces the end of a long text with a checksum."""
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[:_LONGEST_TEXT]}... (checksum {checksum(text)})"
