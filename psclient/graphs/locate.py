"""Points an error from a worker at the line of the user's code that made the failing op."""

from __future__ import annotations

import traceback
from collections.abc import Mapping
from pathlib import Path

import tensorflow as tf

from psclient.cluster import store_ops
from psclient.cluster.python_readers import ERROR_END, ERROR_START, TOKEN
from psclient.tfcompat import error_texts
from psclient.variables.creation import NEEDS_STORE

_TENSORFLOW_DIR = str(Path(tf.__file__).parent)
# The packages from which a user's function is traced.
_TRACING_DIRS = tuple(str(Path(__file__).parents[1] / name) for name in ("submit", "data"))
_MAX_FRAMES = 8
_PLAIN_SERVER = (
    "from_csv, from_generator and from_parquet run Python on the workers, which a plain "
    "tf.distribute.Server cannot do. Start each worker with psclient.serve instead, from the same "
    "release of psclient."
)


def locate(
    error: tf.errors.OpError,
    function: str,
    user_ops: Mapping[str, tf.Operation],
    table_names: Mapping[str, str],
) -> tf.errors.OpError:
    """Returns a copy of `error` that names the user's `function` and line, and not our wrapper.

    `user_ops` maps the name of each node in the wrapper to the user's op that it was copied from.
    `table_names` maps the name of each lookup to its table. The error of a Python reader has its
    own traceback, so it only loses what TensorFlow has added.
    """
    if ERROR_START in error.message:
        described = error.message.partition(ERROR_START)[2].partition(ERROR_END)[0]
        return type(error)(None, None, described)
    if error_texts.says_no_python_function(error.message, TOKEN):
        return tf.errors.FailedPreconditionError(None, None, _PLAIN_SERVER)
    if error_texts.says_no_python_function(error.message, store_ops.RUN):
        text = f"{function} uses variables of Keras 3 that are in the store. {NEEDS_STORE}"
        return tf.errors.FailedPreconditionError(None, None, text)
    message = error_texts.root_cause(error_texts.without_function_tags(error.message))
    node = error_texts.failing_node(message)
    origin = _describe_origin(node, user_ops) if node else ""
    table = f"\nThat is a lookup in {table_names[node]}." if node and node in table_names else ""
    message = error_texts.with_plain_node_names(message)
    return type(error)(None, None, f"In {function}: {message}{table}{origin}")


def _describe_origin(node: str, user_ops: Mapping[str, tf.Operation]) -> str:
    """Returns the user's part of the stack that made `node`, or "" if that is not known."""
    # A node inside a loop or a branch is named after the op that holds it.
    while node and node not in user_ops:
        node = node.rpartition("/")[0]
    stack = list(user_ops[node].traceback) if node else []
    tracer_frames = [i for i, frame in enumerate(stack) if frame.filename.startswith(_TRACING_DIRS)]
    frames = [
        traceback.FrameSummary(frame.filename, frame.lineno, frame.name)
        for frame in stack[max(tracer_frames, default=-1) + 1 :]
        if not frame.filename.startswith(_TENSORFLOW_DIR)
    ][-_MAX_FRAMES:]
    lines = "".join(traceback.format_list(frames)).rstrip()
    return f"\nThat op was made at:\n{lines}" if lines else ""
