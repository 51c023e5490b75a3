"""Adds the nodes of a dataflow to the graph that is being traced."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from psclient.graphs.dataflow import Dataflow, Node, Value
from psclient.graphs.routing import Location, Parcel, Routes
from psclient.rpc import tensors
from psclient.tfcompat.graphs import add_op
from psclient.tfcompat.variables import copy_handle_data


def at(location: Location) -> contextlib.AbstractContextManager[Any]:
    return tf.device(tensors.device_of(location) if location else "/device:CPU:0")


class Emitter:
    """Emits one copy of `flow`, with each parcel of `routes` as a single transfer.

    Args:
        inputs: A tensor for each parameter.
        start: Gives the op that everything in some place must wait for.

    Attributes:
        outputs: The function's outputs.
        input_seconds: As in `flow`.
        end: An op that follows those, and every side effect.
        sources: The user's op behind each emitted one, by the emitted one's name.
    """

    def __init__(
        self,
        flow: Dataflow,
        routes: Routes,
        inputs: Sequence[tf.Tensor],
        start: Callable[[Location], tf.Operation],
    ) -> None:
        self._library = flow.library
        self._routes = routes
        self._start = start
        self._ops: dict[Node, tf.Operation] = {}
        self._inputs = dict(zip(flow.parameters, inputs, strict=True))
        # What a place has received in parcels, or made for itself.
        self._local: dict[tuple[Value | Node, Location], Any] = {}
        self.sources: dict[str, tf.Operation] = {}

        for parameter, tensor in self._inputs.items():
            copy_handle_data(parameter.source.outputs[0], tensor)  # type: ignore[union-attr]
        for nodes, parcels in routes.stages:
            for node in nodes:
                if not node.given:
                    self._ops[node] = self._emit(node, routes.location[node], node.device)
            for parcel in parcels:
                self._send(parcel)
        self.outputs = [self._tensor(value, None) for value in flow.outputs]
        self.input_seconds = flow.input_seconds and self._tensor(flow.input_seconds, None)
        self.end = self._ops[flow.end]

    def _emit(self, node: Node, location: Location, device: str) -> tf.Operation:
        inputs = [self._tensor(value, location) for value in node.inputs]
        controls = [
            self._signal(control, location) for control in node.controls if not control.given
        ]
        if all(needed.given for needed in node.before):
            controls.append(self._start(location))
        functions = [self._library[name] for name in node.functions]
        name = node.source.name if node.source else node.kind
        dtypes = [spec.dtype for spec in node.specs]
        op = add_op(node.kind, name, inputs, controls, dtypes, node.attrs, device, functions)
        for tensor, spec in zip(op.outputs, node.specs, strict=True):
            tensor.set_shape(spec.shape)
        if node.source:
            self.sources[op.name] = node.source
        return op

    def _tensor(self, value: Value, location: Location) -> tf.Tensor:
        node = value.node
        if (value, location) in self._local:
            return self._local[value, location]
        if node in self._inputs:
            return self._inputs[node]
        if node.given:
            device = tensors.device_of(location) if location else ""
            return self._local.setdefault(
                (value, location), self._emit(node, location, device).outputs[0]
            )
        return self._ops[node].outputs[value.slot]

    def _signal(self, node: Node, location: Location) -> tf.Operation:
        return self._local.get((node, location)) or self._ops[node]

    def _send(self, parcel: Parcel) -> None:
        origin, destination, values = parcel.origin, parcel.destination, list(parcel.values)
        contents = [self._tensor(value, origin) for value in values]
        news = [self._ops[node] for node in parcel.news if not node.given]
        with at(origin), tf.control_dependencies([self._start(origin), *news]):
            if len(contents) == 1:
                packed = tf.identity(contents[0])
            else:
                packed = tf.stack([tf.io.serialize_tensor(t) for t in contents] or [""])
        with at(destination):
            arrived = tf.identity(packed)
            if len(contents) > 1:
                texts = zip(tf.unstack(arrived), values, strict=True)
                contents = [parse(text, value.spec) for text, value in texts]
            elif contents:
                contents = [arrived]
        self._local.update({(v, destination): t for v, t in zip(values, contents, strict=True)})
        self._local.update({(node, destination): arrived.op for node in parcel.news})


def parse(text: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
    return tf.ensure_shape(tf.io.parse_tensor(text, spec.dtype), spec.shape)
