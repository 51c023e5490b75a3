"""Giving existing Python variables and tables new resources on a ps that has restarted."""

from __future__ import annotations

import contextlib
import gc
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import tensorflow as tf

from psclient.clusters.spec import Task
from psclient.tfcompat.heap import replace_references
from psclient.tfcompat.variables import copy_handle_data, handle_of
from psclient.variables.backup import UnsavedValueBackup
from psclient.variables.entries import Part, TablePart, VariablePart
from psclient.variables.registry import REGISTRY


@contextlib.contextmanager
def recreate_handles(
    tasks: Collection[Task], backups: Sequence[UnsavedValueBackup]
) -> Iterator[None]:
    """Makes new resources for all that lived on `tasks`. Restore a checkpoint inside the block.

    A variable that has no value after the block gets the newest copy in `backups`, or else zeros
    and a warning.
    """

    backups = sorted(backups, key=lambda backup: -backup.copied_at)

    def backed_up(thing: Any) -> tf.Tensor | None:
        values = [value for backup in backups if (value := backup.value_of(thing)) is not None]
        return tf.constant(values[0], thing.dtype) if values else None

    REGISTRY.note_addresses()
    if tasks:
        gc.collect()  # so that nothing is made again for variables that are only garbage
        REGISTRY.discover()
    owners = {part: owner for part in REGISTRY.parts_on(tasks) if (owner := part.owner) is not None}
    parts = _replace_handles(owners, backed_up)
    yield
    for backup in backups:
        backup.expect_new_variables()
    zeroed = []
    for part in parts:
        if isinstance(part, VariablePart) and not part.has_value():
            if (value := backed_up(part.owner)) is None:
                dims = [size or 0 for size in part.shape] if part.shape.rank else []
                with tf.device(part.device):
                    value = tf.zeros(dims, part.dtype)
                zeroed.append(part.name)
            part.write(value)
    if zeroed:
        warnings.warn(
            "These variables were on a ps that restarted and are in no checkpoint, so they are now "
            f"zeros: {', '.join(sorted(zeroed))}. Pass them to client.checkpoint to keep them.",
            stacklevel=2,
        )


def _replace_handles(
    owners: dict[Part, Any], backed_up: Callable[[Any], tf.Tensor | None]
) -> list[Part]:
    """Swaps a new handle in for each old one, in traces too, and returns one part for each."""
    by_handle: dict[int, Part] = {}
    for part, owner in owners.items():  # two objects may share one handle
        by_handle.setdefault(id(handle_of(owner)), part)
    parts = list(by_handle.values())
    old, new = [handle_of(part.owner) for part in parts], [part.create_handle() for part in parts]
    for before, after in zip(old, new, strict=True):
        copy_handle_data(before, after)
    tables = [part for part in parts if isinstance(part, TablePart)]
    for constant in [constant for table in tables for constant in table.constants]:
        if (copy := backed_up(constant)) is not None:
            old.append(constant)
            new.append(copy)
    replace_references(old, new)
    for table in tables:
        table.initialize()
    return parts
