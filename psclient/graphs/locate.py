"""Pointing an error from a worker at the line of the user's code that made the failing op."""

from __future__ import annotations

import re
import traceback
from collections.abc import Mapping
from pathlib import Path

import tensorflow as tf

_NODE = re.compile(r"\{\{node ([^}\s]+)\}\}")
_FUNCTION = re.compile(r"\{\{function_node \S+\}\} ?")
_LIST = re.compile(r"\d+ root error\(s\) found\.")
_ITEM = re.compile(r"(?ms)^  \(\d+\) ([A-Z_]+): (.*?)\n(?=  \(\d+\) [A-Z_]+: |\d+ successful op)")
_TENSORFLOW = str(Path(tf.__file__).parent)
# The packages from which a user's function is traced.
_TRACERS = tuple(str(Path(__file__).parents[1] / name) for name in ("submit", "data"))
_FRAMES = 8


def locate(
    error: tf.errors.OpError, function: str, sources: Mapping[str, tf.Operation]
) -> tf.errors.OpError:
    """The same error, naming the user's `function` and line in place of our wrapper."""
    message = _cause(_FUNCTION.sub("", error.message))
    node = _NODE.search(message)
    origin = _origin(node[1], sources) if node else ""
    message = _NODE.sub(r"\1", message)
    return type(error)(None, None, f"In {function}: {message}{origin}")


def _cause(message: str) -> str:
    """When several parts of a call fail at once, TensorFlow lists them all, echoes included."""
    items = _ITEM.findall(message) if _LIST.match(message) else []
    causes = (text for code, text in items if code != "CANCELLED" and not _LIST.match(text))
    return next(causes, message)


def _origin(node: str, sources: Mapping[str, tf.Operation]) -> str:
    # A node inside a loop or a branch is named after the op that holds it.
    while node and node not in sources:
        node = node.rpartition("/")[0]
    stack = list(sources[node].traceback) if node else []
    ours = [i for i, frame in enumerate(stack) if frame.filename.startswith(_TRACERS)]
    frames = [
        traceback.FrameSummary(frame.filename, frame.lineno, frame.name)
        for frame in stack[max(ours, default=-1) + 1 :]
        if not frame.filename.startswith(_TENSORFLOW)
    ][-_FRAMES:]
    lines = "".join(traceback.format_list(frames)).rstrip()
    return f"\nThat op was made at:\n{lines}" if lines else ""
