"""Reads and changes the cluster that TensorFlow's eager context is connected to."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context

from psclient.tfcompat.patches import function_library_locked


def context_id() -> int:
    """Returns the number by which every server knows this process's eager context."""
    return pywrap_tfe.TFE_GetContextId(context.context()._handle)


def connected_spec() -> dict[str, dict[int, str]]:
    """Returns the tasks that TensorFlow is connected to, including this process."""
    server_def = context.get_server_def()
    return {job.name: dict(job.tasks) for job in server_def.cluster.job} if server_def else {}


def has_functions() -> bool:
    """Returns whether this process has traced any function that it still has."""
    return context.context()._initialized and bool(context.context().list_function_names())


def make_first_constant() -> None:
    """Makes a constant in the client, so that no later one has to wait for any other task.

    For the first one TensorFlow registers a function on every task, and holds the interpreter lock
    meanwhile. See `test_a_constant_in_the_client_needs_no_other_task`.
    """
    tf.constant([0])  # not a scalar, which may come from a cache


@contextlib.contextmanager
def failed_connection_forgotten() -> Iterator[None]:
    """Lets TensorFlow's first connection be tried again, if it fails within this block.

    TensorFlow records the tasks before it connects, and would take the next try for an update.
    See `test_a_server_that_dies_while_the_client_connects`.
    """
    eager_context, before = context.context(), context.get_server_def()
    try:
        yield
    except BaseException as error:
        if eager_context._context_handle is None or not context_id():
            eager_context._server_def = before
        # Ctrl-C takes effect while TensorFlow makes its error. See test_ctrl_c_while_connecting.
        if isinstance(error, RuntimeError) and "REPLACED BY KeyboardInterrupt" in str(error):
            raise KeyboardInterrupt from None
        raise


def update_cluster(spec: Mapping[str, Mapping[int, str]]) -> None:
    """Connects TensorFlow to exactly these tasks.

    Tasks that were connected before keep their variables and functions. See
    `test_a_cluster_update_keeps_the_context_and_the_variables`.
    """
    server_def = copy.deepcopy(context.get_server_def())
    server_def.cluster.CopyFrom(
        tf.train.ClusterSpec({job: tasks for job, tasks in spec.items() if tasks}).as_cluster_def()
    )
    server_def.ClearField("cluster_device_filters")
    with function_library_locked():
        context.update_server_def(server_def)
