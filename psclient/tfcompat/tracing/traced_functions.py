"""Copying a `tf.function` without its traces, which hold graphs and cannot be pickled."""

from __future__ import annotations

from typing import Any

from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function
from tensorflow.python.util import tf_decorator


def untraced_copy(value: Any) -> Any:
    """Returns a new `tf.function` with the options of `value`, if that is one that has been traced.

    Otherwise it returns `None`. See `test_a_traced_function_is_copied_with_its_options`.
    """
    if not isinstance(value, Function) or value._variable_creation_config is None:
        return None
    target = value.python_function
    return tf_decorator.make_decorator(target, value._clone(target), "tf.function")
