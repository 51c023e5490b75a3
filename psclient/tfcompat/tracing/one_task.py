"""Functions that run wholly on the task that they are called on, as one op of their caller.

Covered by `tests/keras/test_dynamic_cluster.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

_NAME = "psclient_on_one_task"


def one_task_function(function: Callable[..., Any], *specs: Any) -> Any:
    """Traces `function`, which captures nothing, for arguments of `specs`. It is never inlined.

    Any lock that it takes must be freed before it returns.
    """
    function.__name__ = _NAME
    traced = tf.function(function, autograph=False, experimental_attributes={"_noinline": True})
    with tf.init_scope(), tf.device(None):
        return traced.get_concrete_function(*specs)


def is_one_task_function(name: str) -> bool:
    """Returns whether a function in a graph's library came from `one_task_function`."""
    return _NAME in name
