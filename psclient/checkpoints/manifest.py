"""The manifest: what psclient adds to a checkpoint, in one tensor that TensorFlow ignores.

Format 1 has none. Format 2 is JSON under `MANIFEST_KEY`, with these fields:

- `version`: 2.
- `saved_at`: The time of the save, in seconds since 1970.
- `items`: For each saved object, the `path`, `stem` and `given` of its name; its `node` in
  TensorFlow's graph, unless that graph misses it; the `key` of its value, if it is a variable;
  whether it is `incidental`; and for a slot, `slot_of`: the key of its variable, its optimizer's
  class and its own kind. The variables and slots of a dynamic table hold only its rows in use, and
  have `table`: the keys of its rows, its entries and its state.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from psclient.checkpoints.names import Name, SlotKind, owner_by_name, unique_by
from psclient.tfcompat.checkpoints import (
    UNNAMED_PARTITIONED,
    VARIABLE_VALUE,
    children_of,
    has_state,
)
from psclient.tfcompat.keras.state import STATE_LIST, TRAINED_LIST

FORMAT_VERSION = 2
MANIFEST_KEY = "_PSCLIENT_MANIFEST"


class TableKeys(NamedTuple):
    """The keys of the three variables of a dynamic table."""

    rows: str
    entries: str
    state: str


@dataclass(eq=False)
class SavedItem:
    """One object whose state is in a checkpoint.

    Attributes:
        name: In format 1, which has no names, this is made from the object's key.
        node: Its number in TensorFlow's graph of objects, or `None` if that graph misses it.
        key: For a variable, the key of its value.
        slot_of: For an optimizer's slot, the key of its variable, and its kind.
        incidental: Whether it is a seed or a metric.
        table: Set if it holds only the rows in use of a dynamic table.
        own_name: In format 1, what TensorFlow called the variable, unless it was partitioned.
    """

    name: Name
    node: int | None
    key: str | None
    slot_of: tuple[str, SlotKind] | None = None
    incidental: bool = False
    table: TableKeys | None = None
    own_name: str = ""


def encode(saved_at: float, items: Sequence[SavedItem]) -> str:
    """Returns the manifest of a checkpoint that holds `items`."""
    listed = [
        {
            **item.name._replace(given=sorted(item.name.given))._asdict(),  # type: ignore[arg-type]
            "node": item.node,
            "key": item.key,
            "incidental": item.incidental,
            "slot_of": item.slot_of and [item.slot_of[0], *item.slot_of[1]],
            **({"table": item.table} if item.table else {}),
        }
        for item in items
    ]
    return json.dumps({"version": FORMAT_VERSION, "saved_at": saved_at, "items": listed})


def decode(text: bytes, path: str) -> tuple[float, list[SavedItem]]:
    """Returns when the checkpoint `path` was saved, and its items, from its manifest."""
    manifest = json.loads(text)
    if manifest["version"] > FORMAT_VERSION:
        raise ValueError(f"{path} has format {manifest['version']}, which needs a newer psclient.")
    items = []
    for each in manifest["items"]:
        name, slot = Name(each["path"], each["stem"], frozenset(each["given"])), each["slot_of"]
        slot_of = slot and (slot[0], SlotKind(*slot[1:]))
        table = TableKeys(*each["table"]) if "table" in each else None
        items.append(SavedItem(name, each["node"], each["key"], slot_of, each["incidental"], table))
    return manifest["saved_at"], items


def variable_key(node: Any) -> str | None:
    """Returns the key of the value of a node of TensorFlow's graph, if the node is a variable."""
    names = [attribute.name for attribute in node.attributes]
    return node.attributes[0].checkpoint_key if names == [VARIABLE_VALUE] else None


def items_of_format_1(nodes: Sequence[Any]) -> list[SavedItem]:
    """Returns the items of a checkpoint with no manifest, as far as its graph describes them."""
    items = {}
    for number, node in enumerate(nodes):
        if has_state(node):
            first = node.attributes[0] if node.attributes else None
            own_name = first.full_name if first and first.full_name != UNNAMED_PARTITIONED else ""
            place = first.checkpoint_key if first else node.registered_saver.object_name
            name = Name().child(place.partition("/.ATTRIBUTES")[0])
            items[number] = SavedItem(name, number, variable_key(node), own_name=own_name)
    for slot, variable, kind in _slots_in(nodes):
        if slot in items and variable in items and (key := items[variable].key):
            items[slot].slot_of = key, SlotKind("", kind)
    listed = [item for item in items.values() if f"/{STATE_LIST}/" in f"/{item.name.path}"]
    others = unique_by(set(items.values()) - set(listed), lambda item: item.own_name)
    for item in listed:
        if not item.slot_of and (found := owner_by_name(item.own_name, others)) and found[0].key:
            item.slot_of = found[0].key, SlotKind("", found[1])
    return list(items.values())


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
