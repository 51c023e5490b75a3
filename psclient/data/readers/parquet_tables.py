"""Leaves out the files of a Delta Lake table that hold deleted rows, and refuses other tables."""

from __future__ import annotations

import contextlib
import json
import re
import urllib.parse
from collections.abc import Iterator
from typing import Any

import pyarrow.parquet as pq
from pyarrow.fs import FileInfo, FileSelector, FileType

from psclient import paths
from psclient.data.readers.files import File, Search

_MARKS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", "metadata": "Iceberg"}


def current_files(search: Search, follow: bool) -> list[File]:
    """Returns the files that a search has found, but for those that a table no longer has."""
    files, path = search.files, search.root.path
    entries = [entry for listing in search.listings.values() for entry in listing]
    while path := path.rpartition("/")[0]:
        with contextlib.suppress(OSError):  # one may be allowed to see only a part of a bucket
            entries += [search.system.get_file_info(f"{path}/{mark}") for mark in _MARKS]
    for entry in entries:
        kind, table = _MARKS.get(entry.base_name), entry.path.removesuffix(entry.base_name)
        within = (file.path.startswith(table) for file in files)
        if not kind or entry.type != FileType.Directory or (files and not any(within)):
            continue
        log = search.system.get_file_info(FileSelector(entry.path))
        if kind == "Iceberg" and not any(".metadata.json" in each.base_name for each in log):
            continue
        current = _replay(search.system, log) if kind == "Delta Lake" and not follow else None
        if current is None:
            raise ValueError(
                f"{table} is a table of {kind}, whose files also hold deleted or repeated rows, "
                "and psclient cannot tell which. Export its rows to plain Parquet files, or read "
                "it with its own library in ShardedDataset.from_generator."
            )
        files = [
            f for f in files if not f.path.startswith(table) or f.path[len(table) :] in current
        ]
    return files


def _replay(system: Any, log: list[FileInfo]) -> set[str] | None:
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
    elsewhere = any(path.startswith("/") or paths.is_url(path) for path in current)
    return (
        None if elsewhere or any(a.get("deletionVector") for a in current.values()) else {*current}
    )


def _actions(system: Any, path: str) -> Iterator[dict[str, Any]]:
    with system.open_input_file(path) as file:
        if path.endswith(".json"):
            yield from map(json.loads, filter(bytes.strip, file.read().splitlines()))
        else:
            wanted = ["add.path", "add.deletionVector", "metaData.configuration", "sidecar"]
            yield from pq.ParquetFile(file).read(wanted).to_pylist()
