"""The file system of a path or a URL."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import urllib.parse
from typing import Any

import pyarrow as pa
import pyarrow.fs
import tensorflow as tf
from pyarrow.fs import FileInfo, FileSelector, FileType

from psclient import paths

_READ_AHEAD_BYTES = 1 << 20  # so that small tensors that lie together take one request


class _OpenFile(tf.io.gfile.GFile):
    """A file of TensorFlow's for pyarrow. That of 2.19 would look closed, and take only bytes."""

    closed = False

    def write(self, content: Any) -> None:
        super().write(bytes(content))


class _TensorFlowFiles:
    """The files that TensorFlow knows, behind the methods of a pyarrow file system that we use.

    It serves for local files too, since pyarrow leaves a broken link out of a listing.
    """

    def get_file_info(self, path: str | FileSelector) -> Any:
        if isinstance(path, FileSelector):
            names = []
            with contextlib.suppress(tf.errors.NotFoundError):  # it has just been deleted
                names = [name.rstrip("/") for name in tf.io.gfile.listdir(path.base_dir)]
            return [self.get_file_info(os.path.join(path.base_dir, name)) for name in names]
        try:
            status = tf.io.gfile.stat(path)
        except (tf.errors.NotFoundError, tf.errors.FailedPreconditionError):
            return FileInfo(path, FileType.NotFound)
        kind = FileType.Directory if status.is_directory else FileType.File
        return FileInfo(path, kind, size=status.length, mtime_ns=status.mtime_nsec)

    def open_input_file(self, path: str) -> pa.NativeFile:
        is_url = paths.is_url(path)
        return pa.PythonFile(_OpenFile(path, "rb"), "r") if is_url else pa.OSFile(path)


def resolve(pattern: str, by_tensorflow: bool) -> tuple[Any, str, str]:
    """Returns a pattern's file system, its path there, and what makes such a path a name.

    A URL is pyarrow's, unless TensorFlow's ops are to read it or only TensorFlow knows its kind.
    """
    if by_tensorflow or not (url := paths.URL.fullmatch(pattern)):
        return _TensorFlowFiles(), paths.for_tensorflow(pattern).rstrip("/") or "/", ""
    scheme, host, path, options = url.groups("")
    uri = scheme + host + urllib.parse.quote(path, safe="/%") + options
    host = host.rpartition("@")[2]
    try:
        system, path = pyarrow.fs.FileSystem.from_uri(uri)
    except (pa.ArrowException, OSError) as error:
        if scheme.removesuffix("://") in tf.io.gfile.get_registered_schemes():
            return resolve(pattern, True)
        name = scheme + host + path  # with no password, which pyarrow's message may repeat
        raise OSError(f"pyarrow cannot open {name}: {str(error).replace(uri, name)}") from None
    # In an object store, the path starts with the bucket.
    return system, path.rstrip("/"), scheme + host if path.startswith("/") else scheme


def remote_file(address: str) -> tuple[pyarrow.fs.FileSystem, str] | None:
    """Returns the file system of a checkpoint's file and its path there, if that is pyarrow's."""
    if not paths.is_of_arrow(address) or not (url := paths.URL.fullmatch(address)):
        return None
    scheme, host, path, options = url.groups("")
    system, root = _connect(f"{scheme}{host}/{options}")
    return None if isinstance(system, _TensorFlowFiles) else (system, root + path)


@functools.lru_cache(maxsize=64)
def _connect(root: str) -> tuple[Any, str]:
    return resolve(root, False)[:2]


def open_to_read(address: str) -> Any:
    """Returns a file at a URL, which has `seek` and `readinto`."""
    system, path = remote_file(address) or (_TensorFlowFiles(), address)
    return io.BufferedReader(system.open_input_file(path), _READ_AHEAD_BYTES)


def open_to_write(address: str) -> Any:
    if remote := remote_file(address):
        return remote[0].open_output_stream(remote[1], compression=None)
    file = _OpenFile(address, "wb")
    file.write(b"")  # which makes it
    return pa.PythonFile(file, "w")
