"""The manifest: what psclient adds to a checkpoint, in one tensor that TensorFlow ignores.

It is JSON under `MANIFEST_KEY`, with these fields:

- `version`: 3. Format 2 has the same fields. In it, a slot always has the type of its variable,
  and the marks of a dynamic table may have the flag `FRESH`.
- `saved_at`: The time of the save, in seconds since 1970.
- `items`: For each saved object, the `path`, `stem` and `given` of its name; its `node` in
  TensorFlow's graph, unless that graph misses it; the `key` of its value, if it is a variable;
  whether it is `incidental`; and for a slot, `slot_of`: the key of its variable, its optimizer's
  class and its own kind. The variables and slots of a dynamic table hold only its rows in use, and
  have `table`: the keys of its rows, its entries and its state.

These fields may be missing. A checkpoint with no `notes` says nothing about its layers.

- In an item: `loose`, of its name; `of_layer`; and `layout`, as `layouts.Layout` lists it.
- `notes`: For each object with state that is in no variable, its name and `node` as for an item,
  and what `SavedNote` lists.
- `progress`: How far each running `fit` had got. `keras/fit_state.py` has the fields.
- `tables`: For each large variable of the store with its slots, what `TableRecord` lists.
- `digest`: A hash of all other state, by which a later save tells that nothing has changed.
- `follows`: In an increment, the `saved_at` of the checkpoint before it.
- `inherited`: In an increment, the keys of tensors that are as in the checkpoint before it.

An increment has the graph, the manifest and the small state as a full checkpoint does. For a table
it has nothing under the usual keys. Under `changes_key(key)` it has the changed rows of each column
and of the entries. Under `changes_key(key, field)`, with the variable's key, it has these fields:

- `numbers`: For a fixed table, the number of each changed row within its part.
- `removed`: For a dynamic table, the ids that have lost their rows. Some may have new ones.
- `ages`: If rows catch up, how many steps each changed row has yet to catch up with.
- `history` and a part's position: The end of that part's history. See `store/clocks.py`.

`older_formats.py` converts the checkpoints that have no manifest, or no notes.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from psclient.checkpoints.features import Feature
from psclient.checkpoints.layouts import Layout
from psclient.checkpoints.names import LiveItem, Name, SlotKind
from psclient.store.clocks import Clock
from psclient.tfcompat.checkpoints import VARIABLE_VALUE

FORMAT_VERSION = 3
MANIFEST_KEY = "_PSCLIENT_MANIFEST"
OWN_KEYS = "_PSCLIENT_CHANGES/", "_PSCLIENT_ENCODING/", "_PSCLIENT_KEPT/", "_PSCLIENT/"
"""How the keys begin that TensorFlow's graph of objects does not lead to."""


class TableKeys(NamedTuple):
    """The keys of the three variables of a dynamic table."""

    rows: str
    entries: str
    state: str


@dataclass(eq=False)
class SavedItem:
    """One object whose state is in a checkpoint.

    Attributes:
        node: Its number in TensorFlow's graph of objects, or `None` if that graph misses it.
        key: For a variable, the key of its value.
        slot_of: For an optimizer's slot, the key of its variable, and its kind.
        incidental: Whether it is a seed or a metric.
        table: Set if it holds only the rows in use of a dynamic table.
        of_layer: Whether it is state that a layer's results may depend on.
        layout: What its rows and columns stand for, if a functional model showed that.
    """

    name: Name
    node: int | None
    key: str | None
    slot_of: tuple[str, SlotKind] | None = None
    incidental: bool = False
    table: TableKeys | None = None
    of_layer: bool = False
    layout: Layout | None = None


class SavedEncoding(NamedTuple):
    """An `Encoding`, with the key of each of its arrays in place of that array."""

    kind: str
    settings: dict[str, Any]
    values: str | None
    weights: str | None


@dataclass(eq=False)
class SavedNote:
    """What a checkpoint knows of a layer, a module or an optimizer, besides its variables.

    Attributes:
        encoding: That of a preprocessing layer.
        schedule_start: The step count at which an optimizer's learning-rate schedule began.
        is_empty: Whether it had yet to make any variable.
    """

    name: Name
    node: int | None
    encoding: SavedEncoding | None = None
    schedule_start: int = 0
    is_empty: bool = False


class PartRecord(NamedTuple):
    """What a checkpoint holds of one part of a table. Its rows follow those of the part before.

    Attributes:
        first: With `stop`, the part's rows or buckets.
        count: How many of its rows are saved.
        now: Its count of the steps by which rows catch up.
        since: In a record of changes, that count where the changes begin.
        clock: In a record of changes, what its rows need to catch up, if they do.
    """

    first: int
    stop: int
    count: int  # type: ignore[assignment]
    now: int = 0
    since: int = 0
    clock: Clock | None = None


class TableRecord(NamedTuple):
    """What a checkpoint holds of a variable of the store and its slots: all rows, or the changes.

    Attributes:
        keys: That of the variable, and then those of its slots.
        entries: The key of a dynamic table's entries.
        rows: How many rows the table has.
        least_mark: A row with a lower mark has expired.
        earlier: In a record of changes, each key as the checkpoint before has it. A slot that has
            been made since has `None`.
        fills: What each element of such a slot was until it changed, as bytes in hex.
        follows_restore: Whether the checkpoint before was saved by an earlier run, or recovered.
    """

    keys: list[str]
    entries: str | None
    rows: int
    parts: list[PartRecord]
    least_mark: int = 1
    earlier: list[str | None] | None = None
    fills: Sequence[str] = ()
    follows_restore: bool = False


class Manifest(NamedTuple):
    """The fields of a manifest, which this module's docstring explains."""

    saved_at: float
    items: list[SavedItem]
    notes: list[SavedNote] | None
    progress: dict[str, Any]
    tables: Sequence[TableRecord] = ()
    digest: str = ""
    follows: float | None = None
    inherited: Sequence[str] = ()


def changes_key(key: str, *field: object) -> str:
    return "/".join(["_PSCLIENT_CHANGES", key, *map(str, field)])


def encode(manifest: Manifest) -> str:
    items = [
        {
            **_encode_place(item),
            "key": item.key,
            "incidental": item.incidental,
            "slot_of": item.slot_of and [item.slot_of[0], *item.slot_of[1]],
            **_those_set(item, "table", "of_layer", "layout"),
        }
        for item in manifest.items
    ]
    notes = [
        {**_encode_place(note), **_those_set(note, "encoding", "schedule_start", "is_empty")}
        for note in manifest.notes or ()
    ]
    fields = manifest._replace(items=items, notes=notes)._asdict()  # type: ignore[arg-type]
    return json.dumps({"version": FORMAT_VERSION, **fields})


def decode(text: bytes, path: str) -> Manifest:
    """Returns the manifest of the checkpoint `path`."""
    fields = json.loads(text)
    if fields["version"] > FORMAT_VERSION:
        raise ValueError(f"{path} has format {fields['version']}, which needs a newer psclient.")
    notes = [*map(_decode_note, fields["notes"])] if "notes" in fields else None
    items = [*map(_decode_item, fields["items"])]
    tables = [*map(_decode_table, fields.get("tables", ()))]
    others = {name: fields[name] for name in ("digest", "follows", "inherited") if name in fields}
    return Manifest(fields["saved_at"], items, notes, fields.get("progress", {}), tables, **others)


def _encode_place(saved: SavedItem | SavedNote) -> dict[str, Any]:
    name = saved.name
    fields = {"path": name.path, "stem": name.stem, "given": sorted(name.given)}
    return {**fields, **_those_set(name, "loose"), "node": saved.node}


def _those_set(holder: object, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(holder, name))}


def _decode_name(fields: dict[str, Any]) -> Name:
    return Name(fields["path"], fields["stem"], frozenset(fields["given"]), fields.get("loose", ""))


def _decode_item(fields: dict[str, Any]) -> SavedItem:
    item = SavedItem(_decode_name(fields), fields["node"], fields["key"])
    item.incidental, item.of_layer = fields["incidental"], fields.get("of_layer", False)
    if slot := fields["slot_of"]:
        item.slot_of = slot[0], SlotKind(*slot[1:])
    if "table" in fields:
        item.table = TableKeys(*fields["table"])
    if "layout" in fields:
        *axes, sources, encoders, by_id = fields["layout"]
        rows, columns, reads = (tuple(map(_decode_feature, axis)) for axis in axes)
        item.layout = Layout(rows, columns, reads, tuple(sources), tuple(encoders), by_id)
    return item


def _decode_table(fields: list[Any]) -> TableRecord:
    parts = [PartRecord(*part)._replace(clock=part[-1] and Clock(*part[-1])) for part in fields[3]]
    return TableRecord(*fields)._replace(parts=parts)


def _decode_feature(fields: list[Any]) -> Feature:
    return Feature._make(tuple(each) if isinstance(each, list) else each for each in fields)


def _decode_note(fields: dict[str, Any]) -> SavedNote:
    encoding = SavedEncoding(*fields["encoding"]) if "encoding" in fields else None
    others = fields.get("schedule_start", 0), fields.get("is_empty", False)
    return SavedNote(_decode_name(fields), fields["node"], encoding, *others)


def variable_key(node: Any) -> str | None:
    """Returns the key of the value of a node of TensorFlow's graph, if the node is a variable."""
    names = [attribute.name for attribute in node.attributes]
    return node.attributes[0].checkpoint_key if names == [VARIABLE_VALUE] else None


class NameRules:
    """What a checkpoint's names say about its items. `older_formats` has rules for poorer names.

    Attributes:
        places_count: Whether a warm start may go by places, because names can be missing.
        knows_slots: Whether each saved slot is known as one, with its variable and its kind.
    """

    places_count = False
    knows_slots = True

    def name_of(self, item: SavedItem) -> Name:
        """Returns what a later run calls the same object, or an empty name if that is unknown."""
        return item.name

    def stem_of(self, item: LiveItem | SavedItem) -> str:
        """Returns what an item shares with those that only their shapes may tell it from."""
        return item.name.stem

    def hint_of(self, item: LiveItem | SavedItem) -> str:
        """Returns a text that pairs a live item with a saved one where names do not, if any."""
        return ""

    def tell_apart(self, live: LiveItem, item: SavedItem, *, hints_paired: bool) -> bool:
        """Returns whether hints show that these two are not one."""
        return False

    def is_nameless(self, item: SavedItem) -> bool:
        """Returns whether nothing at all says what a saved item was."""
        return False
