"""Giving existing Python variables and tables new resources on a ps that has restarted."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np
import tensorflow as tf

from psclient.cluster.spec import Task
from psclient.tfcompat.heap import replace_references
from psclient.tfcompat.tracing.graphs import copy_handle_data
from psclient.tfcompat.variables import handle_of
from psclient.variables.entries import Part, TablePart
from psclient.variables.registry import variable_registry


def recreate_handles(tasks: Collection[Task], constants: Mapping[Part, list[np.ndarray]]) -> None:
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
    by_handle: dict[int, Part] = {}
    for part, owner in owners.items():  # two objects may share one handle
        by_handle.setdefault(id(handle_of(owner)), part)
    parts = list(by_handle.values())
    old, new = [handle_of(part.owner) for part in parts], [part.create_handle() for part in parts]
    for before, after in zip(old, new, strict=True):
        copy_handle_data(before, after)
    tables = [part for part in parts if isinstance(part, TablePart)]
    for table in tables:
        for constant, copy in zip(table.constants, constants.get(table, ()), strict=False):
            old.append(constant)
            new.append(tf.constant(copy, constant.dtype))
    replace_references(old, new)
    for table in tables:
        table.initialize()
