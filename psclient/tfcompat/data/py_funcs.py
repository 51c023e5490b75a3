"""Calling Python in whichever process runs an op, and a dataset that cleans up after itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import script_ops

from psclient.kinds import Structure
from psclient.tfcompat.data.dataset_steps import flat_layout, traced_step, untuned


def register(token: str, function: Callable[..., Any]) -> None:
    """Has each `PyFunc` op with this token call `function`, if the op runs in this process.

    The op looks its token up when it runs, so another process may have built the graph. The caller
    must keep `function` alive. See `test_a_python_op_finds_its_function_by_a_token`.
    """
    script_ops._py_funcs._funcs[token] = function


def stateful_dataset(
    argument: tf.Tensor,
    open_fn: Callable[[tf.Tensor], tf.Tensor],
    next_fn: Callable[[tf.Tensor], Any],
    close_fn: Callable[[tf.Tensor], tf.Tensor],
    element_spec: Structure,
) -> tf.data.Dataset:
    """Returns a dataset of what `next_fn` gives, until that fails with `OutOfRangeError`.

    Each iterator calls `open_fn` with `argument`, and passes the result to the other two functions.
    It calls `close_fn` at its end, or when it is freed before that. See
    `test_a_stateful_dataset_is_closed_when_its_iterator_is_freed`.
    """
    opening = traced_step(open_fn, tf.type_spec_from_value(argument))
    taking, closing = (
        traced_step(fn, opening.output_structure).function for fn in (next_fn, close_fn)
    )
    variant = tf.raw_ops.GeneratorDataset(
        init_func_other_args=[argument, *opening.function.captured_inputs],
        next_func_other_args=taking.captured_inputs,
        finalize_func_other_args=closing.captured_inputs,
        init_func=opening.function,
        next_func=taking,
        finalize_func=closing,
        **flat_layout(element_spec),
    )
    return untuned(tf.data.experimental.from_variant(variant, element_spec))
