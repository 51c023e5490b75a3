"""Saving and loading what layers and optimizers keep outside their variables.

That is the encodings of preprocessing layers, and where a learning-rate schedule began. A trace
holds these as constants, so loading them makes some traces *stale*.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from psclient.checkpoints.manifest import SavedEncoding, SavedNote
from psclient.checkpoints.names import LiveItem
from psclient.checkpoints.transfers import client_device
from psclient.tfcompat.keras import preprocessing
from psclient.tfcompat.keras.preprocessing import Encoding
from psclient.tfcompat.keras.schedules import schedule_start, start_schedule_at
from psclient.tfcompat.keras.state import is_layer, is_optimizer
from psclient.tfcompat.variables import handle_of
from psclient.variables.registry import variable_registry


def take_notes(items: Sequence[LiveItem]) -> tuple[list[SavedNote], dict[str, np.ndarray]]:
    """Returns a note of each of `items` that needs one, and the arrays for their keys."""
    arrays: dict[str, np.ndarray] = {}

    def key_of(array: np.ndarray | None) -> str | None:
        if array is None:
            return None
        arrays[key := f"_PSCLIENT_ENCODING/{len(arrays)}"] = array
        return key

    notes, empty = [], empty_holders(items)
    for item in items:
        note = SavedNote(item.name, item.node, None, schedule_start(item.thing) or 0, item in empty)
        if found := preprocessing.encoding_of(item.thing):
            keys = key_of(found.values), key_of(found.weights)
            note.encoding = SavedEncoding(found.kind, found.settings, *keys)
        if note.encoding or note.schedule_start or note.is_empty:
            notes.append(note)
    return notes, arrays


def empty_holders(items: Sequence[LiveItem]) -> set[LiveItem]:
    """Returns the layers that are not built, and the plain modules, that hold no state yet."""
    paths = [item.name.path.split("/") for item in items if item.is_model_state]
    filled = {above for path in paths for above in itertools.accumulate(path, "{}/{}".format)}
    return {
        item
        for item in items
        if item.name.path not in filled and not item.incidental and not is_optimizer(item.thing)
        if (not item.thing.built if is_layer(item.thing) else isinstance(item.thing, tf.Module))
    }


def load_notes(
    items: Sequence[LiveItem],
    loaded: Iterable[LiveItem],
    encodings: Mapping[LiveItem, Encoding],
    schedule_starts: Mapping[LiveItem, int],
    strategy: tf.distribute.Strategy,
) -> list[Any]:
    """Gives layers their encodings and optimizers their starts, once their variables are `loaded`.

    Returns:
        If that has changed anything, the tensors of `items` by which to know a stale trace.
    """
    constants = [each for item in items for each in preprocessing.constants_of(item.thing)]
    with tf.device(client_device()):  # so that no restart of a ps loses them
        layers = {id(item.layer): item.layer for item in loaded}.values()
        changes = sum(map(preprocessing.use_statistics, layers))
    for item, encoding in encodings.items():
        now = preprocessing.encoding_of(item.thing)
        if now and encoding.values is not None and not now.has_values_of(encoding):
            changes += 1
            with strategy.scope():  # in which each worker gets a copy of a lookup's table
                preprocessing.set_encoding(item.thing, encoding)
    for item in items if encodings else ():
        preprocessing.note_adapted(item.thing)
    for item, start in schedule_starts.items():
        if schedule_start(item.thing) not in (None, start):
            changes += 1
            start_schedule_at(item.thing, start)
    if not changes:
        return []
    entries = variable_registry().entries_of(item.thing for item in items)
    return [*constants, *(handle_of(part.owner) for entry in entries for part in entry.parts)]
