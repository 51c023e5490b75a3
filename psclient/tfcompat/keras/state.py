"""Where Keras 3 keeps a model's state. Keras is not imported for a program that has not done so.

Covered by `tests/tfcompat/test_keras_state.py`.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from psclient.kinds import Initializer, Layer, Optimizer, Trackable, Variable

TRAINED_LIST, STATE_LIST = "_trainable_variables", "_variables"
"""The attributes in which an optimizer lists what it trains, and all its own variables."""

_KERAS_ATTRIBUTES = {TRAINED_LIST, "_non_trainable_variables", "_compiled_trainable_state"} | {
    "_layers",
    "_operations",
    "_operations_by_depth",
    "_nodes_by_depth",
}
_PLAIN = str | bytes | int | float  # a vocabulary may be a list of millions of these


class Attribute(NamedTuple):
    """A value among a layer's attributes, with the path to it from that layer.

    Attributes:
        path: The attribute's name, and the keys of any dicts on the way, such as "tables/ad".
        in_list: Whether there is a list on the way, so that `path` may not be its alone.
    """

    thing: Trackable
    path: str = ""
    in_list: bool = False


class PendingVariable(NamedTuple):
    """A Keras 3 variable whose `tf.Variable` is being made."""

    path: str
    initializer: Initializer
    shape: tf.TensorShape


def pending_keras_variable(initial_value: Any) -> PendingVariable | None:
    """Returns the variable for which Keras has passed `initial_value`, or `None` if it has not.

    Keras passes a lambda that closes over the variable and its initializer.
    See test_a_large_variable_starts_as_it_does_in_local_keras.
    """
    if not inspect.isfunction(initial_value) or not initial_value.__qualname__.startswith(
        "Variable._initialize_with_initializer."
    ):
        return None
    names = inspect.getclosurevars(initial_value).nonlocals
    if not is_keras(names.get("self"), "Variable") or "initializer" not in names:
        return None
    return PendingVariable(names["self"].path, names["initializer"], names["self"].shape)


@functools.cache
def intercept_variables(create: Callable[[Variable, Any, Callable[[Any], None]], None]) -> None:
    """Has each Keras 3 variable get its inside by `create(variable, value, initialize)`.

    `value` is a tensor, or what `pending_keras_variable` takes. `initialize` takes either that or a
    `tf.Variable`, which then is the inside.
    """
    kind = sys.modules["keras"].Variable
    original = kind._initialize

    def initialize(variable: Variable, value: Any) -> None:
        if isinstance(value, tf.Variable):
            return original(variable, value)
        create(variable, value, functools.partial(original, variable))

    kind._initialize = initialize


def is_loss_scale(path: str) -> bool:
    """Returns whether a Keras 3 variable of this path is the scale of a `LossScaleOptimizer`."""
    return path.rpartition("/")[2] == "dynamic_scale"


def change_dtype(variable: Variable, dtype: str) -> None:
    """Gives another type to a Keras 3 variable that has no inside yet."""
    variable._dtype = dtype


def declared_form(variable: Variable) -> tuple[tuple[int, ...] | None, str]:
    """Returns the shape, if known, and the type of a Keras 3 variable that has no inside yet."""
    return variable._shape, variable._dtype


def keras_fans(initializer: Initializer, shape: tuple[int, ...]) -> tuple[int, int]:
    """Returns the fan-in and the fan-out that a `VarianceScaling` initializer finds in `shape`."""
    module = importlib.import_module("keras.src.initializers.random_initializers")
    axes = {k: v for k, v in vars(initializer).items() if k in ("input_axes", "output_axes")}
    return module.compute_fans(shape, **axes)


def is_keras(thing: Trackable, kind: str) -> bool:
    """Returns whether `thing` is of the Keras 3 class `kind`, such as "Variable"."""
    return "keras" in sys.modules and isinstance(thing, getattr(sys.modules["keras"], kind))


def trained_by(optimizer: Optimizer) -> list[Any]:
    """Returns the variables that a Keras 3 optimizer was built for."""
    return getattr(optimizer, TRAINED_LIST)


def slots_of(optimizer: Optimizer) -> list[tuple[Any, str, Any]]:
    """Returns each slot of a Keras 3 optimizer, after its variable and the name of its list.

    An optimizer keeps each kind of slot in a list that is in the order of the variables it trains.
    """
    trained = trained_by(optimizer)
    return [
        (variable, name, slot)
        for name, slots in vars(optimizer).items()
        if name not in (STATE_LIST, TRAINED_LIST)
        if isinstance(slots, list) and len(slots) == len(trained)
        for variable, slot in zip(trained, slots, strict=True)
        if is_keras(slot, "Variable")
    ]


def is_average(slot_kind: str) -> bool:
    """Returns whether a kind of slot, as `slots_of` names it, is what `use_ema` keeps."""
    return slot_kind == "_model_variables_moving_average"


def starts_as_copy(optimizer: Optimizer, slot_kind: str) -> bool:
    """Returns whether a slot, by its name or its list's, starts as a copy of its variable."""
    is_free_of_schedule = type(optimizer).__name__ == "ScheduleFreeAdamW"
    return slot_kind.endswith("average") or (is_free_of_schedule and "momentum" in slot_kind)


def first_slot_value(optimizer: Optimizer, slot_kind: str) -> float:
    """Returns what any other slot starts as. Keras does not keep a variable's initializer."""
    is_accumulator = slot_kind == "_accumulators"
    return getattr(optimizer, "initial_accumulator_value", 0.0) if is_accumulator else 0.0


def storage_of(variable: Variable) -> Any:
    """Returns the TensorFlow variable inside a Keras 3 one, and anything else as it is."""
    return variable._value if is_keras(variable, "Variable") else variable


def is_layer(thing: Trackable) -> bool:
    """Returns whether `thing` is a layer or a model, of Keras 3 or of tf-keras."""
    return hasattr(type(thing), "_flatten_layers")


def optimizers_in(holder: Any) -> list[Any]:
    """Returns the Keras 3 optimizers that a layer or an optimizer keeps in its attributes."""
    found = {}
    for attribute in vars(holder).values():
        group = attribute.values() if isinstance(attribute, dict) else attribute
        for thing in group if isinstance(attribute, dict | list | tuple) else [attribute]:
            if is_keras(thing, "Optimizer"):
                found[id(thing)] = thing
    return list(found.values())


def own_state_of(holder: Any) -> list[Any]:
    """Returns the variables, layers and optimizers directly inside a Keras 3 layer or optimizer.

    TensorFlow's graph of objects misses some: it follows only attributes that were assigned while
    Keras was tracking, and no `SeedGenerator`.
    """
    if is_keras(holder, "Optimizer"):
        return [*holder._variables, *optimizers_in(holder)]
    weights = [*holder._trainable_variables, *holder._non_trainable_variables]
    return [*weights, *holder._layers, *optimizers_in(holder)]


def incidental_state_of(layer: Layer) -> list[Any]:
    """Returns the variables of a Keras 3 layer's own seed generators and metrics."""
    compiled = [
        vars(layer).get(name) for name in ("_loss_tracker", "_compile_metrics", "_compile_loss")
    ]
    metrics = [*filter(None, compiled), *layer._metrics]
    seeds = [generator.state for generator in layer._seed_generators]
    return [*seeds, *(variable for metric in metrics for variable in metric.variables)]


def attributes_of(layer: Layer) -> dict[int, Attribute]:
    """Returns all that a Keras 3 layer keeps in its author's attributes, by id."""
    found: dict[int, Attribute] = {}
    unvisited = [Attribute(held, name) for name, held in vars(layer).items()]
    for held, path, in_list in unvisited:
        if path in _KERAS_ATTRIBUTES or path.startswith("_self_") or id(held) in found:
            continue
        if isinstance(held, dict):
            unvisited += [Attribute(each, f"{path}/{key}", in_list) for key, each in held.items()]
        elif isinstance(held, list | tuple):
            unvisited += [
                Attribute(each, path, True) for each in held if not isinstance(each, _PLAIN)
            ]
        found[id(held)] = Attribute(held, path, in_list)
    return found


def is_optimizer(thing: Trackable) -> bool:
    """Returns whether `thing` is an optimizer, of Keras 3 or of tf-keras."""
    return hasattr(type(thing), "apply_gradients")


def build_optimizer(optimizer: Optimizer, variables: list[Variable]) -> None:
    """Builds a Keras 3 optimizer in the scope that it was made in, as its slots require."""
    with optimizer._distribution_strategy.scope():
        optimizer.build(variables)


def wraps_optimizers(optimizer: Optimizer) -> bool:
    """Returns whether a Keras 3 optimizer leaves the slots to optimizers inside it."""
    return hasattr(optimizer, "inner_optimizer") or hasattr(optimizer, "optimizers")


def when_it_has_a_value(variable: Variable, action: Callable[[], object]) -> None:
    """Calls `action` now, or when Keras 3 gives a value to a variable that it made without one.

    It makes them so while it builds a model by tracing its `call`.
    """
    if not is_keras(variable, "Variable") or variable._value is not None:
        action()
        return
    initialize = variable._deferred_initialize

    def initialize_and_act() -> None:
        variable.__dict__.pop("_deferred_initialize", None)
        initialize()
        action()

    variable._deferred_initialize = initialize_and_act


def is_unbuilt(thing: Trackable) -> bool:
    """Returns whether `thing` is a layer or an optimizer that has yet to make its variables."""
    if is_layer(thing) or is_keras(thing, "Optimizer"):
        return not thing.built
    # The optimizers that came before Keras 2.11 have only their slots to show.
    return is_optimizer(thing) and not getattr(thing, "_built", getattr(thing, "_slots", True))


def layers_in(layer: Layer) -> list[Any]:
    """Returns a layer, and every layer inside it."""
    return list(layer._flatten_layers())


def sole_input_of(layer: Layer) -> Any:
    """Returns the `Input` layer that alone feeds a Keras 3 layer, with no weights between them."""
    inputs: list[Any] = []
    seen, unvisited = {id(layer)}, [layer]
    for operation in unvisited:
        for tensor in operation._inbound_nodes[0].input_tensors if operation._inbound_nodes else ():
            source = getattr(tensor, "_keras_history", [layer])[0]
            if id(source) not in seen:
                if getattr(source, "weights", None):
                    return None
                seen.add(id(source))
                (inputs if type(source).__name__ == "InputLayer" else unvisited).append(source)
    return inputs[0] if len(inputs) == 1 else None


def built_in_kinds(thing: Trackable) -> list[str]:
    """Returns the names of the classes of Keras's own layers that `thing` is an instance of."""
    return [kind.__name__ for kind in type(thing).__mro__ if ".src.layers." in kind.__module__]


def holds_tables(layer: Layer) -> bool:
    """Returns whether a layer is an `Embedding` or a user's own, whose weights may be tables."""
    built_in = built_in_kinds(layer)
    return "Embedding" in built_in or not set(built_in) - {"Layer"}
