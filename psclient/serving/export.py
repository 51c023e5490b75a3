"""Writing the variables of a SavedModel as those of a checkpoint are written, a little at a time.

Training pauses only to mark the moment that all the values are from. This serves
`tf.saved_model.save`, and so Keras's `export`, also after the client has closed.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf
from absl import logging

from psclient import paths, termination
from psclient.checkpoints import manifest, storage
from psclient.checkpoints.bundle_writer import BundleWriter
from psclient.checkpoints.ordinary_state import OrdinaryState
from psclient.checkpoints.transfers import THROUGH_CLIENT, Route
from psclient.kinds import Trackable
from psclient.process_state import PROCESS
from psclient.serving.served_tables import ExportedTables
from psclient.tfcompat.checkpoints import GRAPH_KEY, ObjectGraph, is_mutable_table, object_graph
from psclient.tfcompat.context import connected_spec
from psclient.tfcompat.export import intercept_export
from psclient.tfcompat.keras.state import storage_of
from psclient.tfcompat.patches import own_executor
from psclient.variables.entries import VariablePart
from psclient.variables.registry import variable_registry
from psclient.variables.stored.dynamic import table_of
from psclient.variables.stored.variable import StoredPart, StoredVariable

Taker = Callable[["VariablesWrite"], object]

_taker: contextvars.ContextVar[Taker | None] = contextvars.ContextVar("taker", default=None)


def take_over_exports() -> None:
    """Has psclient write each SavedModel that has a variable on a ps or in a store, from now on."""
    intercept_export(_write)


@contextlib.contextmanager
def variables_left_to(taker: Taker) -> Iterator[None]:
    """Has an export in the block write no variables, and give `taker` what would write them."""
    take_over_exports()
    token = _taker.set(taker)
    try:
        yield
    finally:
        _taker.reset(token)


class VariablesWrite(contextlib.ExitStack):
    """The state of a SavedModel's objects while it is written, within a `with` block.

    `prepare` does all that needs no pause. `mark` needs one, and `finish` may run in any thread.

    Attributes:
        stored: The variables that are in a store, once it is prepared.
    """

    def __init__(
        self,
        view: Any,
        objects: Sequence[Trackable],
        path: str,
        options: tf.train.CheckpointOptions,
    ) -> None:
        super().__init__()
        self._view, self._objects, self._options = view, objects, options
        self._path = path if paths.is_url(path) else os.path.abspath(path)
        self.parts = {id(thing): parts for thing in objects if (parts := _parts_to_write(thing))}

    def prepare(self, weights: Mapping[int, str], *, has_room: bool) -> None:
        """Finds the route, and tells the stores what is coming.

        Args:
            weights: The name of each stored variable that must be finite, by its id.
            has_room: As for `ExportedTables`.
        """
        scratch = self.enter_context(_scratch_folder(self._path))
        # TensorFlow passes over a variable with no value, such as the stand-in for a whole table.
        self._ours = {key for key, own in self.parts.items() if all(p.has_value() for p in own)}
        parts = [part for own in self.parts.values() for part in own]
        self.route = route = _choose_route(parts, scratch, self._options)
        variables = _by_key(object_graph(self._view), self._ours)
        inner = {key: storage_of(each) for key, each in variables.items()}
        in_store = {key: each for key, each in inner.items() if isinstance(each, StoredVariable)}
        self._entries = {key: variable_registry().entry_of(each) for key, each in variables.items()}
        others = {key: entry for key, entry in self._entries.items() if key not in in_store}
        self._ordinary = OrdinaryState(
            scratch, route, self._options, others, self._objects, read_whole=True
        )
        self.callback(self._ordinary.close)
        checked = {key: weights[id(each)] for key, each in in_store.items() if id(each) in weights}
        self.stored = ExportedTables(in_store, checked, has_room=has_room)
        self._new = os.path.join(scratch, os.path.basename(self._path))
        writer = BundleWriter(self._new, self.stored.sizes, is_direct=route.is_direct)
        self._files = self.enter_context(writer)
        self.stored.prepare()

    def mark(self) -> None:
        """Takes the snapshots of the stores, and writes all other state. No step may run."""
        self._graph = self._ordinary.write_objects(self._view, (), lambda x: id(x) in self._ours)
        self.enter_context(self.stored.frozen(self._files.save))
        self._ordinary.write_variables(self._files, lambda keys, values: None)

    def finish(self) -> int:
        """Writes the rest, and returns how many bytes the variables take."""
        files, proto = self._files, self._graph.proto
        for node in proto.nodes:
            if (key := manifest.variable_key(node)) in self._entries:
                node.attributes[0].full_name = self._entries[key].name
        self._ordinary.gather(files)
        self._ordinary.copy_small(files)
        self.stored.choose_rows({})
        for key, value in self.stored.fetch_small().items():
            files.add_array(key, value)
        self.stored.write(files)
        files.add_text(GRAPH_KEY, proto.SerializeToString())
        size = files.finish()
        _replace_former_export(self._path, self._new)
        return size


def _write(
    view: Any,
    objects: Sequence[Trackable],
    path: str,
    options: tf.train.CheckpointOptions,
    by_tensorflow: Callable[[], object],
) -> bool:
    """Writes the state of a SavedModel's objects to `path`. See `VariablesWriter`."""
    write = VariablesWrite(view, objects, path, options)
    if taker := _taker.get():
        taker(write)
        return True
    has_dynamic = any(table_of(storage_of(thing)) for thing in objects)
    # A user's own way of sharding needs every tensor at once.
    if not write.parts or (options.experimental_sharding_callback and not has_dynamic):
        changes = write.parts or any(map(is_mutable_table, objects))
        with PROCESS.at_rest() if changes else contextlib.nullcontext():
            by_tensorflow()
        return False
    with PROCESS.naming_lost_ps(), own_executor(), termination.unbroken_write(), write:
        write.prepare({}, has_room=False)
        with PROCESS.at_rest():
            write.mark()
        write.finish()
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
