"""What a checkpoint must have of a dynamic table, and whether that fits a live one.

Each of the table's variables and slots is saved under its usual key, with a row for each id that is
in use, all in one order. Its state is saved as a single row. A slot means nothing without the ids,
so a checkpoint has all three of a table's variables or nothing of it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from psclient.checkpoints.manifest import SavedItem, TableKeys
from psclient.checkpoints.names import LiveItem
from psclient.checkpoints.saved import SavedCheckpoint
from psclient.tfcompat.keras.state import storage_of
from psclient.variables.stored import dynamic
from psclient.variables.stored.dynamic import DynamicTable, table_of

_OWN_ROLES = dynamic.ROWS, dynamic.ENTRIES, dynamic.STATE


def table_with(live: LiveItem) -> DynamicTable | None:
    """Returns the dynamic table that an item is a variable or a slot of, if any."""
    return table_of(storage_of(live.thing)) if live.is_variable else None


def role_of(live: LiveItem) -> str | None:
    """Returns what an item is to its dynamic table, if it has one."""
    return storage_of(live.thing).role if table_with(live) else None


def partial_tables(items: Collection[LiveItem]) -> dict[DynamicTable, LiveItem]:
    """Returns each table of which `items` have something but not all, with one such item."""
    roles: defaultdict[Any, dict[str | None, LiveItem]] = defaultdict(dict)
    for live in filter(table_with, items):
        roles[table_with(live)][role_of(live)] = live
    return {t: [*own.values()][0] for t, own in roles.items() if not own.keys() >= {*_OWN_ROLES}}


def check_whole(items: Collection[LiveItem]) -> None:
    """Raises `ValueError` if `items` have only some of a dynamic table."""
    for table, live in partial_tables(items).items():
        raise ValueError(
            f"{live.name.path} belongs to the DynamicEmbedding {table.name}, and means nothing "
            "without that layer's ids. Give the layer and its optimizer to one checkpoint, as in "
            "client.checkpoint(path, model=model, optimizer=optimizer)."
        )


def keys_of_tables(keys: Mapping[LiveItem, str]) -> dict[LiveItem, TableKeys]:
    """Returns the keys of the table of each item that belongs to one."""
    found = {(table_with(live), role_of(live)): key for live, key in keys.items()}
    return {
        live: TableKeys(*(found[table, role] for role in _OWN_ROLES))
        for live in keys
        if (table := table_with(live))
    }


def table_misfit(live: LiveItem, item: SavedItem, saved: SavedCheckpoint) -> str | None:
    """Returns why saved rows in use do not fit an item, in words that follow their name."""
    assert item.table and item.key
    if not (table := table_with(live)):
        return "as part of a DynamicEmbedding"
    width, dtype = saved.shape_of(item.table.rows)[1], saved.dtype_of(item.table.rows).name
    if (width, dtype) != (table.spec.width, table.spec.dtype):
        now = f"{table.spec.width} {table.spec.dtype}"
        return f"with rows of {width} {dtype} values, but the table has rows of {now}"
    if (row := saved.shape_of(item.key)[1:]) != tuple(live.thing.shape[1:]):
        return f"with rows of the shape {row}, but the variable has shape {live.thing.shape}"
    return None


def overflow(live: LiveItem, item: SavedItem, saved: SavedCheckpoint) -> str | None:
    """Returns why not all saved ids find room, if `live` is the rows of a dynamic table."""
    table, keys = table_with(live), item.table
    if table and keys and item.key == keys.rows:
        if (count := saved.shape_of(keys.rows)[0]) > table.capacity:
            return f"with {count:,} ids, but the table has a capacity of {table.capacity:,}"
    return None
