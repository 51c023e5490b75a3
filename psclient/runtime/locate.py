"""Pointing an error from a worker at the line of the user's code that made the failing op."""

from __future__ import annotations

import os
import re
import traceback
from typing import Any

import tensorflow as tf

from psclient.runtime.graphs import CALL_NAME

_NODE = re.compile(rf"\{{\{{node \S*?\b{CALL_NAME}/\w*PartitionedCall/([^}}\s]+)\}}\}}")
_OUR_FUNCTIONS = re.compile(r"\{\{function_node \S*psclient_\S*\}\} ?")
_LIBRARIES = (os.path.dirname(tf.__file__), os.path.dirname(os.path.dirname(__file__)) + "/runtime")


def locate(error: tf.errors.OpError, concrete: Any) -> tf.errors.OpError:
    """The same error, naming the user's function and line in place of our wrapper."""
    message = _OUR_FUNCTIONS.sub("", error.message)
    node = _NODE.search(message)
    if node:
        message = _NODE.sub(r"\1", message) + _origin(node[1], concrete.graph)
    return type(error)(None, None, f"In {concrete.graph.name}: {message}")


def _origin(node: str, graph: tf.Graph) -> str:
    # A node inside a loop or a nested function is named after the op that holds it.
    holders = [op for op in graph.get_operations() if f"{node}/".startswith(f"{op.name}/")]
    if not holders:
        return ""
    stack = [tuple(frame) for frame in max(holders, key=lambda op: len(op.name)).traceback]
    frames = [frame for frame in stack if not frame[0].startswith(_LIBRARIES)]
    return "\nThat op was made at:\n" + "".join(traceback.format_list(frames[-3:])).rstrip()
