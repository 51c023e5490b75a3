"""Converting what earlier releases saved, when it is opened.

Format 1 has no manifest, so one is made from TensorFlow's graph of objects. The first checkpoints
of format 2 have no notes, and took a chosen name that looks automatic for an automatic one.

In both, the missing part of a name is made up for by the variable's *own name*: what it was called
in its own run, such as "functional_2/emb_ad/embeddings". In format 1 a partitioned one has none.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from psclient.checkpoints import manifest, storage
from psclient.checkpoints.manifest import Manifest, NameRules, SavedItem, variable_key
from psclient.checkpoints.names import (
    LiveItem,
    Name,
    SlotKind,
    is_automatic,
    owner_by_name,
    unique_by,
)
from psclient.tfcompat.checkpoints import UNNAMED_PARTITIONED, children_of, has_state
from psclient.tfcompat.keras.state import STATE_LIST, TRAINED_LIST


def convert(text: bytes | None, nodes: Sequence[Any], path: str) -> tuple[Manifest, NameRules]:
    """Returns the manifest of the checkpoint `path` in today's form, and the rules for its names.

    Args:
        text: The manifest that it was saved with, if any.
        nodes: TensorFlow's graph of its objects.
    """
    if text is None:
        own_names = _items_of_format_1(nodes)
        saved_at = status.changed_at if (status := storage.status_of(f"{path}.index")) else 0.0
        return Manifest(saved_at, list(own_names), None, {}), _Format1Rules(own_names)
    found = manifest.decode(text, path)
    if found.notes is not None:
        return found, NameRules()
    own_names = {
        item: nodes[item.node].attributes[0].full_name
        for item in found.items
        if item.key and item.node is not None
    }
    return found, _RulesWithoutNotes(own_names)


class _RulesWithoutNotes(NameRules):
    """The rules for format 2 with no notes, where own names show the layers that were misnamed."""

    def __init__(self, own_names: dict[SavedItem, str]) -> None:
        self._own_names = own_names

    def hint_of(self, item: LiveItem | SavedItem) -> str:
        if isinstance(item, LiveItem):
            return _lookalike_ending(item)
        return _ending(self._own_names.get(item, ""))

    def tell_apart(self, live: LiveItem, item: SavedItem, *, hints_paired: bool) -> bool:
        if not hints_paired:  # the names that look automatic were so when it was saved
            return False
        ours, theirs = self.hint_of(live), self.hint_of(item)
        return bool(ours and theirs) and ours != theirs


class _Format1Rules(NameRules):
    """The rules for format 1, where an item's name says only at which place it was saved."""

    places_count = True
    knows_slots = False

    def __init__(self, own_names: dict[SavedItem, str]) -> None:
        self._own_names = own_names

    def name_of(self, item: SavedItem) -> Name:
        return Name()

    def stem_of(self, item: LiveItem | SavedItem) -> str:
        if isinstance(item, LiveItem):
            return "" if _chosen_ending(item) else _stem(item.own_name)
        return _stem(self._own_names[item])

    def hint_of(self, item: LiveItem | SavedItem) -> str:
        return (
            _chosen_ending(item) if isinstance(item, LiveItem) else _ending(self._own_names[item])
        )

    def tell_apart(self, live: LiveItem, item: SavedItem, *, hints_paired: bool) -> bool:
        both: tuple[LiveItem | SavedItem, ...] = live, item
        ours, theirs = (self.hint_of(each).rpartition("/")[0] for each in both)
        return bool(ours and theirs) and ours != theirs and not is_automatic(theirs, live.layer)

    def is_nameless(self, item: SavedItem) -> bool:
        return not self._own_names[item]


def _items_of_format_1(nodes: Sequence[Any]) -> dict[SavedItem, str]:
    """Returns the items of a checkpoint with no manifest, each with its own name, if any."""
    items, own_names = {}, {}
    for number, node in enumerate(nodes):
        if has_state(node):
            first = node.attributes[0] if node.attributes else None
            own_name = first.full_name if first and first.full_name != UNNAMED_PARTITIONED else ""
            place = first.checkpoint_key if first else node.registered_saver.object_name
            name = Name().child(place.partition("/.ATTRIBUTES")[0])
            items[number] = SavedItem(name, number, variable_key(node))
            own_names[items[number]] = own_name
    for slot, variable, kind in _slots_in(nodes):
        if slot in items and variable in items and (key := items[variable].key):
            items[slot].slot_of = key, SlotKind("", kind)
    listed = [item for item in items.values() if f"/{STATE_LIST}/" in f"/{item.name.path}"]
    others = unique_by(set(items.values()) - set(listed), own_names.__getitem__)
    for item in listed:
        if not item.slot_of and (found := owner_by_name(own_names[item], others)) and found[0].key:
            item.slot_of = found[0].key, SlotKind("", found[1])
    return own_names


def _slots_in(nodes: Sequence[Any]) -> Iterator[tuple[int, int, str]]:
    """Yields the node of each optimizer slot, the node of its variable, and its kind."""
    for node in nodes:
        for slot in node.slot_variables:
            yield slot.slot_variable_node_id, slot.original_variable_node_id, slot.slot_name
        lists = children_of(node)
        if TRAINED_LIST in lists and STATE_LIST in lists:  # it is an optimizer of Keras 3
            trained, own = (children_of(nodes[lists.pop(n)]) for n in (TRAINED_LIST, STATE_LIST))
            own_nodes = set(own.values())
            for kind, slots in lists.items():
                for position, made in children_of(nodes[slots]).items():
                    if position in trained and made in own_nodes:
                        yield made, trained[position], kind


def _ending(own_name: str) -> str:
    """Returns the names of a variable and of its layer."""
    return "/".join(own_name.split("/")[-2:])


def _stem(own_name: str) -> str:
    return re.sub(r"_\d+", "", _ending(own_name))


def _chosen_ending(live: LiveItem) -> str:
    """Returns the `_ending` of a variable, or nothing unless the user chose its first name."""
    ending = _ending(live.own_name) if live.is_variable else ""
    return ending if ending.partition("/")[0] in live.name.given else ""


def _lookalike_ending(live: LiveItem) -> str:
    """Returns the `_chosen_ending` of a variable whose layer has a name that looks automatic."""
    ending = _chosen_ending(live) if live.name.loose else ""
    return ending if is_automatic(ending.partition("/")[0], live.layer) else ""
