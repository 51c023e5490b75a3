"""Restoring a checkpoint whole, or saying why not."""

from __future__ import annotations

import warnings
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from psclient.tfcompat.variables import parts_of
from psclient.variables.registry import REGISTRY


class Restoration:
    """Restores `path` into the objects under `root`, once it is known to fit them.

    Variables that do not exist yet, such as the slots of an optimizer that has not been built, get
    their values when they are made. TensorFlow sees to that, except that it leaves partitioned ones
    as they were. `finish` sees to those.
    """

    def __init__(
        self, root: tf.train.Checkpoint, path: str, options: tf.train.CheckpointOptions
    ) -> None:
        self._root = root
        self._path = path
        self._io_device = options.experimental_io_device
        reader = tf.train.load_checkpoint(path)
        self._shapes = reader.get_variable_to_shape_map()
        self._nodes = TrackableObjectGraph.FromString(
            reader.get_tensor("_CHECKPOINTABLE_OBJECT_GRAPH")
        ).nodes
        saved = {
            number: attribute.checkpoint_key
            for number, node in enumerate(self._nodes)
            for attribute in node.attributes
            if attribute.name == "VARIABLE_VALUE"
        }
        objects = self._match()
        self._check_shapes({key: objects[n] for n, key in saved.items() if n in objects})
        self._check_complete(objects)
        root.restore(path, options).expect_partial()
        self._awaited = {number: key for number, key in saved.items() if number not in objects}

    def finish(self) -> None:
        """Restores the partitioned variables that have been made since."""
        objects = self._match() if self._awaited else {}
        arrivals = {key: objects[n] for n, key in self._awaited.items() if n in objects}
        self._check_shapes(arrivals)
        for key, variable in arrivals.items():
            if parts_of(variable):
                REGISTRY.entry_of(variable).restore(self._path, key, self._io_device)
        self._awaited = {n: key for n, key in self._awaited.items() if key not in arrivals}

    def _match(self) -> dict[int, Any]:
        """The object that each node of the checkpoint stands for, where there is one."""
        objects = {0: self._root}
        unvisited = [0]
        for number in unvisited:
            children = tf.train.TrackableView.children(objects[number])
            for child in self._nodes[number].children:
                if child.node_id not in objects and child.local_name in children:
                    objects[child.node_id] = children[child.local_name]
                    unvisited.append(child.node_id)
        for number in unvisited:
            for slot in self._nodes[number].slot_variables:
                variable = objects.get(slot.original_variable_node_id)
                found = _slot(objects[number], variable, slot.slot_name)
                if found is not None:
                    objects[slot.slot_variable_node_id] = found
        return objects

    def _check_shapes(self, variables: dict[str, Any]) -> None:
        for key, variable in variables.items():
            shape = tf.TensorShape(variable.shape) if _is_variable(variable) else None
            if shape is not None and not shape.is_compatible_with(self._shapes[key]):
                raise ValueError(
                    f"{self._path} does not fit: it has {key.partition('/.ATTRIBUTES')[0]} with "
                    f"shape {tuple(self._shapes[key])}, but the variable has shape {shape}."
                )

    def _check_complete(self, objects: dict[int, Any]) -> None:
        matched = {id(thing) for thing in objects.values()}
        everything = tf.train.TrackableView(self._root).descendants()
        missing = [v for v in everything if _is_variable(v) and id(v) not in matched]
        if trainable := [variable for variable in missing if variable.trainable]:
            raise ValueError(
                f"{self._path} does not fit: it has no value for {_names(trainable)}. Was it saved "
                "from another model, or under other keyword names? Nothing has been restored."
            )
        if missing:
            warnings.warn(
                f"{self._path} has no value for {_names(missing)}. Was it saved before an "
                "optimizer or a metric was built?",
                stacklevel=2,
            )


def _slot(optimizer: Any, variable: Any, name: str) -> Any:
    try:
        return None if variable is None else optimizer.get_slot(variable, name)
    except (AttributeError, KeyError):
        return None


def _is_variable(thing: Any) -> bool:
    """TensorFlow's, a partitioned one, or Keras's own."""
    return all(hasattr(type(thing), name) for name in ("assign", "shape", "trainable"))


def _names(variables: list[Any]) -> str:
    return ", ".join(getattr(variable, "path", None) or variable.name for variable in variables)
