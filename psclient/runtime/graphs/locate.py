"""Pointing an error from a worker at the line of the user's code that made the failing op."""

from __future__ import annotations

import re
import traceback
from collections.abc import Mapping
from pathlib import Path

import tensorflow as tf

_NODE = re.compile(r"\{\{node ([^}\s]+)\}\}")
_FUNCTION = re.compile(r"\{\{function_node \S+\}\} ?")
_LIBRARIES = (str(Path(tf.__file__).parent), str(Path(__file__).parents[1]))


def locate(
    error: tf.errors.OpError, function: str, sources: Mapping[str, tf.Operation]
) -> tf.errors.OpError:
    """The same error, naming the user's `function` and line in place of our wrapper."""
    message = _FUNCTION.sub("", error.message)
    node = _NODE.search(message)
    origin = _origin(node[1], sources) if node else ""
    message = _NODE.sub(r"\1", message)
    return type(error)(None, None, f"In {function}: {message}{origin}")


def _origin(node: str, sources: Mapping[str, tf.Operation]) -> str:
    # A node inside a loop or a branch is named after the op that holds it.
    while node and node not in sources:
        node = node.rpartition("/")[0]
    stack = [tuple(frame) for frame in sources[node].traceback] if node else []
    frames = [frame for frame in stack if not frame[0].startswith(_LIBRARIES)][-3:]
    lines = "".join(traceback.format_list(frames)).rstrip()
    return f"\nThat op was made at:\n{lines}" if lines else ""
