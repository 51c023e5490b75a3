"""`Chain`: a full checkpoint and its increments, as the run that may add to them knows them."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from psclient.checkpoints.saved import SavedCheckpoint
from psclient.checkpoints.stored_state import StoredState
from psclient.checkpoints.stored_tables import Earlier
from psclient.variables.stored.variable import StoredVariable

_MOST_INCREMENTS = 500  # however small they are, since a restore has to open each
# A chain of so many times its checkpoint ends although nothing has changed. A job that saves only
# as it starts and at SIGTERM would otherwise never end one.
_OVERGROWN = 3


class Chain(NamedTuple):
    """What the next increment needs to know of the checkpoints before it.

    Attributes:
        paths: That of the full checkpoint, and then of each increment.
        sizes: The bytes of each.
        saved_at: With all that follows, this is of the last of them.
        digest: As its manifest has it.
        tables: Where the changes of each large table begin, by its variable's number.
        arrays: Those of its encodings, by key.
    """

    paths: tuple[str, ...]
    sizes: tuple[int, ...]
    saved_at: float
    digest: str
    tables: Mapping[int, Earlier]
    arrays: Mapping[str, np.ndarray]

    @classmethod
    def after_restore(cls, saved: SavedCheckpoint, loaded: Mapping[str, StoredVariable]) -> Chain:
        """Returns the chain that has just been restored. No step may have run since.

        Args:
            loaded: The stored variables that are now just as it has them, by their keys there.
        """
        tables = {table for table in saved.tables.values() if loaded.keys() >= {*table.keys}}
        stored = StoredState({key: loaded[key] for table in tables for key in table.keys}, {})
        with stored.frozen(uuid.uuid4().hex):
            baselines = stored.baselines(is_restored=True)
        groups = {frozenset(table.keys) for table in tables}
        baselines = {n: at for n, at in baselines.items() if frozenset(at.keys.values()) in groups}
        arrays = {
            key: array
            for note in saved.notes
            if note.encoding
            for key, array in zip(
                note.encoding[2:], saved.encoding_of(note.name.path)[2:], strict=True
            )
            if key and array is not None
        }
        paths, sizes = zip(*((each.path, each.bytes) for each in saved.chain), strict=True)
        return cls(paths, sizes, saved.saved_at, saved.digest, baselines, arrays)

    def is_long(self, *, has_changed: bool) -> bool:
        """Returns whether a new full checkpoint is due."""
        most = self.sizes[0] * (1 if has_changed else _OVERGROWN)
        return sum(self.sizes[1:]) >= most or len(self.sizes) > _MOST_INCREMENTS

    def has_arrays(self, arrays: Mapping[str, np.ndarray]) -> bool:
        own = self.arrays
        return own.keys() == arrays.keys() and all(
            own[key] is each or np.array_equal(own[key], each) for key, each in arrays.items()
        )
