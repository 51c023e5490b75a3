"""Merges the accesses of one function into as few pulls and pushes as their order allows.

Time is counted in *turns*: a pull, then a push, then the loops and branches that use the store
themselves, and so on. Each access takes the first turn of its kind that follows all that it needs.
A push that nothing waits for is then put off until the next. So a step has one pull and one push,
unless it reads what the store has computed, or looks up ids that come from the store.

A read that follows a plain write of the same step costs no turn. The worker works out its value.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

import tensorflow as tf

from psclient.cluster import store_ops
from psclient.graphs.dataflow import Node, NodeOutput, constant, elementwise
from psclient.graphs.definitions import attribute
from psclient.graphs.store_accesses import Use
from psclient.rpc.tensors import LOCAL_CPU
from psclient.store import specs
from psclient.store.specs import Access, Kind, VariableSpec

_PULL, _PUSH, _BODY = range(3)
_JOINS = {Kind.SCALE: "AddV2", Kind.MAXIMUM: "Maximum", Kind.MINIMUM: "Minimum"}
_FORESEEABLE = {Kind.SET, Kind.ADD, Kind.SWAP, *_JOINS}


class _State:
    """What is known of one variable at some point of a function.

    Attributes:
        value: What it was at some earlier point, if that is known.
        writes: What has been written since, or `None` if the worker cannot work out the result.
        read_at: The last turn that reads it.
        written_at: The last turn that changes it.
    """

    def __init__(self) -> None:
        self.value: NodeOutput | None = None
        self.writes: list[Use] | None = []
        self.is_fetched = False  # whether `value` is from the store, with no write since
        self.read_at = self.written_at = -1


class Turns:
    """Takes a function's accesses in their order, and makes the nodes that carry them out.

    Args:
        link: The description of the worker's link.
        known: The value of some variables when the function begins, by their numbers.

    Attributes:
        made: Each pull and push that `finish` has made, with its uses.
    """

    def __init__(self, link: NodeOutput, known: dict[int, NodeOutput]) -> None:
        self.made: dict[Node, list[Use]] = {}
        self._link = link
        self._states: defaultdict[int, _State] = defaultdict(_State)
        self._turns: defaultdict[int, list[tuple[Use, Node]]] = defaultdict(list)
        self._bodies: defaultdict[int, list[Node]] = defaultdict(list)
        self._awaited: set[int] = set()  # the turns whose changes a later one reads
        self._follows: dict[Node, int] = {}  # the last turn that each node needs
        for number, value in known.items():
            self._states[number].value = value

    def read(self, spec: VariableSpec, *, must_fetch: bool = False) -> NodeOutput:
        """Returns the whole value that a variable has at this point."""
        state = self._states[spec.number]
        if state.writes is None or (must_fetch and not state.is_fetched):
            state.value, state.writes = self._fetch(Use(Access(Kind.READ, spec), []), [], spec), []
            state.is_fetched = True
        writes = state.writes
        last = max(
            (n for n, use in enumerate(writes) if use.access.kind in (Kind.SET, Kind.SWAP)),
            default=0,
        )
        if state.value is None and not (
            writes and writes[last].access.kind in (Kind.SET, Kind.SWAP)
        ):
            state.value = self._place(Use(Access(Kind.READ, spec), []), [], _whole(spec), _PULL)
            state.read_at, state.is_fetched = max(state.read_at, _PULL), not writes
        for use in writes[last:]:
            state.value = _after(use, state.value)
        state.writes = []
        assert state.value
        return state.value

    def look_up(self, use: Use, controls: list[Node], result: tf.TensorSpec) -> NodeOutput:
        return self._fetch(use, controls, result)

    def write(self, uses: Sequence[Use], controls: list[Node]) -> None:
        """Adds accesses that must stay together, as an update does with its numbers."""
        states = [self._states[number] for use in uses for number in use.numbers]
        needs = [*controls, *(value.node for use in uses for value in use.operands)]
        turn = _next(_PUSH, self._last_turn(needs), *(max(s.read_at, s.written_at) for s in states))
        self._turns[turn] += [(use, Node("NoOp", controls=controls)) for use in uses]
        for use in uses:
            for state in (self._states[number] for number in use.numbers):
                if use.access.kind not in _FORESEEABLE:
                    state.writes = None
                elif use.access.kind is Kind.SET or state.writes is not None:
                    state.writes = [*(state.writes or ()), use]
                state.written_at, state.is_fetched = turn, False

    def run_body(self, node: Node, used: Collection[int], written: Collection[int]) -> None:
        """Adds a loop or a branch that has pulls or pushes of its own."""
        states = [self._states[number] for number in used]
        turn = _next(
            _BODY,
            self._last_turn(node.predecessors),
            *(max(s.read_at, s.written_at) for s in states),
        )
        self._awaited.update(state.written_at for state in states)
        self._bodies[turn].append(node)
        self._follows[node] = turn
        for number, state in zip(used, states, strict=True):
            state.read_at = turn
            if number in written:
                state.written_at, state.writes, state.is_fetched = turn, None, False

    def finish(self) -> list[Node]:
        """Makes the pulls and pushes, and returns the nodes that follow them all."""
        last: list[Node] = []
        put_off: list[tuple[Use, Node]] = []
        for turn in sorted({*self._turns, *self._bodies}):
            if turn % 3 == _BODY:
                for node in self._bodies[turn]:
                    node.controls = [*node.controls, *last]
                last = self._bodies[turn]
            elif turn % 3 == _PULL:
                last = [self._carry_out(self._turns[turn], last)]
            else:
                put_off += self._turns[turn]
                if turn in self._awaited:
                    last, put_off = [self._carry_out(put_off, last)], []
        return [self._carry_out(put_off, last)] if put_off else last

    def _fetch(
        self, use: Use, controls: list[Node], result: tf.TensorSpec | VariableSpec
    ) -> NodeOutput:
        state, needs = self._states[use.numbers[0]], [*controls, *(v.node for v in use.operands)]
        earlier = max(state.written_at, state.read_at if use.writes else -1)
        turn = _next(_PULL, self._last_turn(needs) + 1, earlier)
        self._awaited.add(state.written_at)
        state.read_at = max(state.read_at, turn)
        if use.writes:
            state.written_at, state.writes = turn, None
        spec = _whole(result) if isinstance(result, VariableSpec) else result
        return self._place(use, controls, spec, turn)

    def _place(self, use: Use, controls: list[Node], spec: tf.TensorSpec, turn: int) -> NodeOutput:
        """Adds an access to a pull. It returns a stand-in, which `finish` joins to that."""
        result = Node("Identity", [], [spec], {"T": attribute(spec.dtype)}, controls)
        self._turns[turn].append((use, result))
        self._follows[result] = turn
        return NodeOutput(result)

    def _carry_out(self, turn: list[tuple[Use, Node]], after: list[Node]) -> Node:
        uses, results = [use for use, _ in turn], [node for _, node in turn if node.specs]
        controls = dict.fromkeys([*after, *(each for _, node in turn for each in node.controls)])
        node = store_node(store_ops.RUN, self._link, uses, [each.specs[0] for each in results])
        node.controls, self.made[node] = [*controls], uses
        for slot, result in enumerate(results):
            result.inputs, result.controls = [NodeOutput(node, slot)], []
        return node

    def _last_turn(self, nodes: Sequence[Node]) -> int:
        follows, unvisited = self._follows, [*nodes]
        while unvisited:
            if (node := unvisited[-1]) in follows:
                unvisited.pop()
            elif unknown := [each for each in node.predecessors if each not in follows]:
                unvisited += unknown
            else:
                follows[node] = max((follows[each] for each in node.predecessors), default=-1)
        return max((follows[node] for node in nodes), default=-1)


def store_node(
    token: str,
    link: NodeOutput,
    uses: Sequence[Use],
    results: list[tf.TensorSpec],
    joined: Sequence[NodeOutput] = (),
) -> Node:
    """Returns the node by which a worker runs some accesses."""
    program = constant(specs.encode([use.access for use in uses]), tf.string)
    inputs = [link, program, *(value for use in uses for value in use.operands), *joined]
    attrs = {
        "token": tf.compat.v1.AttrValue(s=token.encode()),
        "Tin": attribute([value.spec.dtype for value in inputs]),
        "Tout": attribute([spec.dtype for spec in results]),
    }
    return Node("PyFunc", inputs, results, attrs, device=LOCAL_CPU)


def _next(kind: int, *turns: int) -> int:
    """Returns the first turn of a kind that is not before any of `turns`."""
    least = max(0, *turns)
    return least + (kind - least) % 3


def _whole(spec: VariableSpec) -> tf.TensorSpec:
    return tf.TensorSpec(spec.shape, spec.dtype)


def _after(write: Use, old: NodeOutput | None) -> NodeOutput:
    """Returns the value that a write makes of `old`."""
    kind, (*factor, operand) = write.access.kind, write.operands
    if kind in (Kind.SET, Kind.SWAP):
        return operand
    assert old
    if kind is Kind.ADD:
        return elementwise("AddV2", old, operand)
    return elementwise(_JOINS[kind], elementwise("Mul", old, *factor), operand)
