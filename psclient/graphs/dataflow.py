"""A traced function as a flat list of nodes that can be examined and changed."""

from __future__ import annotations

import graphlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow as tf

from psclient.tfcompat.functions import outputs_of
from psclient.tfcompat.graphs import functions_of, graph_of, graph_that_calls

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")


class Value(NamedTuple):
    """One output of a node."""

    node: Node
    slot: int = 0

    @property
    def spec(self) -> tf.TensorSpec:
        return self.node.specs[self.slot]


@dataclass(eq=False)
class Node:
    """An op. `controls` must have run before it, and `source` is the user's op that it is for."""

    kind: str
    inputs: list[Value] = field(default_factory=list)
    specs: list[tf.TensorSpec] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)
    controls: list[Node] = field(default_factory=list)
    device: str = ""
    source: tf.Operation | None = field(default=None, repr=False)

    @property
    def before(self) -> list[Node]:
        return [*(value.node for value in self.inputs), *self.controls]

    @property
    def given(self) -> bool:
        """Whether its value is there from the start, wherever it is needed."""
        return self.kind == "Parameter" or (self.kind == "Const" and not self.controls)

    @property
    def functions(self) -> list[str]:
        """The names of the functions that it runs, as a loop or a dataset's `map` does."""
        named = [f.name for attr in self.attrs.values() for f in (attr.func, *attr.list.func)]
        return [name for name in named if name]


class Dataflow:
    """The nodes of a function, with plain calls of other functions inlined.

    Attributes:
        parameters: A node for each input, captured ones included.
        outputs: What the function returns.
        end: A node that follows the outputs and every side effect.
        input_seconds: How long it waited for iterators, if it has been made to time that.
        library: The functions that nodes refer to, by name.
    """

    def __init__(self, graph: tf.Graph, output_count: int | None = None) -> None:
        self.library: dict[str, Any] = {}
        self.input_seconds: Value | None = None
        self.parameters = [Node("Parameter", specs=[spec_of(t)], source=t.op) for t in graph.inputs]
        results, effects = self._inline(graph, [Value(p) for p in self.parameters], [], "")
        self.outputs = [Value(identity(result)) for result in results[:output_count]]
        self.end = Node("NoOp", controls=[*(output.node for output in self.outputs), *effects])

    @classmethod
    def of(cls, concrete: Any) -> Dataflow:
        if _can_inline(concrete.graph, concrete.function_def):
            return cls(concrete.graph, len(outputs_of(concrete)))
        return cls(graph_that_calls(concrete))

    @classmethod
    def of_body(cls, function: Any) -> Dataflow | None:
        """The body of a loop or a branch. `None` if it has to stay as it is."""
        graph, definition = function.graph, function.cached_definition
        signature = len(definition.signature.input_arg), len(definition.signature.output_arg)
        current = signature == (len(graph.inputs), len(graph.outputs))
        return cls(graph) if current and _can_inline(graph, definition) else None

    def nodes(self) -> list[Node]:
        """The nodes that `end` needs, each after those that it needs."""
        needs: dict[Node, list[Node]] = {}
        unvisited = [self.end]
        while unvisited:
            node = unvisited.pop()
            if node not in needs:
                needs[node] = node.before
                unvisited += needs[node]
        return list(graphlib.TopologicalSorter(needs).static_order())

    def splice(self, build: Callable[..., tf.Tensor], inputs: list[Value], device: str) -> Value:
        """Makes the nodes of a pure function of `inputs`, and returns its result."""
        graph = graph_of(build, [value.spec for value in inputs])
        return self._inline(graph, inputs, [], device)[0][0]

    def _inline(
        self, graph: tf.Graph, arguments: Sequence[Value], after: list[Node], device: str
    ) -> tuple[list[Value], list[Node]]:
        """Copies `graph`, to run after `after`. Returns its outputs and its side effects."""
        self.library.update(functions_of(graph))
        # For each op: what its outputs have become, and what to wait for in order to wait for it.
        outputs = {t.op: [value] for t, value in zip(graph.inputs, arguments, strict=True)}
        ends = {op: [values[0].node] for op, values in outputs.items()}
        given = set(outputs)
        needs = {op: _needs(op) for op in graph.get_operations() if op not in given}
        for op in graphlib.TopologicalSorter(needs).static_order():
            if op in given:
                continue
            inputs = [outputs[t.op][t.value_index] for t in op.inputs]
            controls = _joined(ends[control] for control in op.control_inputs)
            if op.type == "Const" and not controls:
                given.add(op)
            elif given.issuperset(needs[op]):
                controls += after
            node = _copy(op, inputs, controls, device)
            callee = self.library[node.functions[0]] if op.type in _CALLS else None
            if callee and _can_inline(callee.graph, callee.cached_definition):
                waits = _joined([controls, after])
                outputs[op], effects = self._inline(callee.graph, inputs, waits, node.device)
                ends[op] = [Node("NoOp", controls=_joined([effects, waits, _makers(outputs[op])]))]
            else:
                outputs[op], ends[op] = [Value(node, i) for i in range(len(op.outputs))], [node]
        results = [outputs[t.op][t.value_index] for t in graph.outputs]
        return results, _joined(ends[op] for op in graph.control_outputs)


def identity(value: Value) -> Node:
    attrs = {"T": tf.compat.v1.AttrValue(type=value.spec.dtype.as_datatype_enum)}
    return Node("Identity", [value], [value.spec], attrs)


def spec_of(tensor: tf.Tensor) -> tf.TensorSpec:
    return tf.TensorSpec(tensor.shape, tensor.dtype)


def _copy(op: tf.Operation, inputs: list[Value], controls: list[Node], device: str) -> Node:
    attrs = dict(op.node_def.attr)
    # Colocation is by a node's name, which will change. The op has that node's device already.
    attrs.pop("_class", None)
    if device and op.device:
        spec = tf.DeviceSpec.from_string
        device = spec(device).make_merged_spec(spec(op.device)).to_string()
    specs = [spec_of(tensor) for tensor in op.outputs]
    return Node(op.type, inputs, specs, attrs, controls, device or op.device, op)


def _can_inline(graph: tf.Graph, definition: Any) -> bool:
    """Not if it must be compiled or swapped as a whole, or has TensorFlow 1's cyclic loops."""
    attrs = definition.attr
    if any(name in attrs and attrs[name].b for name in ("_XlaMustCompile", "_noinline")):
        return False
    if "api_implements" in attrs:
        return False
    return not any(op.type in ("Switch", "Merge") for op in graph.get_operations())


def _needs(op: tf.Operation) -> list[tf.Operation]:
    return [*(tensor.op for tensor in op.inputs), *op.control_inputs]


def _makers(values: Iterable[Value]) -> list[Node]:
    return [value.node for value in values]


def _joined(groups: Iterable[Iterable[Node]]) -> list[Node]:
    return list(dict.fromkeys(node for group in groups for node in group))
