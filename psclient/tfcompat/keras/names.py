"""Telling a name that Keras made up from the same text as a name that the user chose.

Covered by `test_a_chosen_name_is_honoured_although_it_looks_automatic`.
"""

from __future__ import annotations

import functools
import importlib
import re
import sys

from psclient.kinds import Trackable
from psclient.tfcompat.heap import instances_of
from psclient.tfcompat.keras.state import is_keras, is_layer

_made: dict[int, str] = {}  # by id. A layer keeps the very string, and so does its clone.
_made_texts: set[str] = set()


@functools.cache
def record_automatic_names() -> None:
    """Notes each name that Keras 3 makes up from now on. Earlier names count as made up."""
    keras, naming = sys.modules["keras"], importlib.import_module("keras.src.utils.naming")
    uniquify = naming.uniquify

    def note(name: str) -> str:
        _made[id(name)] = name
        _made_texts.add(name)
        return name

    naming.uniquify = lambda name: note(uniquify(name))  # type: ignore[attr-defined]
    if naming.global_state.get_global_attribute("object_name_uids"):
        for thing in instances_of((keras.Layer, keras.Variable)):
            note(getattr(thing, "name", ""))


def was_made_up(text: str) -> bool:
    """Returns whether Keras may have given this name to anything."""
    return text in _made_texts or not _is_recording()


def was_chosen(thing: Trackable) -> bool:
    """Returns whether the user named a layer, a module or a variable whose name looks automatic."""
    name = thing.name
    if inner := re.fullmatch(r"(?:forward|backward)_(.*)", name):  # as `Bidirectional` names them
        return is_keras(thing, "Layer") and not was_made_up(inner[1])
    if is_keras(thing, "Layer") or is_keras(thing, "Variable"):
        return _is_recording() and id(name) not in _made
    if is_layer(thing):
        return name in importlib.import_module("tf_keras.src.backend").OBSERVED_NAMES
    return bool(re.search(r"_\d+$", name))  # TensorFlow puts no number on a module's name


def _is_recording() -> bool:
    return bool(record_automatic_names.cache_info().currsize)
