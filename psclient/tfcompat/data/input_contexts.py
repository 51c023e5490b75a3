"""Passes psclient's `InputContext` to the dataset functions that a strategy calls.

`ParameterServerStrategy.distribute_datasets_from_function` tells every worker that it is pipeline 0
of 1. See `test_each_worker_is_told_its_share`.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import input_lib

from psclient.tfcompat.attributes import attributes_set
from psclient.tfcompat.tracing.functions import key_traces_by

ContextMaker = Callable[[int], tf.distribute.InputContext]
"""Takes the number of replicas in sync, and returns the context to pass."""


class _ThreadState(threading.local):
    """This thread's maker of `InputContext`s, and the key that forces a new trace."""

    make_context: ContextMaker | None = None
    trace_key: object = None


_state = _ThreadState()


def input_contexts_from(make_context: ContextMaker) -> contextlib.AbstractContextManager[None]:
    """Has each dataset function that this thread calls get its context from `make_context`.

    A `tf.function` that is called in the block is traced afresh, since an earlier trace may have
    had another context. That does not apply within the functions of a dataset, such as a `map`'s.
    """
    _install()
    return attributes_set(_state, make_context=make_context, trace_key=object())


def current_input_context() -> tf.distribute.InputContext:
    """Returns a context from the enclosing `input_contexts_from`, or else pipeline 0 of 1."""
    return _state.make_context(1) if _state.make_context else tf.distribute.InputContext()


@functools.cache
def _install() -> None:
    create = input_lib._create_datasets_from_function_with_input_context

    def create_datasets(contexts: Any, *args: Any) -> Any:
        if make_context := _state.make_context:
            contexts = [make_context(context.num_replicas_in_sync) for context in contexts]
        return create(contexts, *args)

    input_lib._create_datasets_from_function_with_input_context = create_datasets
    key_traces_by(_trace_key)


def _trace_key() -> object:
    return None if _state.trace_key is None or _in_a_datasets_function() else _state.trace_key


def _in_a_datasets_function() -> bool:
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function and not graph.name.startswith("Dataset_"):
        graph = graph.outer_graph
    return bool(graph.building_function)
