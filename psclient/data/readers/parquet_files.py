"""Finds Parquet files through pyarrow's file systems, and reads their footers."""

from __future__ import annotations

import concurrent.futures
import contextlib
import fnmatch
import os
import re
import urllib.parse
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq

from psclient import paths
from psclient.data.readers.files import is_data

_URL = re.compile(r"(?s)(?P<scheme>.*?://)(?P<host>[^/]*)(?P<path>.*?)(?P<options>\?\w+=.*)?")
_WILDCARD = re.compile(r"[*?[]")
_NULL_FOLDER = "__HIVE_DEFAULT_PARTITION__"
_TABLE_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}
_FOOTER_THREADS = 8
# Each column is read through a buffer, so that no row group is ever in memory whole.
_LOCAL_BUFFER_BYTES = 1 << 16
_REMOTE_BUFFER_BYTES = 1 << 21


class File(NamedTuple):
    """One Parquet file.

    Attributes:
        name: Its absolute path, or its URL without any password or options.
        system: The pyarrow file system that has it.
        path: Its path in that file system.
        size: Its bytes.
        folders: The value, or `None` for a null, of each `key=value` folder in its path.
        found_keys: The keys of those folders that a search went into.
    """

    name: str
    system: Any
    path: str
    size: int
    folders: dict[str, str | None]
    found_keys: tuple[str, ...]

    @contextlib.contextmanager
    def open(self, **options: Any) -> Iterator[pq.ParquetFile]:
        """Opens the file. An error from pyarrow within the block is given the file's name."""
        local = isinstance(self.system, pyarrow.fs.LocalFileSystem)
        try:
            with self.system.open_input_file(self.path) as source:
                yield pq.ParquetFile(
                    source,
                    buffer_size=_LOCAL_BUFFER_BYTES if local else _REMOTE_BUFFER_BYTES,
                    pre_buffer=False,
                    coerce_int96_timestamp_unit="us",  # nanoseconds overflow after the year 2262
                    page_checksum_verification=True,
                    **options,
                )
        except (pa.ArrowException, OSError) as error:
            kind = type(error) if isinstance(error, OSError) else ValueError
            raise kind(f"{self.name} cannot be read as Parquet: {error}") from None


class Footer(NamedTuple):
    """What a file's footer says: the type of each column, and the rows in each row group."""

    types: dict[str, pa.DataType]
    group_rows: list[int]


def find(pattern: Any) -> list[File]:
    """Returns the files of a path, a pattern, a folder or a list of those, or raises if none."""
    single = isinstance(pattern, str | os.PathLike) or not isinstance(pattern, Iterable)
    patterns = [pattern] if single else list(pattern)
    if not patterns or not all(isinstance(each, str | os.PathLike) for each in patterns):
        raise ValueError(f"pattern must be a path or a list of paths, not {pattern!r}.")
    files: dict[str, File] = {}
    for each in map(paths.absolute, patterns):
        for file in sorted(_matching(each), key=lambda file: file.name):
            files.setdefault(file.name, file)
    return list(files.values())


def read_footers(files: Sequence[File]) -> list[Footer]:
    """Reads the footer of each file, several at a time."""
    with concurrent.futures.ThreadPoolExecutor(_FOOTER_THREADS) as pool:
        return list(pool.map(_read_footer, files))


def column_types(fields: Iterable[pa.Field]) -> dict[str, pa.DataType]:
    """Returns the type of each column. Field `b` of the struct `a` is the column "a.b"."""
    types: dict[str, pa.DataType] = {}
    for field in fields:
        is_struct = pa.types.is_struct(field.type)
        types.update(column_types(field.flatten()) if is_struct else {field.name: field.type})
    return types


def _read_footer(file: File) -> Footer:
    with file.open() as parquet:
        metadata, schema = parquet.metadata, parquet.schema_arrow
        if len(set(schema.names)) < len(schema.names):
            raise ValueError(f"{file.name} has columns with the same name: {schema.names}.")
        rows = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
        return Footer(column_types(schema), rows)


def _matching(pattern: str) -> list[File]:
    """Returns the files that one absolute path or URL stands for, or raises if there are none."""
    system, path, prefix = _file_system(pattern)
    root, wildcards = system.get_file_info(path), []
    if root.type == pyarrow.fs.FileType.NotFound and (first := _WILDCARD.search(path)):
        folder = path[: first.start()].rpartition("/")[0]
        root, wildcards = system.get_file_info(folder or "/"), path[len(folder) + 1 :].split("/")
    files = []
    for found in _search(system, root, wildcards):
        if found.size or found is root:  # Hive leaves an empty file for a task with no rows
            below = tuple(_folder_values(found.path[len(root.path) :]))
            folders = _folder_values(found.path)
            files.append(File(prefix + found.path, system, found.path, found.size, folders, below))
    if not files:
        raise FileNotFoundError(f"No file matches {prefix}{path}.")
    return files


def _file_system(pattern: str) -> tuple[Any, str, str]:
    """Returns a pattern's file system, its path there, and what makes such a path a name."""
    if not (url := _URL.fullmatch(pattern)):
        return pyarrow.fs.LocalFileSystem(), pattern, ""
    scheme, host, path, options = url.groups("")
    uri = scheme + host + urllib.parse.quote(path, safe="/%") + options
    host = host.rpartition("@")[2]
    try:
        system, path = pyarrow.fs.FileSystem.from_uri(uri)
    except (pa.ArrowException, OSError) as error:
        name = scheme + host + path  # with no password, which pyarrow's message may repeat
        raise OSError(f"pyarrow cannot open {name}: {str(error).replace(uri, name)}") from None
    # In an object store, the path starts with the bucket.
    return system, path.rstrip("/"), scheme + host if path.startswith("/") else scheme


def _search(system: Any, entry: Any, wildcards: list[str]) -> Iterator[Any]:
    """Yields the data files in `entry`. The names of the next levels must match `wildcards`."""
    if entry.is_file and wildcards in ([], ["**"]):
        yield entry
    if entry.type != pyarrow.fs.FileType.Directory:
        return
    wanted, *deeper = wildcards or ["*"]
    if wanted == "**" and deeper:  # any number of folders, or none
        yield from _search(system, entry, deeper)
        deeper = wildcards
    for child in system.get_file_info(pyarrow.fs.FileSelector(entry.path)):
        name = child.base_name
        if name in _TABLE_LOGS and not wildcards:
            raise ValueError(
                f"{entry.path} is a {_TABLE_LOGS[name]} table, whose folder also holds deleted "
                "rows. Pass the list of its current files instead."
            )
        # Spark names a folder after its column, which may start with an underscore.
        visible = is_data(name.lstrip("_") if "=" in name and not child.is_file else name)
        if name == wanted or (visible and fnmatch.fnmatchcase(name, wanted)):
            yield from _search(system, child, deeper)


def _folder_values(path: str) -> dict[str, str | None]:
    """Returns the value of each `key=value` folder in a file's path."""
    pairs = (folder.partition("=") for folder in path.split("/")[:-1])
    return {
        urllib.parse.unquote(key): None if value == _NULL_FOLDER else urllib.parse.unquote(value)
        for key, equals, value in pairs
        if key and equals
    }
