"""What a *change* holds, and the function of standard ops by which a served model takes one.

A change is a folder with one bundle. Its header has a number that only its version has, and its own
number. Each variable that the model reads is there under its position: whole if it is small, and
otherwise as ids and rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from psclient.checkpoints.bundle_writer import BundleWriter
from psclient.checkpoints.stored_tables import SMALL_BYTES
from psclient.serving.served_tables import IS_WHOLE, REMOVED, ROWS
from psclient.store.served_snapshot import IDS
from psclient.tfcompat.resourceless import ExportedResource, is_exporting
from psclient.variables.creation import on_client
from psclient.variables.registry import variable_registry
from psclient.variables.stored.dynamic import table_of
from psclient.variables.stored.served_table import write_rows

BUNDLE, HEADER = "change", "header"


class _Mutex(ExportedResource):
    """The lock that a served model holds while it takes a change."""

    def create(self) -> tf.Tensor:
        return tf.raw_ops.MutexV2(shared_name=self.shared_name)


def is_sent_whole(variable: Any) -> bool:
    """Returns whether each change has all of a variable."""
    size = variable.shape.num_elements() * variable.dtype.size
    return size <= SMALL_BYTES and not table_of(variable)


def add_endpoint(archive: Any, variables: Sequence[Any], identity: int) -> None:
    """Gives a Keras archive the endpoint `apply_changes`, which takes the path of a change."""
    with on_client():
        applied = tf.Variable(0, False, name="changes_applied", dtype=tf.int64)
    archive.track(mutex := _Mutex())

    def apply_changes(path: tf.Tensor) -> tf.Tensor:
        if not is_exporting():  # Keras traces it once more, only to list the variables
            return tf.zeros([], tf.int64)
        folder = tf.reshape(path, [])  # TensorFlow Serving's batching needs a first dimension
        with tf.control_dependencies([lock := tf.raw_ops.MutexLock(mutex=mutex.handle)]):
            number, checked = _check(folder, identity, applied + 1)
        with tf.control_dependencies(checked):
            written = _apply(folder, variables)
        with tf.control_dependencies(written):
            counted = applied.assign(number, read_value=False)
        with tf.control_dependencies([counted]):
            released = tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
        with tf.control_dependencies([released]):
            return tf.fill(tf.shape(path), number)

    archive.add_variable_collection("changes_applied", [applied])
    archive.add_endpoint("apply_changes", apply_changes, [tf.TensorSpec(None, tf.string, "path")])


def _check(folder: tf.Tensor, identity: int, due: tf.Tensor) -> tuple[tf.Tensor, list[Any]]:
    """Returns a change's number, and ops that fail unless it is the next one of this version."""
    owner, number = tf.unstack(_read(folder, {HEADER: tf.int64})[HEADER], 2)
    foreign = tf.strings.join([folder, " is a change of another model, or of another version."])
    words = [folder, " is change ", tf.as_string(number), ", but this model needs change "]
    misplaced = tf.strings.join([*words, tf.as_string(due), " next."])
    problem = tf.where(owner == identity, misplaced, foreign)
    is_due = (owner == identity) & (number == due)
    return number, [tf.raw_ops.Assert(condition=is_due, data=[problem])]


def _apply(folder: tf.Tensor, variables: Sequence[Any]) -> list[Any]:
    """Reads all of a change with one op, so that a damaged one changes nothing, and writes it."""
    wanted: dict[str, tf.DType] = {}
    for key, variable in enumerate(variables):
        if is_sent_whole(variable):
            wanted[str(key)] = variable.dtype
        else:
            wanted |= {f"{key}/{IDS}": tf.int64, f"{key}/{ROWS}": variable.dtype}
        if table_of(variable):
            wanted |= {f"{key}/{REMOVED}": tf.int64, f"{key}/{IS_WHOLE}": tf.bool}
    found, written = _read(folder, wanted), []
    for key, variable in enumerate(variables):
        if is_sent_whole(variable):
            whole = found[str(key)]
            written.append(tf.raw_ops.AssignVariableOp(resource=variable.handle, value=whole))
            continue
        ids = tf.reshape(found[f"{key}/{IDS}"], [-1])
        rows = tf.ensure_shape(found[f"{key}/{ROWS}"], [None, *variable.shape[1:]])
        if table := table_of(variable):
            removed = tf.reshape(found[f"{key}/{REMOVED}"], [-1])
            is_whole = tf.reshape(found[f"{key}/{IS_WHOLE}"], [])
            written.append(table.served.change(ids, rows, removed, is_whole))
        else:  # after a scatter, TensorFlow would copy a dense layer's weights at each request
            with tf.control_dependencies([write_rows(variable.handle, ids, rows)]):
                written.append(tf.raw_ops.DisableCopyOnRead(resource=variable.handle))
    return written


def _read(folder: tf.Tensor, wanted: dict[str, tf.DType]) -> dict[str, tf.Tensor]:
    if not wanted:
        return {}
    found = tf.raw_ops.RestoreV2(
        prefix=tf.strings.join([folder, BUNDLE], "/"),
        tensor_names=[*wanted],
        shape_and_slices=[""] * len(wanted),
        dtypes=[*wanted.values()],
    )
    return dict(zip(wanted, found, strict=True))


class OrdinaryChange:
    """What has changed in a variable that is not in a store, which only its own value can tell.

    Making it reads the variable, so no step may run. Only a fingerprint of each row is kept.

    Args:
        earlier: The `prints` of the last publication. Without them, no row is kept.
        check: Is shown each run of rows, and raises to stop the publication.
    """

    def __init__(self, variable: Any, earlier: np.ndarray | None, check: Any) -> None:
        (part,) = variable_registry().entry_of(variable).parts
        self.prints, self._arrays = np.zeros(0, np.int64), dict[str, np.ndarray]()
        if is_sent_whole(variable):
            check(whole := part.read())
            self._arrays[""] = np.asarray(whole.numpy())
            return
        prints, ids, rows = [], [], []
        for run in part.ranges(part.rows) if part.is_large else [part.rows]:
            check(value := part.read_rows(run) if part.is_large else part.read())
            with tf.device(part.device):
                prints.append(tf.bitcast(tf.fingerprint(value), tf.int64).numpy())
                if earlier is not None:
                    at = np.flatnonzero(prints[-1] != earlier[run.start : run.stop])
                    ids.append(at + run.start)
                    rows.append(tf.gather(value, at).numpy())
        self.prints = np.concatenate(prints)
        if earlier is not None:
            self._arrays = {f"/{IDS}": np.concatenate(ids), f"/{ROWS}": np.concatenate(rows)}

    @property
    def bytes(self) -> int:
        return sum(array.nbytes for array in self._arrays.values())

    def write(self, files: BundleWriter, key: str) -> None:
        for ending, array in self._arrays.items():
            files.add_array(key + ending, array)
