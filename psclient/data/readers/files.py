"""Finds the data files that a path, a pattern, a folder or a list of those stands for."""

from __future__ import annotations

import concurrent.futures
import fnmatch
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow.fs import FileInfo, FileSelector, FileType

from psclient import file_systems, outages, paths

Pattern = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_NOT_DATA = (".crc", "_$folder$", "._COPYING_")
_WILDCARD = re.compile(r"[*?[]")
_THREADS = 8


class File(NamedTuple):
    """One data file.

    Attributes:
        name: Its absolute path, or its URL without any password or options.
        system: The file system that has it.
        path: Its path in that file system.
        size: Its bytes when it was found. It is `None` for a broken link.
        below: The end of its path, from the folder in which the search began.
        changed_at: When it was last written, in nanoseconds, if its file system says.
    """

    name: str
    system: Any
    path: str
    size: int | None
    below: str
    changed_at: int | None = None

    def open(self) -> pa.NativeFile:
        return self.system.open_input_file(self.path)


class Search:
    """One look at what an absolute path or URL stands for.

    Args:
        pattern: The path or URL, which may have wildcards.
        hidden: Whether a wildcard also matches files that are not data.

    Attributes:
        root: The file that the pattern names, or the folder in which the search begins.
        listings: What is in each folder that the search went into.
        files: The files that match, and those within the folders that match.
        named: The files that match, or else `files`. Folders that lie beside matching files may be
            something else, such as an archive.
    """

    def __init__(self, pattern: str, *, by_tensorflow: bool, hidden: bool = False) -> None:
        self.system, path, prefix = file_systems.resolve(pattern, by_tensorflow)
        self.name, self._hidden = prefix + path, hidden
        self.listings: dict[str, list[FileInfo]] = {}
        self.root, wildcards = self.system.get_file_info(path), []
        if self.root.type == FileType.NotFound and (first := _WILDCARD.search(path)):
            folder = path[: first.start()].rpartition("/")[0]
            self.root = self.system.get_file_info(folder or "/")
            wildcards = path[len(folder) + 1 :].replace("[^", "[!").split("/")
        exists, start = self.root.type != FileType.NotFound, len(self.root.path)
        found = sorted(self._below(self.root, wildcards) if exists else [], key=lambda f: f[0].path)
        self.files = [
            File(prefix + f.path, self.system, f.path, f.size, f.path[start:], f.mtime_ns)
            for f, _ in found
        ]
        named = [file for file, (_, is_named) in zip(self.files, found, strict=True) if is_named]
        self.named = named or self.files

    def _below(
        self, entry: FileInfo, wildcards: list[str], named: bool = True
    ) -> Iterator[tuple[FileInfo, bool]]:
        """Yields the data files in `entry`. The names of the next levels must match `wildcards`."""
        if entry.type != FileType.Directory:
            yield from [(entry, named)] if wildcards in ([], ["**"]) else []
            return
        wanted, *deeper = wildcards or ["*"]
        if wanted == "**":  # any number of folders, or none
            yield from self._below(entry, deeper) if deeper else []
            deeper = wildcards
        if entry.path not in self.listings:
            self.listings[entry.path] = self.system.get_file_info(FileSelector(entry.path))
        takes_all = wildcards and (self._hidden or not _is_data(wanted))
        for child in self.listings[entry.path]:
            name = child.base_name
            # Spark names a folder after its column, which may start with an underscore.
            visible = _is_data(name.lstrip("_") if "=" in name and not child.is_file else name)
            if name == wanted or ((visible or takes_all) and fnmatch.fnmatchcase(name, wanted)):
                yield from self._below(child, deeper, bool(wildcards))


def absolute_patterns(pattern: Pattern) -> list[str]:
    """Checks a `pattern` argument, and returns it as a list that any task understands alike."""
    single = isinstance(pattern, str | os.PathLike) or not isinstance(pattern, Iterable)
    patterns = [pattern] if single else list(pattern)  # type: ignore[arg-type]
    if not patterns or not all(isinstance(each, str | os.PathLike) for each in patterns):
        raise ValueError(f"pattern must be a path or a list of paths, not {pattern!r}.")
    return [*map(paths.absolute, patterns)]  # type: ignore[arg-type]


def map_files(look: Callable[[File], Any], files: Sequence[File]) -> list[Any]:
    """Returns what `look` finds in each file. It looks at several at once, through outages."""
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
        return [*pool.map(lambda file: outages.patiently(look, file), files)]


def _is_data(name: str) -> bool:
    """Returns whether a name is neither hidden, nor a marker or an unfinished file of Hadoop's."""
    return not name.startswith((".", "_", "~$")) and not name.endswith(_NOT_DATA)
