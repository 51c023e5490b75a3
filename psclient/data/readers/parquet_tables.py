"""Leaves out the files of a Delta Lake table that hold deleted rows, and refuses other tables."""

from __future__ import annotations

import json
import re
import urllib.parse
from collections.abc import Iterator
from typing import Any

import pyarrow.parquet as pq
from pyarrow.fs import FileInfo, FileSelector, FileType

from psclient import paths
from psclient.data.readers.files import File, Search
from psclient.data.readers.parquet_blocks import folder_values
from psclient.outages import OUTAGE

_MARKS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", "metadata": "Iceberg"}


def current_files(search: Search, follow: bool, tables: dict[str, Any]) -> list[File]:
    """Returns the files that a search has found, but for those that a table no longer has.

    `tables` keeps the files of each table that has been met, for the next search.
    """
    files, path = search.files, search.root.path
    entries = [entry for listing in search.listings.values() for entry in listing]
    while path := path.rpartition("/")[0]:
        try:
            entries += [search.system.get_file_info(f"{path}/{mark}") for mark in _MARKS]
        except OSError as error:  # one may be allowed to see only a part of a bucket
            if OUTAGE.search(str(error)):
                raise
    for entry in entries:
        kind, table = _MARKS.get(entry.base_name), entry.path.removesuffix(entry.base_name)
        within = (file.path.startswith(table) for file in files)
        if not kind or entry.type != FileType.Directory or (files and not any(within)):
            continue
        log = [] if table in tables else search.system.get_file_info(FileSelector(entry.path))
        if kind == "Iceberg" and not any(".metadata.json" in each.base_name for each in log):
            continue
        if kind == "Delta Lake" and not follow and table not in tables:
            tables[table] = _replay(search.system, log, table)
        if (current := tables.get(table)) is None:
            raise ValueError(
                f"{table} is a table of {kind}, whose files also hold deleted or repeated rows, "
                "and psclient cannot tell which. Export its rows to plain Parquet files, or read "
                "it with its own library in ShardedDataset.from_generator."
            )
        files = [file for file in files if file.path in current or not file.path.startswith(table)]
        if not search.root.is_file and search.name.endswith(folder := search.root.path):
            wanted = {path for path in current if path.startswith(f"{folder}/")}
            if missing := wanted - {file.path for file in search.files}:
                raise FileNotFoundError(f"{min(missing)} is in its table's log, but is missing.")
    return files


def _replay(system: Any, log: list[FileInfo], table: str) -> set[str] | None:
    """Returns the files of a Delta table, or `None` unless they hold just its rows, by name."""
    names = {each.base_name: each.path for each in log}
    checkpoints = [name for name in names if re.fullmatch(r"\d{20}\.checkpoint\.parquet", name)]
    needed = [max(checkpoints)] if checkpoints else []
    first = int(needed[0][:20]) + 1 if needed else 0
    last = max((int(name[:20]) for name in names if re.match(r"\d{20}\.", name)), default=0)
    needed += [f"{version:020}.json" for version in range(first, last + 1)]
    if not names.keys() >= {*needed}:
        return None
    added: dict[str, Any] = {}
    for name in needed:
        actions = [*_actions(system, names[name])]
        for action in sorted(actions, key=lambda each: not each.get("remove")):
            settings = dict((action.get("metaData") or {}).get("configuration") or {})
            if action.get("sidecar") or settings.get("delta.columnMapping.mode", "none") != "none":
                return None
            if change := action.get("add") or action.get("remove"):
                added[urllib.parse.unquote(change["path"])] = action.get("add")
    current = {path: add for path, add in added.items() if add}
    for path, add in current.items():
        in_path = dict(add.get("partitionValues") or {}).keys() <= folder_values(path).keys()
        if add.get("deletionVector") or not in_path or path.startswith("/") or paths.is_url(path):
            return None
    return {table + path for path in current}


def _actions(system: Any, path: str) -> Iterator[dict[str, Any]]:
    with system.open_input_file(path) as file:
        if path.endswith(".json"):
            yield from map(json.loads, filter(bytes.strip, file.read().splitlines()))
        else:
            wanted = [
                "add.path",
                "add.deletionVector",
                "add.partitionValues",
                "metaData.configuration",
                "sidecar",
            ]
            yield from pq.ParquetFile(file).read(wanted).to_pylist()
