"""Writing one checkpoint, in TensorFlow's own format.

Each ps writes its own variables, a few tens of MB at a time, into files that are then merged by
name. These are plain ops. `tf.train.Checkpoint` would trace a new function for every save, and
servers never free all that a function took.
"""

from __future__ import annotations

import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from psclient.checkpoints import manifest
from psclient.checkpoints.dynamic_tables import keys_of_tables, write_tables
from psclient.checkpoints.manifest import SavedItem, TableKeys
from psclient.checkpoints.names import LiveItem
from psclient.checkpoints.naming import name_objects
from psclient.checkpoints.transfers import CLIENT_DEVICE, write_variables
from psclient.tfcompat.checkpoints import GRAPH_KEY, ObjectGraph, has_state, save_all_but
from psclient.tfcompat.keras.state import storage_of
from psclient.tfcompat.variables import is_plain_variable
from psclient.variables.registry import REGISTRY


class CheckpointFiles:
    """The files of one checkpoint while it is written in the folder `scratch`."""

    def __init__(self, scratch: str, io_device: str | None) -> None:
        self._scratch = scratch
        self._io_device = io_device
        self._prefixes: list[str] = []

    def add_all_but(
        self,
        root: Any,
        hidden: Sequence[Any],
        is_left_out: Callable[[Any], bool],
        options: tf.train.CheckpointOptions,
    ) -> ObjectGraph:
        """Has TensorFlow write the state under `root`, without some variables."""
        graph, wrote_any = save_all_but(root, hidden, is_left_out, self._new_prefix(), options)
        if not wrote_any:
            self._prefixes.pop()
        return graph

    def add_variables(self, variables: Mapping[str, Any]) -> None:
        """Writes each variable under its key."""
        entries = {key: REGISTRY.entry_of(storage_of(each)) for key, each in variables.items()}
        write_variables(entries, self._new_prefix, self._io_device)

    def add_tables(self, keys: Mapping[LiveItem, str]) -> None:
        """Writes the rows in use of each variable or slot of a dynamic table, under its key."""
        write_tables(keys, self._new_prefix, self._io_device)

    def finish(self, path: str, texts: Mapping[str, str | bytes]) -> None:
        """Writes each text under its key, and makes all the files into the checkpoint `path`."""
        with tf.device(self._io_device or CLIENT_DEVICE):
            tf.raw_ops.SaveV2(
                prefix=self._new_prefix(),
                tensor_names=list(texts),
                shape_and_slices=[""] * len(texts),
                tensors=[tf.constant(text) for text in texts.values()],
            )
            tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=self._prefixes, destination_prefix=path, delete_old_dirs=False
            )

    def _new_prefix(self) -> str:
        self._prefixes.append(os.path.join(self._scratch, uuid.uuid4().hex))
        return self._prefixes[-1]


def write_checkpoint(
    root: tf.train.Checkpoint,
    path: str,
    scratch: str,
    saved_at: float,
    options: tf.train.CheckpointOptions,
) -> None:
    """Writes all that is under `root` to `path`, by way of the folder `scratch`."""

    def is_ours(thing: Any) -> bool:  # a user's own way of sharding needs every tensor at once
        return is_plain_variable(storage_of(thing)) and not options.experimental_sharding_callback

    files = CheckpointFiles(scratch, options.experimental_io_device)
    _, hidden, items = name_objects(root)
    graph = files.add_all_but(root, hidden, is_ours, options).proto
    keys = _assign_keys(graph, items)
    ours = {
        item: key
        for item, key in keys.items()
        if key and (item.node is None or is_ours(item.thing))
    }
    tables = keys_of_tables(ours)
    files.add_variables({key: item.thing for item, key in ours.items() if item not in tables})
    files.add_tables({item: ours[item] for item in tables})
    described = manifest.encode(saved_at, _describe(keys, tables))
    files.finish(path, {GRAPH_KEY: graph.SerializeToString(), manifest.MANIFEST_KEY: described})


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
    keys: dict[LiveItem, str | None], tables: dict[LiveItem, TableKeys]
) -> list[SavedItem]:
    saved = []
    for item, key in keys.items():
        owner_key = keys.get(item.slot_of[0]) if item.slot_of else None
        slot_of = (owner_key, item.slot_of[1]) if item.slot_of and owner_key else None
        saved.append(
            SavedItem(item.name, item.node, key, slot_of, item.incidental, tables.get(item))
        )
    return saved
