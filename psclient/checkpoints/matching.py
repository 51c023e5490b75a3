"""Deciding which saved item belongs to which object of the running program."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import tensorflow as tf

from psclient.checkpoints.layouts import layouts_of
from psclient.checkpoints.manifest import SavedItem, SavedNote
from psclient.checkpoints.names import LiveItem, Name, SlotKind, loose_path, unique_by
from psclient.checkpoints.naming import name_objects
from psclient.checkpoints.saved import SavedCheckpoint
from psclient.checkpoints.sources import pair_by_sources, read_other_inputs
from psclient.tfcompat.checkpoints import children_of, is_mutable_table
from psclient.tfcompat.keras.state import TRAINED_LIST, is_keras, is_layer, storage_of
from psclient.tfcompat.variables import is_plain_variable
from psclient.variables.stored.dynamic import table_of

_Item = TypeVar("_Item", LiveItem, SavedItem)


class Matching:
    """Matches the objects of the running program to the items of a saved checkpoint.

    It starts with those that match by name.

    Attributes:
        live: Every object under the root.
        layouts: What the graphs of their models show.
        pairs: The saved item of each live one that has been matched. None is used twice.
        notes: The saved note of each object that has one.
        at_place: For each node of the saved graph, the object that is in the same place now.
        same_layers: Whether each list of layers is as long as it was.
    """

    def __init__(self, root: tf.train.Checkpoint, saved: SavedCheckpoint) -> None:
        self.root, self.saved = root, saved
        graph, _, self.live = name_objects(root)
        self.layouts = layouts_of(self.live)
        self.pairs: dict[LiveItem, SavedItem] = {}
        self._hints_paired = False
        by_node = {item.node: item for item in self.live}
        places = _same_places(saved.graph.nodes, graph.proto.nodes)
        self.at_place = {
            theirs: by_node[ours] for theirs, ours in places.items() if ours in by_node
        }
        self._place_weights_by_optimizer()
        self.same_layers = all(
            len(saved.graph.nodes[theirs].children) == len(graph.proto.nodes[ours].children)
            for theirs, ours in places.items()
            if any(is_layer(graph.objects[c.node_id]) for c in graph.proto.nodes[ours].children)
            and not is_layer(graph.objects[ours])
            and ours != 0
        )
        name_of, hint_of = saved.rules.name_of, saved.rules.hint_of
        self._pair_by(lambda live: _sure_path(live.name), lambda item: name_of(item).path)
        left = [item for item in self.unmatched_saved() if item.layout]
        shapes = {item: saved.shape_of(item.key) for item in left if item.key}
        pair_by_sources(self.layouts.of, shapes, self.pairs)
        self._pair_by(lambda live: live.name.path, lambda item: name_of(item).path)
        count = len(self.pairs)
        self._pair_by(hint_of, hint_of)
        self._hints_paired = len(self.pairs) > count
        self._pair_by(lambda live: loose_path(live.name), lambda item: loose_path(name_of(item)))
        self.notes = self._pair_notes()

    def unmatched_saved(self) -> list[SavedItem]:
        taken = set(self.pairs.values())
        return [item for item in self.saved.items if item not in taken]

    def unmatched_live(self) -> list[LiveItem]:
        """Returns the variables and mutable tables that have no saved item."""
        unmatched = [live for live in self.live if live not in self.pairs]
        return [live for live in unmatched if live.is_variable or is_mutable_table(live.thing)]

    def is_in_place(self, live: LiveItem) -> bool:
        """Returns whether TensorFlow, which goes by place, would pair `live` as this has."""
        node = self.pairs[live].node
        return node is None or self.at_place.get(node, live) is live

    def pair_by_place(self, *, slots: bool) -> None:
        """Pairs the slots, or the other items, that are left, unless their names forbid it."""
        for item in self.unmatched_saved():
            live = self.at_place.get(item.node)  # type: ignore[arg-type]
            if not live or live in self.pairs or bool(live.slot_of) != slots:
                continue
            if live.slot_of and item.slot_of:
                owner = self.pairs.get(live.slot_of[0])
                if not owner or owner.key != item.slot_of[0]:
                    continue
            if not self.are_distinct(live, item):
                self.pairs[live] = item

    def pair_slots(self) -> None:
        """Gives each slot the saved slot of its kind that belongs to its variable's saved item."""
        waiting: dict[tuple[Any, SlotKind], list[SavedItem]] = collections.defaultdict(list)
        for item in self.unmatched_saved():
            if item.slot_of:
                waiting[item.slot_of].append(item)
        for live in self.live:
            if live.slot_of and (owner := self.pairs.get(live.slot_of[0])):
                kind = live.slot_of[1]
                if found := waiting[owner.key, kind] or waiting[owner.key, SlotKind("", kind.name)]:
                    self.pairs[live] = found.pop(0)

    def pair_by_shape(self) -> None:
        """Pairs variables of layers with no name, whose number has changed, if shapes settle it.

        Within such a group, each variable on the smaller side must have exactly one of its shape on
        the other, and no table that is left over may be a saved one with other rows. Otherwise none
        is paired, because a guess could load the wrong table.
        """
        saved, stem_of = self.saved, self.saved.rules.stem_of
        ours = _grouped(_without_slots(v for v in self.unmatched_live() if v.is_variable), stem_of)
        theirs = _grouped(_without_slots(i for i in self.unmatched_saved() if i.key), stem_of)
        for stem in ours.keys() & theirs.keys():
            here = _grouped(ours[stem], lambda live: str(tf.TensorShape(live.thing.shape)))
            there = _grouped(
                theirs[stem], lambda item: str(tf.TensorShape(saved.shape_of(item.key)))
            )
            found = {
                here[shape][0]: there[shape][0]
                for shape in here.keys() & there.keys()
                if len(here[shape]) == len(there[shape]) == 1
                if not self.are_distinct(here[shape][0], there[shape][0])
            }
            spare = [live for live in ours[stem] if live not in found]
            resized = any(
                is_resized(live, item, saved) for live in spare for item in found.values()
            )
            if not resized and len(found) == min(len(ours[stem]), len(theirs[stem])):
                self.pairs.update(found)

    def _place_weights_by_optimizer(self) -> None:
        """Finds the weights that were saved as nothing but what a model's optimizer trains.

        TensorFlow does not see the layers that a Keras 3 model keeps in a list or a dict. It
        reaches their weights only through the optimizer, and only once that has been built.
        """
        nodes, items = self.saved.graph.nodes, {id(live.thing): live for live in self.live}
        for number, model in list(self.at_place.items()):
            optimizer = children_of(nodes[number]).get("optimizer")
            if (
                optimizer
                and is_keras(model.thing, "Model")
                and TRAINED_LIST in (lists := children_of(nodes[optimizer]))
            ):
                saved = children_of(nodes[lists[TRAINED_LIST]]).values()
                if len(saved) == len(weights := model.thing.trainable_variables):
                    for node, weight in zip(saved, weights, strict=True):
                        self.at_place.setdefault(node, items[id(weight)])

    def _pair_by(self, ours: Callable[[LiveItem], str], theirs: Callable[[SavedItem], str]) -> None:
        """Pairs what is left, but for slots, where keys are equal and are unique on both sides."""
        here = unique_by(_without_slots(x for x in self.live if x not in self.pairs), ours)
        there = unique_by(_without_slots(self.unmatched_saved()), theirs)
        for key, live in here.items():
            item = there.get(key)
            if item and not self._reads_other_inputs(live, item):
                if item.name.path == live.name.path or not self.are_distinct(live, item):
                    self.pairs[live] = item

    def _reads_other_inputs(self, live: LiveItem, item: SavedItem) -> bool:
        """Returns whether a layer that has only its place to go by is of another feature."""
        by_place = not (_sure_path(live.name) and _sure_path(item.name))
        return by_place and read_other_inputs(self.layouts.of.get(live), item.layout)

    def _pair_notes(self) -> dict[LiveItem, SavedNote]:
        found: dict[LiveItem, SavedNote] = {}
        by_path = {live.name.path: live for live in self.live}
        left = []
        for note in self.saved.notes:
            if live := by_path.get(note.name.path):
                found[live] = note
            else:
                left.append(note)
        by_loose = {loose_path(live.name): live for live in self.live}
        for note in left:
            live = by_loose.get(loose_path(note.name))
            if not live and self.same_layers and note.node is not None:
                live = self.at_place.get(note.node)
            if live and not live.name.contradicts(note.name):
                found.setdefault(live, note)
        return found

    def are_distinct(self, live: LiveItem, item: SavedItem) -> bool:
        """Returns whether names that the user chose show that these two are not one."""
        if live.name.contradicts(item.name) or self._reads_other_inputs(live, item):
            return True
        return self.saved.rules.tell_apart(live, item, hints_paired=self._hints_paired)


def is_resized(live: LiveItem, item: SavedItem, saved: SavedCheckpoint) -> bool:
    """Returns whether `live` is a table that differs from `item` only in its number of rows."""
    stored = storage_of(live.thing)
    if (
        item.table
        or table_of(stored)
        or not (live.may_grow and item.key and is_plain_variable(stored))
    ):
        return False
    old, new = saved.shape_of(item.key), stored.shape
    alike = old and new.is_fully_defined() and new.rank == len(old) and new[1:] == old[1:]
    return bool(alike and old[0] != new[0] and stored.dtype == saved.dtype_of(item.key))


def _sure_path(name: Name) -> str:
    """Returns a name's path, unless that depends on a place among equals."""
    return name.path if name.path == name.stem else ""


def _without_slots(items: Iterable[_Item]) -> list[_Item]:
    return [item for item in items if not item.slot_of]


def _grouped(items: Iterable[Any], key: Callable[[Any], Hashable]) -> dict[Any, list[Any]]:
    """Groups items by their keys, and leaves out those whose key is empty."""
    groups: dict[Any, list[Any]] = {}
    for item in items:
        if found := key(item):
            groups.setdefault(found, []).append(item)
    return groups


def _same_places(saved: Any, live: Any) -> dict[int, int]:
    """Returns, for each saved node, the live node that the same links lead to from the root."""
    places, unvisited = {0: 0}, [0]
    for number in unvisited:
        children = children_of(live[places[number]])
        for child in saved[number].children:
            if child.node_id not in places and child.local_name in children:
                places[child.node_id] = children[child.local_name]
                unvisited.append(child.node_id)
    return places
