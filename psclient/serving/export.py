"""Writing the variables of a SavedModel as those of a checkpoint are written, a little at a time.

Training pauses only to mark the moment that all the values are from. This serves
`tf.saved_model.save`, and so Keras's `export`, also after the client has closed.
"""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import tensorflow as tf
from absl import logging

from psclient import paths, termination
from psclient.checkpoints import manifest, storage
from psclient.checkpoints.bundle_writer import BundleWriter
from psclient.checkpoints.ordinary_state import OrdinaryState
from psclient.checkpoints.stored_state import StoredState
from psclient.checkpoints.transfers import THROUGH_CLIENT, Route
from psclient.kinds import Trackable
from psclient.process_state import PROCESS
from psclient.tfcompat.checkpoints import GRAPH_KEY, ObjectGraph, is_mutable_table, object_graph
from psclient.tfcompat.context import connected_spec
from psclient.tfcompat.export import intercept_export
from psclient.tfcompat.keras.state import storage_of
from psclient.tfcompat.patches import own_executor
from psclient.variables.entries import VariablePart
from psclient.variables.registry import variable_registry
from psclient.variables.stored.dynamic import table_of
from psclient.variables.stored.variable import StoredPart, StoredVariable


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
    with PROCESS.naming_lost_ps(), own_executor(), contextlib.ExitStack() as stack:
        stack.enter_context(termination.unbroken_write())
        scratch = stack.enter_context(_scratch_folder(path))
        # TensorFlow passes over a variable with no value, such as the stand-in for a whole table.
        ours = {key for key, parts in on_ps.items() if all(part.has_value() for part in parts)}
        route = _choose_route(
            [part for parts in on_ps.values() for part in parts], scratch, options
        )
        variables = _by_key(object_graph(view), ours)
        inner = {key: storage_of(each) for key, each in variables.items()}
        in_store = {key: each for key, each in inner.items() if isinstance(each, StoredVariable)}
        entries = {key: variable_registry().entry_of(each) for key, each in variables.items()}
        others = {key: entry for key, entry in entries.items() if key not in in_store}
        ordinary = OrdinaryState(scratch, route, options, others, objects, read_whole=True)
        stack.callback(ordinary.close)
        stored = StoredState(in_store, {}, for_export=True)
        new = os.path.join(scratch, os.path.basename(path))
        files = stack.enter_context(BundleWriter(new, stored.sizes, is_direct=route.is_direct))
        stored.prepare()
        with PROCESS.at_rest():
            graph = ordinary.write_objects(view, (), lambda thing: id(thing) in ours)
            stack.enter_context(stored.frozen(files.save, anchors=False))
            ordinary.write_variables(files, lambda keys, values: None)
        for node in graph.proto.nodes:
            if (key := manifest.variable_key(node)) in entries:
                node.attributes[0].full_name = entries[key].name
        ordinary.gather(files)
        ordinary.copy_small(files)
        stored.choose_rows({})
        for key, value in stored.fetch_small().items():
            files.add_array(key, value)
        stored.write(files)
        files.add_text(GRAPH_KEY, graph.proto.SerializeToString())
        files.finish()
        _replace_former_export(path, new)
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
    storage.make_folder(scratch)
    try:
        yield scratch
    finally:
        with contextlib.suppress(*storage.ERRORS):  # a ps that was given up may be writing there
            storage.delete_folder(scratch)


def _by_key(graph: ObjectGraph, ids: Collection[int]) -> dict[str, Trackable]:
    pairs = zip(graph.objects, map(manifest.variable_key, graph.proto.nodes), strict=True)
    return {key: thing for thing, key in pairs if key and id(thing) in ids}


def _choose_route(
    parts: Collection[VariablePart], scratch: str, options: tf.train.CheckpointOptions
) -> Route:
    """Returns the direct route if the task of each part can see the folder `scratch`."""
    if options.experimental_io_device or not connected_spec():
        return Route(chosen_device=options.experimental_io_device)
    storage.write(probe := os.path.join(scratch, "probe"), b"probe")
    if all(_can_see(device, probe) for device in {part.device for part in parts}):
        return Route(sorted({part.task.index for part in parts if part.task.job == "ps"}))
    text = "A ps cannot see %s, so the export will pass through the client."
    logging.warning(text, os.path.dirname(scratch))
    return THROUGH_CLIENT


def _can_see(device: str, file: str) -> bool:
    with tf.device(device):
        return bool(tf.size(tf.raw_ops.MatchingFiles(pattern=file)))


def _replace_former_export(path: str, new: str) -> None:
    """Moves the bundle `new` to `path`, where an earlier export may have had more data files."""

    def endings(prefix: str) -> list[str]:
        folder, name = os.path.split(prefix)
        own = filter(lambda file: file.startswith(f"{name}."), storage.names_in(folder))
        return sorted(file.removeprefix(name) for file in own)  # which puts the index last

    for ending in reversed(endings(path)):
        if ending.startswith((".index", ".data-")):
            storage.delete(path + ending)
    for ending in endings(new):
        storage.move(new + ending, path + ending)
