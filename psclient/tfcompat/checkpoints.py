"""The insides of `tf.train.Checkpoint`: its graph of objects, and how it saves and restores them.

psclient moves the values of variables itself, a part at a time, and leaves every other kind of
state to TensorFlow. Covered by `tests/tfcompat/test_checkpoints.py`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph
from tensorflow.python.checkpoint import (
    checkpoint,
    functional_saver,
    graph_view,
    restore,
    save_util,
)
from tensorflow.python.trackable import base, data_structures, resource
from tensorflow.python.training import checkpoint_state_pb2

from psclient.kinds import Trackable
from psclient.tfcompat.keras.state import when_it_has_a_value

GRAPH_KEY = base.OBJECT_GRAPH_PROTO_KEY
"""The key under which a checkpoint holds its graph of objects."""

CheckpointState = checkpoint_state_pb2.CheckpointState
"""The message in a directory's list of checkpoints."""

VARIABLE_VALUE = base.VARIABLE_VALUE_KEY
UNNAMED_PARTITIONED = "ShardedVariable"
"""What TensorFlow records as the name of every partitioned variable."""

HIDDEN_LINK = "_PSCLIENT_HIDDEN"
"""The link from the root to the objects with state that TensorFlow would not find by itself."""

_DEFAULT_TABLE_NAMES = {"MutableHashTable", "MutableDenseHashTable", "hash_table"}


class ObjectGraph(NamedTuple):
    """The objects under a `tf.train.Checkpoint`, with the node of each in the same order."""

    objects: list[Trackable]
    proto: TrackableObjectGraph


class _Placeholder(base.Trackable):
    """Stands in for an object, so that TensorFlow gives it a key but reads none of its state."""

    def _serialize_to_tensors(self) -> dict[str, None]:
        return {VARIABLE_VALUE: None}


class _Substitutes:
    """The map for TensorFlow's saver from each object to the one to save in its place.

    It is asked once for each node, in order, so it also learns which object each node is.
    """

    def __init__(self, is_replaced: Callable[[Any], bool]) -> None:
        self._is_replaced = is_replaced
        self.objects: list[Trackable] = []

    def get(self, thing: Trackable, default: Any) -> Any:
        self.objects.append(thing)
        return _Placeholder() if self._is_replaced(thing) else thing


class _Position(restore.CheckpointPosition):
    """A node that waits for its object, and for the value of a Keras 3 variable that has none yet.

    TensorFlow's own fails on such a variable, and Keras then builds the layer a second time. See
    `test_a_model_that_is_not_built_is_restored_as_it_is_built_or_refused`.
    """

    def create_child_position(self, node_id: int) -> _Position:
        return _Position(self.checkpoint, node_id)

    def restore(self, trackable: Any, reader: Any = None) -> None:
        when_it_has_a_value(trackable, functools.partial(super().restore, trackable, reader))


def object_graph(root: tf.train.Checkpoint, hidden: Sequence[Any] = ()) -> ObjectGraph:
    """Returns the objects under `root`, and those `hidden`, with their links. It reads no value."""
    substitutes = _Substitutes(lambda thing: True)
    *_, proto = save_util.serialize_graph_view(_view(root, hidden), substitutes)
    return ObjectGraph(substitutes.objects, proto)


def _view(root: Any, hidden: Sequence[Any]) -> Any:
    view = root if isinstance(root, graph_view.ObjectGraphView) else root._saver._graph_view
    if not hidden:
        return view
    link = base.TrackableReference(HIDDEN_LINK, data_structures.ListWrapper(list(hidden)))
    return graph_view.ObjectGraphView(view.root, [*(view.attached_dependencies or ()), link])


def is_mutable_table(thing: Trackable) -> bool:
    """Returns whether `thing` is a lookup table, or a like resource, whose contents are saved."""
    saves = getattr(type(thing), "_serialize_to_tensors", None)
    is_resource = isinstance(thing, resource.CapturableResource)
    return is_resource and saves is not base.Trackable._serialize_to_tensors


def chosen_name_of(table: Any) -> str:
    """Returns the name that the user gave to a lookup table, or an empty string."""
    name = vars(table).get("_name") or ""
    return "" if name in _DEFAULT_TABLE_NAMES else name


def holds_state(thing: Trackable) -> bool:
    """Returns whether `thing` is, or leads to, a variable or a mutable table."""
    everything = (
        tf.train.TrackableView(thing).descendants() if isinstance(thing, base.Trackable) else []
    )
    return any(isinstance(each, tf.Variable) or is_mutable_table(each) for each in everything)


def save_all_but(
    root: Any,
    hidden: Sequence[Any],
    is_left_out: Callable[[Any], bool],
    prefix: str,
    options: tf.train.CheckpointOptions,
) -> tuple[ObjectGraph, bool]:
    """Writes the state under `root` at `prefix`, without some variables and without the graph.

    `root` is a `tf.train.Checkpoint`, or TensorFlow's view of the objects of a SavedModel.

    Returns:
        The graph, in which each variable that was left out still has a key, and whether there was
        anything to write.
    """
    substitutes = _Substitutes(is_left_out)
    tensors, _, savers, proto = save_util.serialize_graph_view(_view(root, hidden), substitutes)
    for thing, state in list(tensors.items()):
        if isinstance(thing, _Placeholder) or not state:
            del tensors[thing]
    if tensors or savers:
        tensors[None] = {"_PSCLIENT_UNUSED": tf.constant(0)} if not tensors else {}
        saver = functional_saver.MultiDeviceSaver(tensors, savers)
        # For several tasks it would trace a new function, which the servers never free.
        saver._num_unique_tasks = 1
        saver.save(tf.constant(prefix), options)
    return ObjectGraph(substitutes.objects, proto), bool(tensors)


def restore_objects(
    root: tf.train.Checkpoint,
    path: str,
    saved: TrackableObjectGraph,
    objects: Mapping[int, Any],
    options: tf.train.CheckpointOptions,
) -> None:
    """Restores each object from the node with its number, and none of its children."""
    alone = TrackableObjectGraph(nodes=saved.nodes)
    for node in alone.nodes:
        del node.children[:], node.slot_variables[:]
    _restore(root, path, alone, objects, options)


def restore_when_made(
    root: tf.train.Checkpoint,
    path: str,
    saved: TrackableObjectGraph,
    awaited: Collection[int],
    options: tf.train.CheckpointOptions,
) -> None:
    """Has TensorFlow restore the `awaited` nodes into whatever is later made in their places."""
    rest = TrackableObjectGraph(nodes=saved.nodes)
    for number, node in enumerate(rest.nodes):
        if number not in awaited:
            del node.attributes[:]
            node.ClearField("registered_saver")
    _restore(root, path, rest, {0: root._saver._graph_view.root}, options)


def _restore(
    root: tf.train.Checkpoint,
    path: str,
    proto: TrackableObjectGraph,
    starts: Mapping[int, Any],
    options: tf.train.CheckpointOptions,
) -> None:
    reader = tf.train.load_checkpoint(path)
    with tf.device("CPU:0"):
        path_tensor = tf.constant(path)
    coordinator = checkpoint._CheckpointRestoreCoordinator(
        proto, path, path_tensor, reader, {}, root._saver._graph_view, options, None
    )
    coordinator.expect_partial = True
    for number, thing in starts.items():
        _Position(coordinator, number).restore(thing, reader)


def children_of(node: Any) -> dict[str, int]:
    """Returns the number of each child of a node of a checkpoint's graph, by the link's name."""
    return {child.local_name: child.node_id for child in node.children}


def has_state(node: Any) -> bool:
    """Returns whether a checkpoint holds anything for a node of its graph."""
    return bool(node.attributes) or node.HasField("registered_saver")
