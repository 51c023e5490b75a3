"""Naming the objects under a checkpoint, so that the next run gives each the same name.

TensorFlow finds an object by its place, such as the third layer, so tables swap values when their
order changes. Keras's own names will not do either, since `dense_3` is `dense_7` in the next run.
So each step from the root to an object is labelled with the first of these that it has:

1. the name that the user gave to a layer, a module or a variable;
2. the attribute or the dict key that holds it;
3. its class, with the model input that alone feeds it, if that has a name.

Objects whose labels are equal are told apart by their order, as in "dense[2 of 3]".
"""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from psclient.checkpoints.names import (
    LiveItem,
    Name,
    SlotKind,
    is_automatic,
    is_variable,
    own_name_of,
    owner_by_name,
    unique_by,
)
from psclient.kinds import Trackable
from psclient.tfcompat.checkpoints import (
    HIDDEN_LINK,
    ObjectGraph,
    chosen_name_of,
    holds_state,
    is_mutable_table,
    object_graph,
)
from psclient.tfcompat.keras import state as keras_state
from psclient.tfcompat.keras.names import was_chosen, was_made_up
from psclient.tfcompat.keras.preprocessing import VOCABULARY, kind_of
from psclient.tfcompat.keras.state import (
    Attribute,
    is_keras,
    is_layer,
    is_optimizer,
    layers_in,
)
from psclient.tfcompat.variables import parts_of

_BY_POSITION = re.compile(r"(layer-|layer_with_weights-)?\d+")  # such links say only the order
_NUMBER = re.compile(r"_\d+")


class NamedObjects(NamedTuple):
    """Everything under a checkpoint's root.

    Attributes:
        hidden: The tables and modules that are in `graph` only because Keras's layers led to them.
        items: Every object of `graph`, and the variables and layers that it misses.
    """

    graph: ObjectGraph
    hidden: list[Any]
    items: list[LiveItem]


def name_objects(root: tf.train.Checkpoint) -> NamedObjects:
    """Finds and names every object under `root`."""
    graph = object_graph(root)
    items = _name_all(graph)
    outside = [item.thing for item in items if item.node is None and not item.is_variable]
    if hidden := [thing for thing in outside if not _is_of_keras(thing)]:
        graph = object_graph(root, hidden)
        items = _name_all(graph)
    return NamedObjects(graph, hidden, items)


def _name_all(graph: ObjectGraph) -> list[LiveItem]:
    namer = _Namer(graph, by_looks=False)
    items = namer.name_all()
    if namer.met_lookalike:
        loose = {id(item.thing): item.name for item in _Namer(graph, by_looks=True).name_all()}
        for item in items:
            if (other := loose[id(item.thing)]).path != item.name.path:
                item.name = item.name._replace(stem=other.stem, loose=other.path)
    return items


class _Namer:
    """Walks from the root, and names each object by the first way that reaches it.

    Args:
        by_looks: Whether every name that looks automatic counts as automatic.

    Attributes:
        met_lookalike: Whether it has met a chosen name that looks automatic.
    """

    def __init__(self, graph: ObjectGraph, *, by_looks: bool) -> None:
        self.met_lookalike = False
        self._by_looks = by_looks
        self._graph = graph
        self._nodes = {id(thing): number for number, thing in enumerate(graph.objects)}
        self._items = {id(graph.objects[0]): LiveItem(graph.objects[0], Name(), 0)}
        self._slots: dict[int, tuple[Any, Any, SlotKind]] = {}  # a slot, its variable and its kind
        self._incidental: set[int] = set()
        layers = [layer for top in filter(is_layer, graph.objects) for layer in layers_in(top)]
        automatic = {layer.name for layer in layers if self._is_unnamed(layer)}
        numbered = "|".join(map(re.escape, filter(_NUMBER.search, automatic)))
        self._automatic_name = re.compile(rf"(?<![^_/])(?:{numbered or '(?!)'})(?![^_/])")

    def name_all(self) -> list[LiveItem]:
        for node in self._graph.proto.nodes:  # the optimizers that came before Keras 2.11
            for slot in node.slot_variables:
                numbers = slot.slot_variable_node_id, slot.original_variable_node_id
                made, variable = (self._graph.objects[number] for number in numbers)
                self._slots[id(made)] = made, variable, SlotKind("", slot.slot_name)
        # Keras's own account of a model comes first, since TensorFlow's is full of aliases.
        for by_keras in (True, False):
            unvisited = list(self._items.values())
            for item in unvisited:
                of_keras = by_keras and _is_of_keras(item.thing)
                links = self._keras_links(item) if of_keras else self._links(item, not by_keras)
                unvisited += self._name_children(item, links)
        self._find_slots_of_tf_keras()
        for made, variable, kind in self._slots.values():
            item = self._add(made, Name().child(own_name_of(made)))
            item.in_optimizer = True
            if owner := self._items.get(id(variable)):
                item.name = owner.name.child(f"{kind.optimizer}.{kind.name.strip('_')}".lstrip("."))
                item.slot_of, item.may_grow = (owner, kind), owner.may_grow
        return list(self._items.values())

    def _links(self, item: LiveItem, to_hidden: bool) -> Iterator[Attribute]:
        has_keys = item.node == 0 or isinstance(item.thing, Mapping)
        for child in self._graph.proto.nodes[item.node].children if item.node is not None else ():
            by_position = not has_keys and _BY_POSITION.fullmatch(child.local_name)
            if to_hidden or child.local_name != HIDDEN_LINK:
                path = "" if by_position else child.local_name
                yield Attribute(self._graph.objects[child.node_id], path)

    def _keras_links(self, item: LiveItem) -> Iterator[Attribute]:
        holder, attributes = item.thing, {}
        if is_keras(holder, "Optimizer"):
            for variable, name, slot in keras_state.slots_of(holder):
                self._slots[id(slot)] = slot, variable, SlotKind(type(holder).__name__, name)
        else:
            attributes = keras_state.attributes_of(holder)
            for variable in keras_state.incidental_state_of(holder):
                self._incidental.add(id(variable))
                yield Attribute(variable)
        for thing in keras_state.own_state_of(holder):
            yield attributes.get(id(thing), Attribute(thing))
        for link in attributes.values():  # TensorFlow's own kinds of state, which Keras ignores
            thing = link.thing
            if not isinstance(thing, dict | list | tuple) and not _is_of_keras(thing):
                if not is_keras(thing, "Variable") and (parts_of(thing) or holds_state(thing)):
                    yield link

    def _find_slots_of_tf_keras(self) -> None:
        variables = [item for item in self._items.values() if item.is_variable]
        weights = unique_by([v for v in variables if not v.in_optimizer], lambda v: v.own_name)
        for item in variables:
            if item.in_optimizer and not is_keras(item.thing, "Variable"):
                if found := owner_by_name(item.own_name, weights):
                    kind = SlotKind("tf-keras", found[1])
                    self._slots[id(item.thing)] = item.thing, found[0].thing, kind

    def _name_children(self, parent: LiveItem, links: Iterator[Attribute]) -> list[LiveItem]:
        new: dict[int, Attribute] = {}
        for link in links:
            if id(link.thing) not in self._items and id(link.thing) not in self._slots:
                new.setdefault(id(link.thing), link)
        labelled = [(link, *self._label(parent, link)) for link in new.values()]
        counts = collections.Counter(label for _, label, _ in labelled)
        labels = [
            f"{link.path}/{label}"
            if counts[label] > 1 and link.path and not link.in_list
            else label
            for link, label, _ in labelled
        ]
        counts, seen = collections.Counter(labels), collections.Counter[str]()
        children = []
        for (link, _, given), label in zip(labelled, labels, strict=True):
            seen[label] += 1
            place = f"[{seen[label]} of {counts[label]}]" if counts[label] > 1 else ""
            if is_keras(parent.thing, "Layer") and link.path:
                given.add(f"attribute {link.path}")
            child = self._add(link.thing, parent.name.child(label, place, frozenset(given)))
            child.layer = parent.thing if is_layer(parent.thing) else None
            child.incidental = id(link.thing) in self._incidental or _holds_incidentals(parent)
            child.in_optimizer = parent.in_optimizer or is_optimizer(parent.thing)
            child.may_grow = child.layer is None or keras_state.holds_tables(child.layer)
            children.append(child)
        return children

    def _label(self, parent: LiveItem, link: Attribute) -> tuple[str, set[str]]:
        """Returns the label of one step, and the names in it that the user chose."""
        thing, attribute = link.thing, "" if link.in_list else link.path
        if parent.node == 0 and attribute and not is_layer(parent.thing):
            return attribute, set()  # a keyword of `client.checkpoint`
        if is_variable(thing):
            return self._variable_label(parent, link)
        if is_mutable_table(thing) and not attribute and (name := chosen_name_of(thing)):
            return self._steady(name), {self._steady(name)}
        if not is_layer(thing) and not isinstance(thing, tf.Module):
            return attribute or f"{link.path}/{type(thing).__name__}".lstrip("/"), set()
        source = keras_state.sole_input_of(thing) if is_keras(thing, "Layer") else None
        given = (
            {f"input {source.name}"} if source and not is_automatic(source.name, source) else set()
        )
        if not self._is_unnamed(thing):
            return self._steady(thing.name), {self._steady(thing.name), *given}
        if attribute:
            return attribute, given
        kind = _NUMBER.sub("", thing.name) + (f"({source.name})" if source and given else "")
        return f"{link.path}/{kind}".lstrip("/"), given

    def _variable_label(self, parent: LiveItem, link: Attribute) -> tuple[str, set[str]]:
        variable, attribute = link.thing, "" if link.in_list else link.path
        of_keras = is_keras(variable, "Variable")
        if of_keras and _is_of_keras(parent.thing) and id(variable) not in self._incidental:
            name = variable.name
        elif attribute:
            return attribute, set()
        else:
            name = "/".join(own_name_of(variable).split("/")[-2:])
        scope, _, name = self._steady(name).rpartition("/")
        if _NUMBER.sub("", name).lower() == "variable":
            chosen = was_chosen(variable) if of_keras else name.startswith("variable_")
            if not self._honours(chosen and name != "variable"):
                return attribute or f"{link.path}/variable".lstrip("/"), set()
        if scope:  # which may be the automatic name of a layer that is not under the root
            is_slot = of_keras and not variable.trainable
            if of_keras and self._honours(bool(_NUMBER.search(scope)) and not was_made_up(scope)):
                return f"{scope}/{name}", {scope}
            return f"{_NUMBER.sub('', scope)}/{_NUMBER.sub('', name) if is_slot else name}", set()
        return name, set() if is_optimizer(parent.thing) else {name}

    def _is_unnamed(self, thing: Trackable) -> bool:
        return is_automatic(thing.name, thing) and not self._honours(was_chosen(thing))

    def _honours(self, lookalike: bool) -> bool:
        """Returns whether to use a name that looks automatic, given whether the user chose it."""
        self.met_lookalike |= lookalike
        return lookalike and not self._by_looks

    def _steady(self, name: str) -> str:
        """Returns a name without the numbers of any automatic names that it was made from."""
        return self._automatic_name.sub(lambda found: _NUMBER.sub("", found[0]), name)

    def _add(self, thing: Trackable, name: Name) -> LiveItem:
        item = self._items[id(thing)] = LiveItem(thing, name, self._nodes.get(id(thing)))
        return item


def _is_of_keras(thing: Trackable) -> bool:
    return is_keras(thing, "Layer") or is_keras(thing, "Optimizer")


def _holds_incidentals(item: LiveItem) -> bool:
    """Returns whether an object is a metric, a random generator or a lookup, or is within one.

    What matters of a lookup is saved as its encoding.
    """
    kind = type(item.thing)
    is_metric = hasattr(kind, "update_state") and hasattr(kind, "result")
    is_random = isinstance(item.thing, tf.random.Generator)
    return item.incidental or is_metric or is_random or kind_of(item.thing) == VOCABULARY
