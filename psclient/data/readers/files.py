"""Finds the data files that a path, a pattern, a folder or a list of those stands for."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence

import tensorflow as tf

from psclient import paths

Pattern = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_NOT_DATA = (".crc", "_$folder$", "._COPYING_")


def absolute_patterns(pattern: Pattern) -> list[str]:
    """Checks a `pattern` argument, and returns it as a list that any task understands alike."""
    single = isinstance(pattern, str | os.PathLike) or not isinstance(pattern, Iterable)
    patterns = [pattern] if single else list(pattern)  # type: ignore[arg-type]
    if not patterns or not all(isinstance(each, str | os.PathLike) for each in patterns):
        raise ValueError(f"pattern must be a path or a list of paths, not {pattern!r}.")
    return [*map(paths.for_tensorflow, patterns)]  # type: ignore[arg-type]


def matching_files(patterns: Sequence[str], *, hidden: bool = False) -> dict[str, int | None]:
    """Returns the size of each file by path, or raises if one of the patterns has no file.

    The files of each pattern are sorted. A size is `None` if the client cannot find it out. With
    `hidden`, a wildcard also matches files that are not data.
    """
    files: dict[str, int | None] = {}
    for pattern in patterns:
        try:
            matches = [pattern] if tf.io.gfile.exists(pattern) else tf.io.gfile.glob(pattern)
        except tf.errors.NotFoundError:
            matches = []
        wanted = [path for path in matches if hidden or _is_wanted(path, pattern)]
        # Folders that lie beside matching files are something else, such as an archive.
        found = _sizes(wanted) or _sizes(path for top in wanted for path in _files_below(top))
        if not found:
            hint = " Hidden files and markers such as _SUCCESS do not count." if matches else ""
            raise FileNotFoundError(f"No file matches {pattern}.{hint}")
        files.update(found)
    return files


def is_data(name: str) -> bool:
    """Returns whether a file or folder of this name, found by a search, holds data.

    Hidden files do not, nor do the markers and unfinished files that Hadoop, Spark and Hive leave.
    """
    return not name.startswith((".", "_", "~$")) and not name.endswith(_NOT_DATA)


def _is_wanted(path: str, pattern: str) -> bool:
    """Returns whether each part of `path` is data, unless the pattern asks for such a name."""
    parts = zip(path.split("/")[::-1], pattern.split("/")[::-1], strict=False)
    return all(is_data(name) or not is_data(asked) for name, asked in parts)


def _files_below(top: str) -> Iterator[str]:
    """Yields the data files in a folder and in the folders within it."""
    for folder, subfolders, names in tf.io.gfile.walk(top):
        subfolders[:] = filter(is_data, subfolders)
        yield from (os.path.join(folder, name) for name in names if is_data(name))


def _sizes(found: Iterable[str]) -> dict[str, int | None]:
    """Returns the size of each path that is not a folder, in sorted order."""
    sizes: dict[str, int | None] = {}
    for path in sorted(found):
        try:
            status = tf.io.gfile.stat(path)
        except tf.errors.OpError:  # the epoch fails with the file's name if workers cannot read it
            sizes[path] = None
        else:
            if not status.is_directory:
                sizes[path] = status.length
    return sizes
