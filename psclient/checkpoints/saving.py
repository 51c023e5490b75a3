"""Writing one checkpoint or increment, in two phases: a pause to mark a moment, and the write."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from psclient.checkpoints import manifest
from psclient.checkpoints.bundle_writer import BundleWriter
from psclient.checkpoints.chain import Chain
from psclient.checkpoints.dynamic_tables import check_whole, keys_of_tables
from psclient.checkpoints.frozen_tables import NotFiniteError
from psclient.checkpoints.layouts import Layout, layouts_of
from psclient.checkpoints.leftovers import Leftovers, carry_over
from psclient.checkpoints.manifest import Manifest, SavedItem, TableKeys
from psclient.checkpoints.names import LiveItem
from psclient.checkpoints.naming import name_objects
from psclient.checkpoints.notes import take_notes
from psclient.checkpoints.ordinary_state import OrdinaryState
from psclient.checkpoints.stored_state import StoredState
from psclient.checkpoints.transfers import Route
from psclient.kinds import Trackable
from psclient.tfcompat.checkpoints import GRAPH_KEY, has_state
from psclient.tfcompat.keras.state import storage_of
from psclient.tfcompat.variables import is_plain_variable, parts_of
from psclient.variables.registry import variable_registry
from psclient.variables.stored.dynamic import table_of
from psclient.variables.stored.variable import StoredVariable

_MOST_TRIES = 20  # at describing objects that another thread is building
_CHECKED_BY_SUM = 1 << 18  # elements, above which a sum saves more than its further ops cost


class Source(NamedTuple):
    """Some objects, and how they are written.

    Attributes:
        checks: Whether to refuse weights that are not finite.
    """

    root: tf.train.Checkpoint
    options: tf.train.CheckpointOptions
    route: Route
    checks: bool = True

    def is_ours(self, thing: Trackable) -> bool:
        """Returns whether psclient writes something itself, and does not leave it to TensorFlow."""
        # A user's own way of sharding needs every tensor at once.
        leaves = self.options.experimental_sharding_callback and not table_of(storage_of(thing))
        return is_plain_variable(storage_of(thing)) and not leaves


class _Description:
    """All that a checkpoint says of some objects besides their values. No step changes it."""

    def __init__(self, source: Source) -> None:
        self.creations = variable_registry().creations
        named, self.hidden, self.items = name_objects(source.root)
        check_whole(self.items)
        self.object_count = len(named.objects)  # some are made anew for each graph
        # That graph has read no state, so it has a key for everything. A variable's is right.
        keyed = {item: key for item, key in _assign_keys(named.proto, self.items).items() if key}
        ours = {i: key for i, key in keyed.items() if i.node is None or source.is_ours(i.thing)}
        weights = {key: item for item, key in keyed.items() if item.is_weight and source.checks}
        self.weights = {key: item.name.path for key, item in weights.items()}
        self.left_weights = {key: item.thing for key, item in weights.items() if item not in ours}
        inner = {key: storage_of(item.thing) for item, key in ours.items()}
        self.stored = {k: each for k, each in inner.items() if isinstance(each, StoredVariable)}
        entry_of = variable_registry().entry_of
        self.ordinary = {
            key: entry_of(i.thing) for i, key in ours.items() if key not in self.stored
        }
        self.tables, self.layouts = keys_of_tables(ours), layouts_of(self.items).of
        self.notes, self.arrays = take_notes(self.items)


class CheckpointWrite(contextlib.ExitStack):
    """One checkpoint while it is written to `path`, which must be within a `with` block.

    Making it does all that needs no pause. `mark` needs one, and `finish` may run in any thread.

    Args:
        scratch: A folder for unfinished files.
        chain: What it is an increment of, if it is one.
        finish_restoring: Gives new objects their saved values, and returns what is left over.
    """

    def __init__(
        self,
        source: Source,
        path: str,
        scratch: str,
        chain: Chain | None = None,
        finish_restoring: Callable[[], Leftovers | None] = lambda: None,
    ) -> None:
        super().__init__()
        self._finish_restoring = finish_restoring
        self._source, self._path, self._scratch, self._chain = source, path, scratch, chain
        self._describe()
        self._stored.prepare()

    @property
    def items(self) -> list[LiveItem]:
        return self._described.items

    def mark(self, *, anchors: bool) -> None:
        """Takes the snapshots of the stores, and writes all other state. No step may run.

        Args:
            anchors: Whether it begins a chain.
        """
        root, options, route, _ = self._source
        if self._described.creations != variable_registry().creations:  # which Keras may hide
            self._describe()
        for _ in range(_MOST_TRIES):
            described = self._described
            things = (item.thing for item in described.items)
            ordinary = OrdinaryState(self._scratch, route, options, described.ordinary, things)
            self.callback(ordinary.close)
            graph = ordinary.write_objects(root, described.hidden, self._source.is_ours)
            if described.object_count == len(graph.objects):
                break
            self._describe()
        else:
            raise RuntimeError("No checkpoint was saved, because its objects keep changing.")
        self._graph, self._ordinary = graph.proto, ordinary
        sizes = [*self._stored.sizes, *ordinary.sizes]
        writes = route.is_direct and route.has_store
        self._files = self.enter_context(BundleWriter(self._path, sizes, is_direct=writes))
        others = [holder for holder, _ in ordinary.sizes if writes]
        self.enter_context(self._stored.frozen(self._files.save, others, anchors=anchors))
        check = functools.partial(check_finite, described.weights)
        for key, thing in described.left_weights.items():  # TensorFlow has written them
            for part in parts_of(stored := storage_of(thing)) or [stored]:
                with tf.device(part.device):
                    check([key], [tf.convert_to_tensor(part)])
        ordinary.write_variables(self._files, check)

    def finish(self, fields: Manifest, *, if_changed: bool = False) -> Chain | None:
        """Writes the rest, and returns the chain that it ends.

        With `if_changed` it returns `None`, and writes nothing, if all is as in that chain's last.
        """
        described, files, chain = self._described, self._files, self._chain
        is_inherited = bool(chain and chain.has_arrays(described.arrays))
        self._stored.choose_rows(chain.tables if chain else {})
        small = self._stored.fetch_small()
        self._ordinary.write_arrays({} if is_inherited else described.arrays)
        copied = self._ordinary.gather(files)
        digest = _digest(small, [*files.tensors, *copied], described)
        is_same = is_inherited and not self._stored.has_changed
        if chain and if_changed and is_same and digest == chain.digest:
            return None
        self._ordinary.copy_small(files)
        for key, value in small.items():
            files.add_array(key, value)
        keys, notes = _assign_keys(self._graph, described.items), described.notes
        items = _describe(keys, described.tables, described.layouts)
        if self._leftovers:
            kept, kept_notes = carry_over(self._leftovers, files, keys)
            for note in notes:
                note.is_empty &= not any(item.name.is_inside(note.name) for item in kept)
            items, notes = [*items, *kept], [*notes, *kept_notes]
        fields = fields._replace(items=items, notes=notes, digest=digest)
        self._stored.write(files)
        fields = fields._replace(tables=self._stored.records(), follows=chain and chain.saved_at)
        fields = fields._replace(inherited=[*described.arrays] * is_inherited)
        files.add_text(GRAPH_KEY, self._graph.SerializeToString())
        files.add_text(manifest.MANIFEST_KEY, manifest.encode(fields).encode())
        paths, sizes = (chain.paths, chain.sizes) if chain else ((), ())
        own = fields.saved_at, digest, self._stored.baselines(), described.arrays
        return Chain((*paths, self._path), (*sizes, files.finish()), *own)

    def _describe(self) -> None:
        self._leftovers = self._finish_restoring()
        self._described = _Description(self._source)
        self._stored = StoredState(self._described.stored, self._described.weights)


def _digest(
    small: Mapping[str, np.ndarray], written: Sequence[Any], described: _Description
) -> str:
    """Returns a hash of all but the large tables and the encodings' arrays."""
    tensors = [(t.key, t.slice_spec, t.bytes, t.checksum) for t in written]
    tensors = sorted(each for each in tensors if each[0] not in described.arrays)
    notes = [(note.name.path, note.encoding, note.schedule_start) for note in described.notes]
    digest = hashlib.sha256(repr([tensors, notes, sorted(described.stored)]).encode())
    for key in sorted(small):
        digest.update(small[key].tobytes())
    return digest.hexdigest()


def check_finite(
    weights: Mapping[str, str], keys: Sequence[str], values: Sequence[tf.Tensor]
) -> None:
    """Raises if any of `values` that belongs to `weights` is not finite. Each stays on its task."""
    for key, value in zip(keys, values, strict=True):
        if key in weights and value.dtype.is_floating and not _is_finite(value):
            raise NotFiniteError(weights[key])


def _is_finite(value: tf.Tensor) -> bool:
    """Checks a large tensor's sum first. That is ten times as fast, but the sum may overflow."""
    with tf.device(value.device):
        is_large = value.shape.num_elements() > _CHECKED_BY_SUM
        for each in (tf.reduce_sum(value), value) if is_large else (value,):
            with contextlib.suppress(tf.errors.InvalidArgumentError):
                tf.raw_ops.CheckNumerics(tensor=each, message="A weight")
                return True
    return False


def _assign_keys(graph: Any, items: list[LiveItem]) -> dict[LiveItem, str | None]:
    """Returns the items that have state, each with its key if it is a variable."""
    keys: dict[LiveItem, str | None] = {}
    for number, item in enumerate(items):
        if item.node is not None and has_state(node := graph.nodes[item.node]):
            keys[item] = manifest.variable_key(node)
            if keys[item] and item.is_variable:
                node.attributes[0].full_name = item.own_name
        elif item.is_variable and is_plain_variable(storage_of(item.thing)):
            keys[item] = f"_PSCLIENT/{number}/{item.name.path}"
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
