"""Gives the random ops and shuffles of a dataset or a step new seeds by shard, epoch or worker.

A seed is part of the graph, so every iterator of one trace would draw the same numbers. A function
that builds such a dataset therefore gets one copy, in which the seeds are attributes that each call
sets from a `Draw`.

- An op that has a seed keeps it, mixed with the epoch and the shard. Equal seeds stay equal.
- An op that has none gets one from the whole `Draw` and from its place in the graph.
- A seeded order that a split or a `shard` relies on is left alone. See `dataset_orders`.
- A random op has one state for all its runs. So a parallel `map`, `interleave` or loop that holds
  one runs its function in turn, or else the same `Draw` could give other elements.

A step with seeded ops gets one copy too, whose seed each call sets to its worker's *stream*. A
server fills that in when it first runs the copy, so any number of workers share it, and a step
costs no more. The seeds of Keras 3's generators get an offset in the same way. Ops that had equal
seeds still draw equal numbers on one worker, as paired shuffles need, and a dataset within a step
keeps its splits.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.core.protobuf.remote_tensor_handle_pb2 import RemoteTensorHandle

from psclient.graphs import dataset_orders, definitions
from psclient.graphs.dataflow import Dataflow
from psclient.graphs.dataset_orders import CUTS, Reliance
from psclient.graphs.definitions import Body, Library
from psclient.rpc import tensors
from psclient.rpc.channel import EagerChannel, Operand
from psclient.tfcompat.keras.seeds import SEED_OFFSET_NODE
from psclient.tfcompat.tracing import dataset_ops, function_definitions
from psclient.tfcompat.tracing.functions import ConcreteFunction

_STREAM, _OFFSET, _UNSEEDED = "psclient_stream", "psclient_offset", "psclient_unseeded"
_OFFSET_STEP = 1_000_003  # so that layers with neighbouring seeds do not take each other's numbers


class Draw(NamedTuple):
    """Says which random numbers one reading of a dataset gets.

    Attributes:
        seed: The dataset's own seed. Only the ops that have no seed depend on it.
    """

    seed: int
    epoch: int
    shard: int


def combined(*seeds: int) -> int:
    """Returns one seed that stands for several."""
    text = " ".join(map(str, seeds))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "little")


def _seed_attributes(stream: int, offset: int, unseeded: int = 0) -> dict[str, Any]:
    """Returns the attributes that a call of a copy must set.

    Args:
        stream: The first seed of each random op that had a seed.
        offset: What is added to each seed that is a tensor.
        unseeded: The first seed of each random op that had none.
    """
    return {_STREAM: stream, _OFFSET: tf.make_tensor_proto(offset, tf.int64), _UNSEEDED: unseeded}


@functools.lru_cache(maxsize=1024)
def stream_attributes(stream: int) -> dict[str, Any]:
    """Returns the attributes that a call of a copy must set. `stream` is above zero."""
    return _seed_attributes(stream, stream * _OFFSET_STEP)


def _attributes(draw: Draw) -> dict[str, Any]:
    stream = combined(draw.epoch, draw.shard)
    return _seed_attributes(stream, stream, combined(*draw))


_DEFAULTS = _attributes(Draw(0, 0, 0))


class Reseeded:
    """The copy of a concrete function, which runs with the random numbers of any `Draw`."""

    def __init__(self, function: ConcreteFunction, copy: Any) -> None:
        self._function, self._copy = function, copy
        self._uncached: Any = None
        self._passed_on = _handles_passed_on(copy.cached_definition)

    def run_and_keep(
        self, channel: EagerChannel, operands: Sequence[Operand], draw: Draw
    ) -> RemoteTensorHandle:
        """Does what `channel.run_and_keep(function, operands, tf.resource)` does.

        The operands include those of the function's captured inputs.
        """
        uncached = self._uncached = self._uncached or function_definitions.register_uncached(
            self._copy, self._caller(), self._passed_on
        )
        operands = [
            tensors.encode_strings([operand], ()) if index in self._passed_on else operand
            for index, operand in enumerate(operands)
        ]
        optional = channel.run_and_keep(uncached, operands, tf.variant, **_attributes(draw))
        try:
            layout = {"output_types": [tf.resource], "output_shapes": [tf.TensorShape([])]}
            return channel.run_and_keep("OptionalGetValue", [optional], tf.resource, None, **layout)
        finally:
            channel.release(optional)

    def call(self, arguments: Sequence[tf.Tensor], draw: Draw) -> Any:
        """Returns what `function(*arguments)` does, on the current device."""
        return self.for_draw(draw)([*arguments, *self._function.captured_inputs])

    def for_draw(self, draw: Draw | None) -> Callable[[Sequence[tf.Tensor]], Any]:
        """Returns a function of all the inputs, whose numbers go on from call to call.

        With no `draw` they are those of the seeds as traced, from their beginning. TensorFlow's
        Python cannot set a function's attributes, so this registers a small function that does.
        """
        if draw is None:
            caller = function_definitions.caller_of(self._function.function_def)
        else:
            caller = self._caller()
            definitions.fill_placeholders(caller.node_def, _attributes(draw))
            del caller.signature.attr[:]
        return function_definitions.register_copy(self._copy, caller, []).call_preflattened

    def _caller(self) -> Any:
        """Returns the definition of a function that only calls the copy."""
        caller = function_definitions.caller_of(self._copy.cached_definition)
        (node,) = caller.node_def
        definitions.redirect(caller, node, node.attr["f"].func, self._copy.cached_definition)
        return caller


def _handles_passed_on(definition: Any) -> set[int]:
    """Returns the indexes of the handles that a function only gives to its datasets."""
    others = [node for node in definition.node_def if not dataset_ops.is_dataset_op(node.op)]
    used = {tensor for node in others for tensor in node.input}
    arguments = enumerate(definition.signature.input_arg)
    return {i for i, each in arguments if each.type == tf.resource and each.name not in used}


def reseeded(
    function: ConcreteFunction, *, exact: bool = True, cuts: Collection[str] = CUTS
) -> Reseeded | None:
    """Returns the copy of `function`, or `None` if it has nothing random that needs one.

    Keep the result for as long as the function is in use, since it registers functions.

    Args:
        exact: Whether one `Draw` must always give the same elements. If not, the ops without a seed
            stay so, and what is parallel stays so.
        cuts: The kinds of op that rely on an order.
    """
    library, root = Library(function), deepcopy(function.function_def)
    if not _Reseeder(library, exact).change_function(root, _Context(cuts)):
        return None
    return Reseeded(function, library.register(root))


def may_be_seeded(flow: Dataflow) -> bool:
    """Returns `False` if `flow` plainly has no seed, which is cheaper to tell than to copy it."""
    return any(
        node.functions
        or "seed" in node.attrs
        or dataset_ops.is_dataset_op(node.kind)
        or (node.user_op is not None and SEED_OFFSET_NODE in node.user_op.name)
        for node in flow.nodes()
    )


def reseeded_step(function: Any) -> Any | None:
    """Returns the copy of a step's registered function, or `None` if nothing in it has a seed."""
    library, root = Library(function), deepcopy(function.cached_definition)
    context = _Context(dataset_ops.CUTS, in_step=True)
    changed = _Reseeder(library, exact=False).change_function(root, context)
    return library.register(root) if changed else None


def reseed_graph(graph: tf.compat.v1.GraphDef, draw: Draw) -> bool:
    """Changes the seeded ops in the graph of a serialized dataset. Returns whether it has any."""
    dataset_ops.forget_seed_generators(graph.node)
    changed = _Reseeder(Library(graph), exact=False).change(Body(graph), _Context(CUTS))
    definitions.fill_placeholders(graph.node, _attributes(draw))
    return changed


class _Context(NamedTuple):
    """Where a function is run.

    Attributes:
        cuts: The kinds of op that are cuts in it.
        on_outputs: How much a cut relies on what it returns.
        in_map: Whether it is a `map`'s, whose random values have no say in any order.
        in_step: Whether a step runs it, and not through a dataset. Its ops draw anew in each call,
            so that nothing can rely on their order.
    """

    cuts: Collection[str]
    on_outputs: Reliance = Reliance.NONE
    in_map: bool = False
    in_step: bool = False

    def within(self, node: Any, reliance: Reliance) -> _Context:
        """Returns the context of the functions that `node` runs."""
        is_map = node.op in dataset_ops.MAPS
        if is_map and reliance < Reliance.ROWS:
            reliance = Reliance.NONE
        is_dataset = dataset_ops.is_dataset_op(node.op)
        cuts = dataset_ops.CUTS if is_dataset else self.cuts
        return _Context(cuts, reliance, self.in_map or is_map, self.in_step and not is_dataset)


class _Reseeder:
    """Changes the seeds in one function or graph, and in copies of all that it runs."""

    def __init__(self, library: Library, exact: bool) -> None:
        self._library, self._exact = library, exact
        self._places = itertools.count(1)  # numbers the ops that have no seed
        self._stateful_ops = 0

    def change_function(self, definition: Any, context: _Context) -> bool:
        """Changes a `FunctionDef` in place, and returns whether so."""
        if not self.change(Body(definition), context):
            return False
        definition.signature.is_stateful = True
        dataset_ops.allow_attributes(definition)
        definitions.declare_attributes(definition, _DEFAULTS)
        return True

    def change(self, body: Body, context: _Context) -> bool:
        """Changes one body in place, and returns whether so."""
        relied_on = dataset_orders.reliances(
            body.nodes, self._library.definitions, context.cuts, body.outputs, context.on_outputs
        )
        changed = False
        for node in itertools.filterfalse(dataset_orders.is_own, list(body.nodes)):
            reliance = relied_on.get(node.name, Reliance.NONE)
            if function_definitions.is_random(node):
                is_order = not context.in_map or node.op == "RandomShuffle"
                keep = bool(reliance) and is_order and not context.in_step
                changed |= self._change_random_op(node, keep=keep)
            elif context.in_step and node.op == "Const" and SEED_OFFSET_NODE in node.name:
                node.attr["value"].placeholder, changed = _OFFSET, True
            elif dataset_ops.seed_inputs(node):
                changed |= self._change_shuffle(node, body, keep=bool(reliance))
            else:
                changed |= self._change_callees(node, body, context.within(node, reliance))
        return changed

    def _change_random_op(self, node: Any, *, keep: bool) -> bool:
        self._stateful_ops += 1
        seed, seed2 = node.attr["seed"], node.attr["seed2"]
        if seed.i or seed2.i:
            if not keep:
                seed2.i, seed.placeholder = combined(seed.i, seed2.i), _STREAM
            return True  # even so, since each call of a copy starts the op's numbers afresh
        if self._exact:
            seed2.i, seed.placeholder = next(self._places), _UNSEEDED
        return self._exact

    def _change_shuffle(self, node: Any, body: Body, *, keep: bool) -> bool:
        first, _ = dataset_ops.seed_inputs(node)
        if not lacks_seeds(node, body.by_name):
            if not keep:
                offset = body.constant(node, _OFFSET)
                node.input[first] = body.add(node, "AddV2", [node.input[first], offset], "z", "T")
            return not keep
        if self._exact:
            # It is drawn, since each dataset that a `flat_map` makes must have its own order.
            shape, least, most = (), 1, 1 << 62
            inputs = [body.constant(node, value) for value in (shape, least, most)]
            node.input[first] = body.add(node, "RandomUniformInt", inputs, "output", "T", "Tout")
            self._change_random_op(body.nodes[-1], keep=False)
        return self._exact

    def _change_callees(self, node: Any, body: Body, context: _Context) -> bool:
        """Gives `node` its own copies, so that two calls of an unseeded function still differ."""
        before = self._stateful_ops
        changed = self._library.change_callees(
            body, node, lambda copy: self.change_function(copy, context)
        )
        if self._exact and self._stateful_ops > before:
            dataset_ops.run_in_turn(node)
            return True
        return changed


def lacks_seeds(node: Any, nodes: Mapping[str, Any]) -> bool:
    """Returns whether a node is random, and has no seed. `nodes` are those of its body, by name."""
    if function_definitions.is_random(node):
        return not function_definitions.draws_from_a_seed(node)
    seeds = [
        definitions.constant_value(node.input[i], nodes) for i in dataset_ops.seed_inputs(node)
    ]
    return seeds == [0, 0]
