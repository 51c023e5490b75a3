"""Has the worker make a function's accesses of the store, in place of the client.

As it is traced, each access is a Python op that takes its variable's handle, and so runs in the
client. Here the handles give way to one new parameter, the description of the worker's link. A loop
or a branch is changed in the same way. It is given the values that it only reads, so an RNN pulls
its weights once and not in each turn.

A function that orders its work with a lock or a queue is *careful*: each access stays where it is,
and a write is waited for. So is one that passes a handle to what cannot be changed, such as a
dataset's function. That goes on using the store through the client.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import tensorflow as tf

from psclient.cluster import store_ops
from psclient.cluster.spec import Task
from psclient.graphs import rewrite as rewriting
from psclient.graphs import store_operands, whole_tables
from psclient.graphs.dataflow import Dataflow, Node, NodeOutput, constant, identity, producer
from psclient.graphs.definitions import attribute
from psclient.graphs.routing import guessed_bytes
from psclient.graphs.store_accesses import Use, as_ordinary_ops, make_atomic, uses_of
from psclient.graphs.store_turns import Turns, store_node
from psclient.store.specs import Kind, VariableSpec
from psclient.tfcompat.tracing.op_conventions import (
    STATEFUL_CONTROL_FLOW_OPS,
    coordinates_with_others,
)
from psclient.variables.stored.stores import cluster_stores
from psclient.variables.stored.variable import StoredVariable

_MOST_BYTES_FOR_A_BRANCH = 1 << 20  # of a value that is pulled although the branch may not run
_LINK = tf.TensorSpec([], tf.string)


class StoreStep:
    """One function, or one body within it, with its accesses of the ps tasks' stores.

    Making it rewrites the function, if `rewrite` is set. `lower` then makes the pulls and pushes.

    Attributes:
        table_uses: What `whole_tables` needs to know of it.
    """

    def __init__(self, flow: Dataflow, *, rewrite: bool) -> None:
        self._flow = flow
        self._stored: dict[Node, VariableSpec] = {
            parameter: owner.spec
            for parameter, use in flow.variables.items()
            if isinstance(owner := use.part.owner, StoredVariable)
            and owner.stores is cluster_stores()
        }
        self._bodies: dict[Node, dict[str, StoreStep]] = {}  # of each loop or branch, by name
        for node in flow.nodes() if self._stored else ():
            if node.kind in STATEFUL_CONTROL_FLOW_OPS and self._handles_of(node):
                self._enter(node, rewrite)
        if self._stored:
            as_ordinary_ops(flow, self._stored)
        if rewrite:
            rewriting.rewrite(flow, but=self._bodies)
        self.table_uses = [*whole_tables.uses_in(flow, but=self._bodies)]
        for body in self._all_bodies():
            self.table_uses += body.table_uses
        self._nodes = flow.nodes() if self._stored else []
        self._uses = {n: found for n in self._nodes if (found := uses_of(n, self._stored))}
        self._kept = self._find_kept_handles()
        self._is_careful = bool(self._kept or flow.nodes_that_run(coordinates_with_others))

    def lower(self) -> set[int]:
        """Changes the function, and returns the indexes of the parameters that it no longer has."""
        flow = self._flow
        gone = {i for i, p in enumerate(flow.parameters) if p in self._stored.keys() - self._kept}
        if self._stored:
            self._prepare(careful=self._is_careful)
            flow.link = Node("Parameter", specs=[_LINK])
            self._make_nodes(NodeOutput(flow.link), {})
            flow.parameters = [p for i, p in enumerate(flow.parameters) if i not in gone]
            flow.parameters.append(flow.link)
        return gone

    # Finding what there is.

    def _handles_of(self, node: Node) -> dict[int, VariableSpec]:
        """Returns the stored variables that a node takes, by the index of the input."""
        inputs = enumerate(node.inputs)
        return {
            index: spec
            for index, value in inputs
            if value.spec.dtype == tf.resource and (spec := self._stored.get(producer(value)))
        }

    def _enter(self, node: Node, rewrite: bool) -> None:
        """Takes in the bodies of a loop or a branch, if each of them can be changed."""
        bodies, handles = {}, self._handles_of(node)
        for name in node.functions:
            if not (flow := self._flow.body(node, name)):
                return
            bodies[name] = body = StoreStep(flow, rewrite=rewrite)
            returned = [i for i, out in enumerate(flow.outputs) if producer(out) in body._stored]
            is_passed_on = node.kind == "While" and all(i in handles for i in returned)
            if body._kept or (returned and not is_passed_on):
                return
        self._bodies[node] = bodies
        if node.kind == "While":  # what it returns of a handle is that handle
            same = {NodeOutput(node, index): node.inputs[index] for index in handles}
            for other in self._flow.nodes():
                if not same.keys().isdisjoint(other.inputs):
                    other.inputs = [same.get(value, value) for value in other.inputs]
                    other.controls = [*other.controls, node]

    def _find_kept_handles(self) -> set[Node]:
        """Returns the parameters that go to an op which is neither an access nor a body here."""
        kept = set()
        for node in self._nodes:
            if node in self._uses or node in self._bodies or node.kind == "Identity":
                continue
            for index, spec in self._handles_of(node).items():
                if node.kind == "VariableShape":
                    made = constant(np.array(spec.shape, np.int64), node.specs[0].dtype).node
                    node.kind, node.inputs, node.attrs = made.kind, [], made.attrs
                elif node.kind.startswith("Resource"):
                    raise ValueError(
                        f"{spec.name} lives in the parameter store, where the op {node.kind} "
                        "cannot reach it. Use the variable's own methods, or make it a tf.Variable."
                    )
                else:
                    kept.add(producer(node.inputs[index]))
        return kept

    def _all_bodies(self) -> Iterator[StoreStep]:
        return (body for bodies in self._bodies.values() for body in bodies.values())

    def _all_uses(self) -> Iterator[Use]:
        yield from (use for uses in self._uses.values() for use in uses)
        for body in self._all_bodies():
            yield from body._all_uses()

    def _uses_within(self, node: Node) -> list[Use]:
        return [use for body in self._bodies[node].values() for use in body._all_uses()]

    # Changing it.

    def _prepare(self, *, careful: bool) -> None:
        """Restates the writes, frees the accesses from their order, and drops the unused reads."""
        self._is_careful, flow = careful, self._flow
        for body in self._all_bodies():
            body._prepare(careful=careful)
        if not careful:
            written = {node: _written_by(self._uses_within(node)) for node in self._bodies}
            make_atomic(self._nodes, self._uses, written)
        # What takes the place of a node that is waited for.
        passed: dict[Node, list[Node]] = {each: [] for each in self._stored.keys() - self._kept}
        for node in self._nodes:
            node.controls = [*dict.fromkeys(n for c in node.controls for n in passed.get(c, [c]))]
            if node.kind == "Identity" and self._handles_of(node):
                if producer(node.inputs[0]) not in self._kept:
                    passed[node] = [*node.controls, *passed.get(node.inputs[0].node, ())]
            elif node in self._uses and not careful:
                passed[node] = node.controls
        if not careful:
            for node, uses in self._uses.items():
                node.inputs = [value for use in uses for value in use.operands]
            writes = [node for node, uses in self._uses.items() if any(use.writes for use in uses)]
            needed = set(Node("NoOp", controls=[flow.end, *writes]).with_predecessors())
            self._uses = {node: uses for node, uses in self._uses.items() if node in needed}

    def _make_nodes(self, link: NodeOutput, known: dict[int, NodeOutput]) -> None:
        turns = Turns(link, known)
        for node in self._nodes:
            if node in self._bodies:
                self._lower_bodies(node, link, turns)
            elif not (uses := self._uses.get(node)):
                continue
            elif self._is_careful:
                token = store_ops.RUN if uses[0].access.kind.is_pull else store_ops.RUN_AND_WAIT
                _become(node, store_node(token, link, uses, node.specs), node.controls)
            elif uses[0].access.kind is Kind.READ:
                value = turns.read(uses[0].access.variable, must_fetch=uses[0].must_fetch)
                _become(node, identity(value), [])
            elif uses[0].access.kind is Kind.LOOK_UP:
                _become(node, identity(turns.look_up(uses[0], node.controls, node.specs[0])), [])
            else:
                turns.write(uses, node.controls)
        self._flow.end.controls = [*self._flow.end.controls, *turns.finish()]
        for node, uses in self._uses.items():
            for use in uses:
                tasks = use.access.variable.tasks
                size = sum(
                    guessed_bytes(each) for each in (*node.specs, *(v.spec for v in use.operands))
                )
                self._flow.store_traffic.update(
                    {Task("ps", task): size // len(tasks) for task in tasks}
                )
        store_operands.simplify(self._flow, turns.made)

    def _lower_bodies(self, node: Node, link: NodeOutput, turns: Turns) -> None:
        """Gives a loop or a branch values in place of handles, and the link as a last input."""
        uses, handles, is_loop = (
            self._uses_within(node),
            self._handles_of(node),
            node.kind == "While",
        )
        written = _written_by(uses)
        read = {use.numbers[0] for use in uses if use.access.kind is Kind.READ}

        def is_given(spec: VariableSpec) -> bool:
            if is_loop:  # a scalar may be what the loop waits for another worker to change
                return bool(spec.shape) and not written
            return spec.rows * spec.row_bytes <= _MOST_BYTES_FOR_A_BRANCH

        given = {
            index: spec
            for index, spec in handles.items()
            if spec.number in read and is_given(spec) and not self._is_careful
        }
        node.inputs = [*node.inputs, link]
        for index in handles:
            node.inputs[index] = (
                turns.read(given[index]) if index in given else constant(0, tf.int32)
            )
        names: dict[str, str] = {}
        for name, body in self._bodies[node].items():
            is_step = is_loop and name == node.attrs["body"].func.name
            function = body._as_body(name, node.inputs, handles, given, returns_all=is_step)
            self._flow.library[names.setdefault(name, tf.compat.as_str(function.name))] = function
            self._flow.store_traffic.update(body._flow.store_traffic)
        _retype(node, names, handles)
        numbers = {spec.number for spec in given.values()}
        own = {
            n
            for use in uses
            if use.access.kind is not Kind.READ or use.numbers[0] not in numbers
            for n in use.numbers
        }
        if own and not self._is_careful:
            turns.run_body(node, own, written)

    def _as_body(
        self,
        name: str,
        inputs: list[NodeOutput],
        handles: Mapping[int, VariableSpec],
        given: Mapping[int, VariableSpec],
        *,
        returns_all: bool,
    ) -> Any:
        """Returns this body as a function of `inputs`. A branch does not take the first of them."""
        flow, known = self._flow, {}
        flow.parameters = [*flow.parameters, Node("Parameter", specs=[_LINK])]
        skipped = len(inputs) - len(flow.parameters)
        for index in handles:
            parameter = flow.parameters[index - skipped] = Node(
                "Parameter", specs=[inputs[index].spec]
            )
            if index in given:
                known[given[index].number] = NodeOutput(parameter)
            if returns_all:
                flow.outputs[index] = NodeOutput(identity(NodeOutput(parameter)))
        if returns_all:
            flow.outputs.append(NodeOutput(identity(NodeOutput(flow.parameters[-1]))))
        flow.end.controls += [output.node for output in flow.outputs]
        self._make_nodes(NodeOutput(flow.parameters[-1]), known)
        return rewriting.as_function(flow, name)


def _written_by(uses: list[Use]) -> set[int]:
    return {number for use in uses if use.writes for number in use.numbers}


def _become(node: Node, other: Node, controls: list[Node]) -> None:
    node.kind, node.inputs, node.attrs = other.kind, other.inputs, other.attrs
    node.device, node.controls = other.device, controls


def _retype(node: Node, names: Mapping[str, str], handles: Mapping[int, VariableSpec]) -> None:
    """Points a loop or a branch at its new functions, and has it describe its new inputs."""
    node.attrs = attrs = deepcopy(node.attrs)
    for attr in attrs.values():
        for reference in [attr.func] if attr.HasField("func") else attr.list.func:
            reference.name = names[reference.name]
    specs = [value.spec for value in node.inputs]
    skipped = node.kind != "While"
    attrs["Tin" if skipped else "T"] = attribute([spec.dtype for spec in specs[skipped:]])
    if only_read := attrs.get("_read_only_resource_inputs"):
        only_read.list.i[:] = [index for index in only_read.list.i if index not in handles]
    if not skipped:
        node.specs = [
            specs[i] if i in handles else old for i, old in enumerate([*node.specs, _LINK])
        ]
        shapes = [spec.shape.as_proto() for spec in node.specs]
        attrs["output_shapes"] = tf.compat.v1.AttrValue(list={"shape": shapes})
