"""Writing the variables of a SavedModel as those of a checkpoint are written, a little at a time.

Training pauses meanwhile, so all the values are from one moment. This serves
`tf.saved_model.save`, and so Keras's `export`, also after the client has closed.
"""

from __future__ import annotations

import contextlib
import copy
import os
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import tensorflow as tf
from absl import logging

from psclient import paths
from psclient.checkpoints import manifest
from psclient.checkpoints.dynamic_tables import write_tables
from psclient.checkpoints.transfers import CLIENT_DEVICE, CheckpointFiles, write_entries
from psclient.kinds import Trackable
from psclient.process_state import PROCESS
from psclient.tfcompat.checkpoints import GRAPH_KEY, is_mutable_table
from psclient.tfcompat.context import connected_spec
from psclient.tfcompat.export import intercept_export
from psclient.tfcompat.keras.state import storage_of
from psclient.tfcompat.patches import own_executor
from psclient.variables.entries import VariablePart
from psclient.variables.registry import variable_registry
from psclient.variables.stored.dynamic import table_of
from psclient.variables.stored.variable import StoredPart


def take_over_exports() -> None:
    """Has psclient write each SavedModel that has a variable on a ps or in a store, from now on."""
    intercept_export(_write)


def _write(
    view: Any,
    objects: Sequence[Trackable],
    path: str,
    options: tf.train.CheckpointOptions,
    by_tensorflow: Callable[[], object],
) -> bool:
    """Writes the state of a SavedModel's objects to `path`. See `VariablesWriter`."""
    on_ps = {id(thing): parts for thing in objects if (parts := _parts_to_write(thing))}
    has_dynamic = any(table_of(storage_of(thing)) for thing in objects)
    # A user's own way of sharding needs every tensor at once.
    if not on_ps or (options.experimental_sharding_callback and not has_dynamic):
        changes = on_ps or any(map(is_mutable_table, objects))
        with PROCESS.at_rest() if changes else contextlib.nullcontext():
            by_tensorflow()
        return False
    path = path if paths.is_url(path) else os.path.abspath(path)
    with PROCESS.at_rest(), own_executor(), _scratch_folder(path) as scratch:
        # TensorFlow passes over a variable with no value, such as the stand-in for a whole table.
        ours = {key for key, parts in on_ps.items() if all(part.has_value() for part in parts)}
        options = copy.copy(options)
        if not options.experimental_io_device and not connected_spec():
            options.experimental_io_device = "CPU:0"
        elif not options.experimental_io_device:
            devices = {part.device for parts in on_ps.values() for part in parts}
            options.experimental_io_device = _choose_io_device(devices, scratch)
        files = CheckpointFiles(scratch, options.experimental_io_device)
        graph = files.add_all_but(view, (), lambda thing: id(thing) in ours, options)
        variables = {}
        for thing, node in zip(graph.objects, graph.proto.nodes, strict=True):
            if id(thing) in ours and (key := manifest.variable_key(node)):
                variables[key] = thing
                node.attributes[0].full_name = variable_registry().entry_of(thing).name
        by_id = {k: storage_of(each) for k, each in variables.items() if table_of(storage_of(each))}
        entries = {
            k: variable_registry().entry_of(variables[k]) for k in variables if k not in by_id
        }
        write_entries(files, entries, read_whole=True)
        write_tables(files, by_id, for_export=True)
        _delete_former_export(path)
        files.finish(path, {GRAPH_KEY: graph.proto.SerializeToString()})
    return True


def _parts_to_write(thing: Trackable) -> list[VariablePart]:
    """Returns the parts of a plain variable that is on the ps tasks or in a store, or else none."""
    parts = [part for entry in variable_registry().entries_of([thing]) for part in entry.parts]
    return (
        parts
        if all(part.task.job == "ps" or isinstance(part, StoredPart) for part in parts)
        else []
    )


@contextlib.contextmanager
def _scratch_folder(path: str) -> Iterator[str]:
    scratch = f"{path}_temp_{uuid.uuid4().hex}"
    tf.io.gfile.makedirs(scratch)
    try:
        yield scratch
    finally:
        with contextlib.suppress(tf.errors.OpError):  # a ps that was given up may be writing there
            tf.io.gfile.rmtree(scratch)


def _choose_io_device(devices: Collection[str], scratch: str) -> str | None:
    """Returns `None` if each device can see the folder `scratch`, and otherwise the client's."""
    probe = os.path.join(scratch, "probe")
    with tf.io.gfile.GFile(probe, "w") as file:
        file.write("probe")
    if all(_can_see(device, probe) for device in devices):
        return None
    text = "A ps cannot see %s, so the export will pass through the client."
    logging.warning(text, os.path.dirname(scratch))
    return CLIENT_DEVICE


def _can_see(device: str, file: str) -> bool:
    with tf.device(device):
        return bool(tf.size(tf.raw_ops.MatchingFiles(pattern=file)))


def _delete_former_export(path: str) -> None:
    """Deletes the files of an earlier export to `path`, which may have had more data files."""
    folder, name = os.path.split(path)
    for file in tf.io.gfile.listdir(folder):
        if file == f"{name}.index" or file.startswith(f"{name}.data-"):
            tf.io.gfile.remove(os.path.join(folder, file))
