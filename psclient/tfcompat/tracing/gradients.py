"""Giving a variable a gradient of our own making, with no op in the forward graph.

`tf.custom_gradient` would read the whole variable. Covered by `tests/keras/test_dynamic.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record as tapes
from tensorflow.python.ops import resource_variable_ops
from tensorflow.python.saved_model import save_context

hidden_from_tapes = tapes.stop_recording
has_tape = tapes.could_possibly_record
is_exporting = save_context.in_save_context


def note_use(*variables: tf.Variable) -> None:
    """Tells the gradient tapes, and the function that is being traced, that variables are used."""
    for variable in variables:
        resource_variable_ops.variable_accessed(variable)


def record(output: tf.Tensor, handle: tf.Tensor, gradient: Callable[[Any], Any]) -> None:
    """Has the tapes take `gradient(dy)` as the gradient of a variable, where `dy` is `output`'s."""
    tapes.record_operation("psclient", [output], [handle], lambda dy: [gradient(dy)])


def set_for_first_input(output: tf.Tensor, gradient: Callable[[tf.Operation, Any], Any]) -> None:
    """Has the op that makes `output`, if it is in a graph, pass a gradient to one input only."""
    if tf.is_symbolic_tensor(output):
        output.op._gradient_function = lambda op, dy: [
            gradient(op, dy),
            *[None] * (len(op.inputs) - 1),
        ]
