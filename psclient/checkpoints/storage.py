"""The files and folders of checkpoints, on a disk, in an object store, or wherever TensorFlow goes.

A URL may have a password and options. Neither is in the *path* of a checkpoint, which is logged and
returned. This process remembers them, and a file is opened by an *address* that has them.

`exists` and `isdir` of `tf.io.gfile` are not used, because they answer "no" to any error.
"""

from __future__ import annotations

import contextlib
import os
import urllib.parse
from typing import Any, NamedTuple

import tensorflow as tf
from pyarrow.fs import FileSelector, FileType

from psclient import file_systems, paths
from psclient.cluster.store_ops import open_file
from psclient.outages import patiently
from psclient.store.files import FileReader

ERRORS = tf.errors.OpError, OSError
"""What the storage may raise."""

_ATOMIC_SCHEMES = "s3://", "gs://"  # where a file appears whole or not at all
_logins: dict[str, tuple[str, str]] = {}  # the user and the options of each path that was located


class Status(NamedTuple):
    """What the storage says of a file or a folder. `changed_at` is in seconds since 1970."""

    is_folder: bool
    bytes: int
    changed_at: float


def locate(given: str | os.PathLike[str]) -> str:
    """Returns the path of what a user has named, or raises if no checkpoint can be there."""
    path = paths.for_checkpoints(given)
    if not paths.is_of_arrow(path) or not (url := paths.URL.fullmatch(path)):
        return path
    scheme, host, rest, options = url.groups("")
    user, at, host = host.rpartition("@")
    path = scheme + host + urllib.parse.unquote(rest).rstrip("/")
    if user or options or not any(_is_within(path, each) for each in _logins.copy()):
        _logins[path.removesuffix(".index")] = user + at, options
    return path


def address_of(path: str) -> str:
    """Returns what any process can open a file by. It goes by the nearest path that was located."""
    if not (_logins and paths.is_of_arrow(path)):
        return path

    def nearness(located: str) -> tuple[bool, int]:
        return _is_within(path, located), len(os.path.commonprefix([located, path]))

    known = max(_logins.copy(), key=nearness)
    if known.split("/")[:3] != path.split("/")[:3]:
        return path
    (user, options), (scheme, _, rest) = _logins[known], path.partition("://")
    return f"{scheme}://{user}{rest}{options}"


def tensorflow_reads(path: str) -> bool:
    """Returns whether TensorFlow's own ops can use a path."""
    scheme = path.partition("://")[0] if paths.is_url(path) else ""
    return scheme in tf.io.gfile.get_registered_schemes() and address_of(path) == path


def status_of(path: str) -> Status | None:
    """Returns `None` if nothing is there, and raises if the storage cannot tell."""
    if remote := _remote(path):
        found = patiently(remote[0].get_file_info, remote[1])
        status = Status(not found.is_file, found.size or 0, (found.mtime_ns or 0) / 1e9)
        return None if found.type == FileType.NotFound else status
    try:
        found = tf.io.gfile.stat(path)
    except tf.errors.NotFoundError:
        return None
    return Status(found.is_directory, found.length, found.mtime_nsec / 1e9)


def is_there(path: str) -> bool:
    return status_of(path) is not None


def names_in(folder: str) -> list[str]:
    """Returns the names of what is in a folder. One that does not exist has none."""
    if remote := _remote(folder):
        # On GCS, pyarrow lists a folder only if there is an object for the folder itself.
        system, path = remote
        selector = FileSelector(path, allow_not_found=True, recursive=folder.startswith("gs://"))
        below = (each.path.partition(path)[2] for each in patiently(system.get_file_info, selector))
        return [*dict.fromkeys(each.lstrip("/").partition("/")[0] for each in below)]
    try:
        return [name.rstrip("/") for name in tf.io.gfile.listdir(folder)]
    except tf.errors.NotFoundError:  # which is what `listdir` makes of every error
        if is_there(folder):
            raise
        return []


def make_folder(folder: str) -> None:
    """Makes a folder, unless the storage does that when a file is written."""
    if not _remote(folder):
        tf.io.gfile.makedirs(folder)


def reader() -> FileReader:
    return FileReader(open_file)


def read(path: str) -> bytes:
    """Returns a small file."""

    def read_all() -> bytes:
        with _open(path, "rb") as file:
            return file.read()

    return patiently(read_all)


def write(path: str, data: bytes) -> None:
    def write_all() -> None:
        with _open(path, "wb") as file:
            file.write(data)

    patiently(write_all)


def replace(path: str, data: bytes) -> None:
    """Writes a small file, so that a crash leaves either it or the one before."""
    if path.startswith(_ATOMIC_SCHEMES):
        return write(path, data)
    try:
        write(f"{path}.new", data)
        move(f"{path}.new", path)
    except ERRORS:
        with contextlib.suppress(*ERRORS):
            delete(f"{path}.new")
        raise


def move(path: str, to: str) -> None:
    if (remote := _remote(path)) and (target := _remote(to)):
        patiently(remote[0].move, remote[1], target[1])
    else:
        tf.io.gfile.rename(path, to, overwrite=True)


def delete(path: str) -> None:
    """Deletes a file, if it is there."""
    with contextlib.suppress(FileNotFoundError, tf.errors.NotFoundError):
        if remote := _remote(path):
            patiently(remote[0].delete_file, remote[1])
        else:
            tf.io.gfile.remove(path)


def delete_folder(folder: str) -> None:
    """Deletes a folder with all that is in it, if it is there."""
    if is_there(folder):
        if remote := _remote(folder):
            with contextlib.suppress(FileNotFoundError):  # GCS has no object for the folder itself
                patiently(remote[0].delete_dir, remote[1])
        else:
            tf.io.gfile.rmtree(folder)


def _is_within(path: str, located: str) -> bool:
    """Returns whether a path is a directory or a checkpoint that was located, or a file of that."""
    return f"{path}/".startswith((f"{located}/", f"{located}.index", f"{located}.data-"))


def _open(path: str, mode: str) -> Any:
    if not _remote(path):
        return tf.io.gfile.GFile(path, mode)
    return open_file(address_of(path), mode)


def _remote(path: str) -> tuple[Any, str] | None:
    return file_systems.remote_file(address_of(path))
