"""Taking all of a client's state back to its newest checkpoints, or refusing to."""

from __future__ import annotations

import gc
from collections.abc import Collection, Mapping

import numpy as np
import tensorflow as tf

from psclient.checkpoints.checkpointer_set import CheckpointerSet
from psclient.checkpoints.moments import Sources
from psclient.checkpoints.names import listed
from psclient.cluster.spec import Task
from psclient.errors import ParameterServerFailureError
from psclient.tfcompat.heap import replace_references
from psclient.tfcompat.tracing.graphs import copy_handle_data
from psclient.tfcompat.variables import (
    ANONYMOUS_NAME,
    create_table_handle,
    handle_of,
    initialize_table,
)
from psclient.variables.capacity import describe_bytes
from psclient.variables.entries import Part, TablePart, VariablePart
from psclient.variables.registry import variable_registry
from psclient.variables.stored.variable import StoredPart
from psclient.variables.unsaved import MOST_BYTES, parts_in


def roll_back(checkpoints: CheckpointerSet, emptied: Collection[Task]) -> None:
    """Makes the variables of `emptied` ps tasks again, and gives all state its earlier value.

    Everything is checked before anything changes. No closure may be running.
    """
    saver, everything = checkpoints.saver, checkpoints.by_directory.values()
    moments = saver.moments
    found = [(each.prepare_restore(is_recovery=True), each) for each in everything]
    prepared = [(restoration, objects) for restoration, objects in found if restoration]
    if not prepared:
        moments.sources = Sources()
        return
    prepared.sort(key=lambda pair: pair[0].saved.saved_at)
    if emptied:
        gc.collect()  # so that garbage is neither made again nor missed
    variable_registry().discover()
    sources = Sources([(r.saved, parts_in(r.restored)) for r, _ in prepared])
    snapshot = moments.snapshot_at(sources.path_of(()))
    unsaved = moments.unsaved.plan(snapshot, emptied, sources.of_part)
    if lost := sorted(set(unsaved.lost)):
        raise ParameterServerFailureError(
            f"Cannot recover, because no checkpoint has {listed(lost)}. The client keeps copies "
            f"of only {describe_bytes(MOST_BYTES)} of such state, and none for the slots of a "
            "saved dynamic table. Pass it to client.checkpoint too, and run the program again. If "
            "it is no longer needed, drop it and call recover() again."
        )
    for restoration, _ in prepared:
        restoration.saved.progress = moments.progress_at(restoration.saved)
    with moments.taking_data_back(sources):
        _recreate_handles(emptied, unsaved.constants)
        for part, value in unsaved.values.items():
            if part.owner is not None:
                value.give_to(part)
        for restoration, objects in prepared:  # the newest last, so that it wins
            objects.restore(restoration)
    moments.sources = sources
    for restoration, objects in prepared:
        objects.note_restored(restoration, saver.version)
    saver.not_finite = None


def _recreate_handles(tasks: Collection[Task], constants: Mapping[Part, list[np.ndarray]]) -> None:
    """Makes new resources, with no values, for all that lived on `tasks`. Traces get them too.

    Args:
        constants: Copies of the plain tensors that each table keeps.
    """
    variable_registry().note_addresses()
    owners = {
        part: owner
        for part in variable_registry().parts_on(tasks)
        if (owner := part.owner) is not None
    }
    stored = [part for part in owners if isinstance(part, StoredPart)]
    for each in sorted(stored, key=lambda part: part.number):  # a slot comes after its variable
        each.create()
        del owners[each]
    by_handle: dict[int, Part] = {}
    for part, owner in owners.items():  # two objects may share one handle
        by_handle.setdefault(id(handle_of(owner)), part)
    parts = list(by_handle.values())
    old, new = [handle_of(part.owner) for part in parts], [*map(_new_handle, parts)]
    for before, after in zip(old, new, strict=True):
        copy_handle_data(before, after)
    tables = [part for part in parts if isinstance(part, TablePart)]
    for table in tables:
        for constant, copy in zip(table.constants, constants.get(table, ()), strict=False):
            old.append(constant)
            new.append(tf.constant(copy, constant.dtype))
    replace_references(old, new)
    for table in tables:
        initialize_table(table.owner)


def _new_handle(part: Part) -> tf.Tensor:
    """Makes a new resource, with no value yet, in place of one that its task has lost."""
    with tf.device(part.device):
        if not isinstance(part, VariablePart):
            return create_table_handle(part.owner)
        return tf.raw_ops.VarHandleOp(
            dtype=part.dtype, shape=part.shape, shared_name=ANONYMOUS_NAME
        )
