"""Carrying what a restored checkpoint holds for things that are not built into the next one."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from psclient.checkpoints.bundle_writer import BundleWriter
from psclient.checkpoints.manifest import SavedItem, SavedNote, TableKeys
from psclient.checkpoints.names import LiveItem
from psclient.checkpoints.saved import SavedCheckpoint
from psclient.kinds import Variable


class Leftovers(NamedTuple):
    """What a restored checkpoint still holds for layers and optimizers that are not built.

    Attributes:
        owners: The variable that each key of `saved` was restored to.
    """

    saved: SavedCheckpoint
    items: list[SavedItem]
    notes: list[SavedNote]
    owners: dict[str, Variable]


def carry_over(
    leftovers: Leftovers, files: BundleWriter, keys: Mapping[LiveItem, str | None]
) -> tuple[list[SavedItem], list[SavedNote]]:
    """Copies the leftovers into a new checkpoint, and returns how that describes them."""
    saved, items, notes, owners = leftovers
    name_of = saved.rules.name_of
    if stuck := [item.name.path for item in items if not (item.key and name_of(item).path)]:
        raise ValueError(
            f"{saved.path} has {stuck[0]} for a layer or an optimizer that has not been built, and "
            "a new checkpoint would lack it. Build that before you save."
        )
    wanted = [key for item in items for key in (item.key, *(item.table or ()))]
    wanted += [key for note in notes if note.encoding for key in note.encoding[2:]]
    copies = {key: f"_PSCLIENT_KEPT/{n}" for n, key in enumerate({*filter(None, wanted)})}
    for key, new_key in copies.items():
        _copy(saved, key, files, new_key)
    by_variable = {id(item.thing): key for item, key in keys.items()}
    new_keys = {**copies, **{key: by_variable.get(id(each)) for key, each in owners.items()}}
    kept = [
        dataclasses.replace(
            item,
            node=None,
            key=copies[item.key or ""],
            slot_of=item.slot_of and (new_keys.get(item.slot_of[0]) or "", item.slot_of[1]),
            table=item.table and TableKeys(*map(copies.__getitem__, item.table)),
        )
        for item in items
    ]
    kept_notes = [dataclasses.replace(note, node=None) for note in notes]
    for note in kept_notes:
        if found := note.encoding:
            values, weights = (key and copies[key] for key in found[2:])
            note.encoding = found._replace(values=values, weights=weights)
    return kept, kept_notes


def _copy(saved: SavedCheckpoint, key: str, files: BundleWriter, new_key: str) -> None:
    if not saved.has_changes(key):
        extent_of = saved.bundle_of(key).extent_of
        files.copy((each._replace(key=new_key), extent_of(each)) for each in saved.slices_of(key))
        return
    table, whole, first = saved.tables[key], saved.whole_of(key)._replace(key=new_key), 0
    if table.record.entries:
        whole = whole._replace(shape=(int(table.final_entries()[1].sum()), *whole.shape[1:]))
    for rows in filter(len, table.joined(key)):
        files.add(whole.with_rows(range(first, first := first + len(rows))), rows)
    files.tensors += [] if first else [whole]
