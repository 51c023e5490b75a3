"""Warns of a dataset that calls Python in the client, which then feeds every worker."""

from __future__ import annotations

import warnings

import tensorflow as tf

from psclient.cluster import python_readers
from psclient.tfcompat.tracing.graph_defs import nodes_of
from psclient.tfcompat.tracing.op_conventions import PYTHON_OPS


def warn_of_python_ops(graph: tf.compat.v1.GraphDef) -> bool:
    """Warns if a dataset's graph calls Python in the client, and returns whether it did warn."""
    found = any(
        node.op in PYTHON_OPS and node.attr["token"].s != python_readers.TOKEN.encode()
        for node in nodes_of(graph)
    )
    if found:
        warnings.warn(
            "This dataset holds a py_function, numpy_function or from_generator. That Python code "
            "exists in the client only, so every worker's data has to come from this one process. "
            "Use psclient.ShardedDataset.from_generator, which runs Python on the workers, or "
            "read and parse with TensorFlow's own ops.",
            stacklevel=4,
        )
    return found
