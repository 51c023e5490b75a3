"""Checking that a checkpoint has all of a model's state, and nothing that the model has lost."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from psclient.checkpoints.matching import Matching
from psclient.checkpoints.names import LiveItem, Name, listed
from psclient.tfcompat.keras.preprocessing import encoding_of
from psclient.tfcompat.keras.state import is_layer


def incompleteness(
    matching: Matching, unbuilt: Collection[Name], within: Collection[Name] | None
) -> str | None:
    """Returns why a restore would not give the saved model, in words that follow "it".

    Args:
        unbuilt: The layers and modules that may yet make variables.
        within: If given, only state inside these is required, since the rest has been checked.
    """
    return (
        _lacking(matching, within)
        or _surplus(matching, unbuilt)
        or _other_encoding(matching)
        or _other_optimizer(matching)
    )


def swapped_layer(matching: Matching) -> str | None:
    """Returns what is in the place of an unbuilt layer, if that has another name."""
    awaited = {item.node: item for item in matching.unmatched_saved()}
    for number, layer in matching.at_place.items():
        for child in matching.saved.graph.nodes[number].children if is_layer(layer.thing) else ():
            item = awaited.get(child.node_id)
            if item and not layer.thing.built and layer.name.contradicts(item.name):
                return (
                    f"has {item.name.path} in the place of {layer.name.path}. Build the model "
                    "first, so that its layers can be matched by name."
                )
    return None


def is_within(name: Name, holders: Iterable[Name]) -> bool:
    return any(map(name.is_inside, holders))


def _lacking(matching: Matching, within: Collection[Name] | None) -> str | None:
    missing = [live for live in matching.unmatched_live() if live.is_model_state]
    if matching.saved.describes_layers:
        noted = {live for live, note in matching.notes.items() if note.encoding}
        missing += [live for live in matching.live if live not in noted and encoding_of(live.thing)]
    # What had no variables when it was saved starts as it would have then.
    was_empty = [live.name for live, note in matching.notes.items() if note.is_empty]
    missing = [
        live
        for live in missing
        if live.name.path != "save_counter" and not is_within(live.name, was_empty)
        if within is None or (is_within(live.name, within) and _had_weights(live, matching))
    ]
    if not missing:
        return None
    spare = [i for i in matching.unmatched_saved() if i.key and not (i.slot_of or i.incidental)]
    others = f" It has {_names(spare)}, which nothing here matches." if spare else ""
    return (
        f"has no value for {_names(missing)}.{others} Was it saved from another model, or under "
        "other keyword names?"
    )


def _had_weights(live: LiveItem, matching: Matching) -> bool:
    """Returns whether a variable's model had been built when it was saved, or may have been."""
    saved = matching.saved
    if saved.describes_layers:
        return True
    own = {item for each, item in matching.pairs.items() if each.in_optimizer}
    items = [item for item in saved.items if item.key and not item.incidental and item not in own]
    return _keyword(live.name) in {_keyword(item.name) for item in items}


def _surplus(matching: Matching, unbuilt: Collection[Name]) -> str | None:
    keywords = {_keyword(live.name) for live in matching.live}
    spare = [
        item
        for item in matching.unmatched_saved()
        if item.of_layer and _keyword(item.name) in keywords and not is_within(item.name, unbuilt)
    ]
    return f"has {_names(spare)}, which this model lacks." if spare else None


def _other_encoding(matching: Matching) -> str | None:
    for live, note in matching.notes.items():
        if note.encoding and (now := encoding_of(live.thing)):
            if change := now.changed_settings(matching.saved.encoding_of(note.name.path)):
                return f"has {note.name.path} with other settings: {change}."
    return None


def _other_optimizer(matching: Matching) -> str | None:
    """Finds a slot that has no value, although another kind of optimizer has trained its variable.

    If none has, the slot rightly starts from its initial value.
    """
    kinds = dict(item.slot_of for item in matching.unmatched_saved() if item.slot_of)
    for live in matching.unmatched_live() if matching.saved.rules.knows_slots else ():
        if live.slot_of and (owner := matching.pairs.get(live.slot_of[0])) and owner.key in kinds:
            kind = ".".join(filter(None, kinds[owner.key]))
            return f"has no value for {live.name.path}, since it was saved with {kind} instead."
    return None


def _keyword(name: Name) -> str:
    return name.path.partition("/")[0]


def _names(items: list[Any]) -> str:
    return listed([item.name.path for item in items])
