"""Taking all of a client's state back to its newest checkpoints, or refusing to."""

from __future__ import annotations

import gc
from collections.abc import Collection, Sequence

from psclient.checkpoints.moments import Moments
from psclient.checkpoints.names import listed
from psclient.checkpoints.objects import CheckpointedObjects
from psclient.checkpoints.saved import SavedCheckpoint
from psclient.cluster.spec import Task
from psclient.errors import ParameterServerFailureError
from psclient.variables.capacity import describe_bytes
from psclient.variables.entries import Part
from psclient.variables.recreation import recreate_handles
from psclient.variables.registry import variable_registry
from psclient.variables.unsaved import MOST_BYTES, parts_in


class Sources:
    """The checkpoints from which a rollback takes each part's value."""

    def __init__(self, oldest_first: Sequence[tuple[SavedCheckpoint, set[Part]]] = ()) -> None:
        self._newest_first = [saved for saved, _ in oldest_first[::-1]]
        self.of_part = {part: saved for saved, parts in oldest_first for part in parts}

    def newest_of(self, parts: Collection[Part]) -> SavedCheckpoint | None:
        """Returns the newest source of any of `parts`, or else of anything."""
        found = [self.of_part[part] for part in parts if part in self.of_part]
        candidates = found or self.of_part.values() or self._newest_first
        return max(candidates, key=lambda saved: saved.saved_at, default=None)


def roll_back(
    everything: Collection[CheckpointedObjects], moments: Moments, emptied: Collection[Task]
) -> Sources:
    """Makes the variables of `emptied` ps tasks again, and gives all state its earlier value.

    Everything is checked before anything changes. No closure may be running.
    """
    found = [(each.prepare_restore(is_recovery=True), each) for each in everything]
    prepared = [(restoration, objects) for restoration, objects in found if restoration]
    if not prepared:
        return Sources()
    prepared.sort(key=lambda pair: pair[0].saved.saved_at)
    if emptied:
        gc.collect()  # so that garbage is neither made again nor missed
    variable_registry().discover()
    sources = Sources([(r.saved, parts_in(r.restored)) for r, _ in prepared])

    def source_of(parts: Collection[Part]) -> str:
        return saved.path if (saved := sources.newest_of(parts)) else ""

    unsaved = moments.unsaved.plan(moments.snapshot_at(source_of(())), emptied, sources.of_part)
    if lost := sorted(set(unsaved.lost)):
        names = listed(lost)
        raise ParameterServerFailureError(
            f"Cannot recover, because no checkpoint has {names}. The client keeps copies of only "
            f"{describe_bytes(MOST_BYTES)} of such state, and none for the slots of a saved "
            "dynamic table. Pass it to client.checkpoint too, and run the program again. If it is "
            "no longer needed, drop it and call recover() again."
        )

    def restore() -> None:
        recreate_handles(emptied, unsaved.constants)
        for part, value in unsaved.values.items():
            if part.owner is not None:
                value.give_to(part)
        for restoration, objects in prepared:  # the newest last, so that it wins
            objects.restore(restoration)

    moments.with_data_taken_back(source_of, restore)
    return sources
