"""Writing one checkpoint, in TensorFlow's own format.

Each ps writes its own variables, a few parts at a time, into files that are then merged by name.
These are plain ops. `tf.train.Checkpoint` would trace a new function for every save, and servers
never free all that a function took.
"""

from __future__ import annotations

import functools
import os
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from psclient.checkpoints import manifest
from psclient.checkpoints.manifest import SavedItem
from psclient.checkpoints.names import LiveItem
from psclient.checkpoints.naming import name_objects
from psclient.checkpoints.transfers import CLIENT_DEVICE, in_batches, run_by_device
from psclient.rpc import tensors
from psclient.tfcompat.checkpoints import GRAPH_KEY, has_state, save_all_but
from psclient.tfcompat.keras_state import storage_of
from psclient.tfcompat.variables import is_plain_variable
from psclient.variables.entries import VariablePart
from psclient.variables.registry import REGISTRY


class _Slice(NamedTuple):
    """One part of a variable, and where it goes in the checkpoint."""

    part: VariablePart
    key: str
    spec: str


def write_checkpoint(
    root: tf.train.Checkpoint,
    path: str,
    scratch: str,
    saved_at: float,
    options: tf.train.CheckpointOptions,
) -> None:
    """Writes all that is under `root` to `path`, by way of the folder `scratch`."""

    def new_prefix() -> str:
        prefixes.append(os.path.join(scratch, uuid.uuid4().hex))
        return prefixes[-1]

    def is_ours(thing: Any) -> bool:  # a user's own way of sharding needs every tensor at once
        return is_plain_variable(storage_of(thing)) and not options.experimental_sharding_callback

    prefixes: list[str] = []
    _, hidden, items = name_objects(root)
    graph, wrote_any = save_all_but(root, hidden, is_ours, new_prefix(), options)
    if not wrote_any:
        prefixes.clear()
    keys = _assign_keys(graph, items)
    variables = {
        key: item.thing
        for item, key in keys.items()
        if key and (item.node is None or is_ours(item.thing))
    }
    io_device = options.experimental_io_device
    run_by_device(
        (io_device or device, functools.partial(_write, batch, new_prefix(), io_device or device))
        for device, batch in _batches(variables)
    )
    texts = [graph.SerializeToString(), manifest.encode(saved_at, _describe(keys))]
    with tf.device(io_device or CLIENT_DEVICE):
        tf.raw_ops.SaveV2(
            prefix=new_prefix(),
            tensor_names=[GRAPH_KEY, manifest.MANIFEST_KEY],
            shape_and_slices=["", ""],
            tensors=[tf.constant(text) for text in texts],
        )
        tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=prefixes, destination_prefix=path, delete_old_dirs=False
        )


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


def _describe(keys: dict[LiveItem, str | None]) -> list[SavedItem]:
    saved = []
    for item, key in keys.items():
        owner_key = keys.get(item.slot_of[0]) if item.slot_of else None
        slot_of = (owner_key, item.slot_of[1]) if item.slot_of and owner_key else None
        saved.append(SavedItem(item.name, item.node, key, slot_of, item.incidental))
    return saved


def _batches(variables: dict[str, Any]) -> Iterator[tuple[str, list[_Slice]]]:
    """Yields the parts that go into one file, with the device that holds them."""
    by_device: dict[str, list[_Slice]] = {}
    for key, variable in variables.items():
        entry = REGISTRY.entry_of(storage_of(variable))
        for number, part in enumerate(entry.parts):
            own = by_device.setdefault(tensors.device_of(part.task), [])
            own.append(_Slice(part, key, entry.slice_spec(number)))
    for device, slices in by_device.items():
        for batch in in_batches(slices, lambda each: each.part.bytes):
            yield device, batch


def _write(batch: list[_Slice], prefix: str, device: str) -> None:
    parts, keys, specs = zip(*batch, strict=True)
    values = [part.read() for part in parts]
    with tf.device(device):
        tf.raw_ops.SaveV2(prefix=prefix, tensor_names=keys, shape_and_slices=specs, tensors=values)
