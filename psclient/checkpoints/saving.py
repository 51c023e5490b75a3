"""Writing one checkpoint, in TensorFlow's own format.

Each ps writes its own variables, a few tens of MB at a time, into files that are then merged by
name. These are plain ops. `tf.train.Checkpoint` would trace a new function for every save, and
servers never free all that a function took.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from psclient.checkpoints import manifest
from psclient.checkpoints.dynamic_tables import check_whole, keys_of_tables, write_tables
from psclient.checkpoints.layouts import Layout, layouts_of
from psclient.checkpoints.manifest import Manifest, SavedItem, SavedNote, TableKeys
from psclient.checkpoints.names import LiveItem
from psclient.checkpoints.naming import NamedObjects
from psclient.checkpoints.notes import take_notes
from psclient.checkpoints.saved import SavedCheckpoint
from psclient.checkpoints.transfers import CheckpointFiles, save_tensors, write_entries
from psclient.kinds import Trackable, Variable
from psclient.tfcompat.checkpoints import GRAPH_KEY, has_state
from psclient.tfcompat.keras.state import storage_of
from psclient.tfcompat.variables import is_plain_variable, parts_of
from psclient.variables.registry import variable_registry
from psclient.variables.stored.dynamic import table_of

_CHECKED_BY_SUM = 1 << 18  # elements, above which a sum saves more than its further ops cost


class NotFiniteError(ValueError):
    """A trainable variable holds a NaN or an infinity, so it is not saved."""


class Leftovers(NamedTuple):
    """What a restored checkpoint still holds for layers and optimizers that are not built.

    Attributes:
        owners: The variable that each key of `saved` was restored to.
    """

    saved: SavedCheckpoint
    items: list[SavedItem]
    notes: list[SavedNote]
    owners: dict[str, Variable]


def write_checkpoint(
    root: tf.train.Checkpoint,
    named: NamedObjects,
    path: str,
    scratch: str,
    options: tf.train.CheckpointOptions,
    manifest_so_far: Manifest,
    leftovers: Leftovers | None,
) -> None:
    """Writes all that is under `root` to `path` by way of the folder `scratch`."""

    def is_ours(thing: Trackable) -> bool:
        # A user's own way of sharding needs every tensor at once.
        leaves = options.experimental_sharding_callback and not table_of(storage_of(thing))
        return is_plain_variable(storage_of(thing)) and not leaves

    files = CheckpointFiles(scratch, options.experimental_io_device)
    _, hidden, items = named
    check_whole(items)
    graph = files.add_all_but(root, hidden, is_ours, options).proto
    keys = _assign_keys(graph, items)
    weights = {key: item for item, key in keys.items() if key and item.is_weight}
    files.check = functools.partial(_check_finite, weights)
    ours = {
        item: key
        for item, key in keys.items()
        if key and (item.node is None or is_ours(item.thing))
    }
    for key, item in weights.items():
        if item not in ours:  # TensorFlow has written it
            for part in parts_of(stored := storage_of(item.thing)) or [stored]:
                with tf.device(part.device):
                    files.check([key], [tf.convert_to_tensor(part)])
    tables = keys_of_tables(ours)
    entry_of = variable_registry().entry_of
    write_entries(files, {key: entry_of(i.thing) for i, key in ours.items() if i not in tables})
    write_tables(files, {ours[item]: storage_of(item.thing) for item in tables})
    described, (noted, arrays) = _describe(keys, tables, layouts_of(items).of), take_notes(items)
    if leftovers:
        kept, kept_notes = _carry_over(leftovers, files, keys)
        described += kept
        for note in noted:
            note.is_empty &= not any(item.name.is_inside(note.name) for item in kept)
        noted += kept_notes
    text = manifest.encode(manifest_so_far._replace(items=described, notes=noted))
    files.finish(
        path, {GRAPH_KEY: graph.SerializeToString(), manifest.MANIFEST_KEY: text, **arrays}
    )


def _check_finite(
    weights: Mapping[str, LiveItem], keys: Sequence[str], values: Sequence[tf.Tensor]
) -> None:
    """Raises if any of `values` that belongs to `weights` is not finite. Each stays on its task."""
    for key, value in zip(keys, values, strict=True):
        if key in weights and value.dtype.is_floating and not _is_finite(value):
            raise NotFiniteError(
                f"{weights[key].name.path} is not finite, so no checkpoint was saved, and the "
                "earlier ones are kept. Look for a NaN in the data, or lower the learning rate. "
                "If the variable is not a weight, make it with trainable=False."
            )


def _is_finite(value: tf.Tensor) -> bool:
    """Checks a large tensor's sum first. That is ten times as fast, but the sum may overflow."""
    with tf.device(value.device):
        is_large = value.shape.num_elements() > _CHECKED_BY_SUM
        for each in (tf.reduce_sum(value), value) if is_large else (value,):
            with contextlib.suppress(tf.errors.InvalidArgumentError):
                tf.raw_ops.CheckNumerics(tensor=each, message="A weight")
                return True
    return False


def _carry_over(
    leftovers: Leftovers, files: CheckpointFiles, keys: Mapping[LiveItem, str | None]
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
        for stored in saved.slices_of(key):
            with tf.device(files.device):
                piece = saved.read([stored])
            save_tensors(files.device, files.new_prefix(), [new_key], [stored.slice_spec], piece)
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


def _assign_keys(graph: Any, items: list[LiveItem]) -> dict[LiveItem, str | None]:
    """Returns the items that have state, each with its key if it is a variable."""
    keys: dict[LiveItem, str | None] = {}
    for item in items:
        if item.node is not None and has_state(node := graph.nodes[item.node]):
            keys[item] = manifest.variable_key(node)
            if keys[item] and item.is_variable:
                node.attributes[0].full_name = item.own_name
        elif item.is_variable and is_plain_variable(storage_of(item.thing)):
            keys[item] = f"_PSCLIENT/{len(keys)}/{item.name.path}"
        elif item.is_variable and item.node is None:
            raise ValueError(
                f"Cannot save {item.name.path}, which has no value yet or is a kind of variable "
                "that psclient does not know. No checkpoint has been written."
            )
    return keys


def _describe(
    keys: Mapping[LiveItem, str | None],
    tables: Mapping[LiveItem, TableKeys],
    layouts: Mapping[LiveItem, Layout],
) -> list[SavedItem]:
    saved = []
    for live, key in keys.items():
        item = SavedItem(live.name, live.node, key, incidental=live.incidental)
        if live.slot_of and (owner_key := keys.get(live.slot_of[0])):
            item.slot_of = owner_key, live.slot_of[1]
        item.table, item.layout = tables.get(live), layouts.get(live)
        item.of_layer = live.is_model_state and live.layer is not None
        saved.append(item)
    return saved
