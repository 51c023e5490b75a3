"""The insides of Keras 3's layers that `DynamicEmbedding` and a restore need.

Covered by `tests/keras/test_dynamic.py` and `tests/checkpoints/test_names.py`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state

_SCOPE = "stateless_scope"


def take_inputs_as_given(layer: keras.Layer) -> None:
    """Keeps Keras from converting a layer's inputs, which it cannot do for strings."""
    layer._convert_input_args = False
    layer._allow_non_tensor_positional_args = True


def is_guessing_input_types() -> bool:
    """Returns whether an export is tracing a subclassed model with floats, whatever it takes.

    Keras drops that trace. But if it raises a `TypeError`, Keras omits the model's resources.
    """
    graph = tf.compat.v1.get_default_graph()
    while graph is not None and getattr(graph, "name", None) != "serving_default":
        graph = getattr(graph, "outer_graph", None)
    return graph is not None


@contextlib.contextmanager
def variables_made_at_once() -> Iterator[None]:
    """Gives new variables their values now, even while Keras builds a model by tracing it."""
    scope = global_state.get_global_attribute(_SCOPE)
    global_state.set_global_attribute(_SCOPE, None)
    try:
        yield
    finally:
        global_state.set_global_attribute(_SCOPE, scope)


def after_building(layer: keras.Layer, action: Callable[[], object]) -> None:
    """Has a layer make its variables with their values when it is built, and then call `action`.

    This replaces any earlier action. Keras hides an error of an inner layer's `build`, and goes on.
    So after an error of `action` the layer stays unbuilt, and each try to build it raises that.
    """
    build = getattr(layer.build, "without_action", layer.build)
    if getattr(build, "_is_default", False):
        return  # it has no variables of its own to make
    errors: list[Exception] = []

    @functools.wraps(build)
    def build_and_act(*args: Any, **options: Any) -> None:
        if errors:
            raise errors[0]
        with tf.init_scope(), variables_made_at_once():
            build(*args, **options)
            try:
                action()
            except ValueError as error:
                errors.append(error)
                layer.built = False
                raise
        vars(layer)["build"] = build

    build_and_act.without_action = build  # type: ignore[attr-defined]
    vars(layer)["build"] = build_and_act
