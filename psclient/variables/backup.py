"""The client's copies of the small values on the ps tasks that a checkpoint leaves out."""

from __future__ import annotations

import time
import weakref
from typing import Any

import tensorflow as tf

from psclient.tfcompat.variables import handle_of, parts_of
from psclient.variables.entries import TablePart
from psclient.variables.registry import REGISTRY

_SMALL_ELEMENTS = 1 << 14


class UnsavedValueBackup:
    """Copies of the small variables and table constants that are not under the checkpoint `root`.

    Libraries make such things unasked, as Keras does its step counters and a table its default
    value, and cannot do without them after a ps has restarted.
    """

    def __init__(self, root: tf.train.Checkpoint) -> None:
        self.copied_at = 0.0  # the `time.monotonic()` of the latest copies
        self._root = root
        self._must_search = True
        self._values: dict[int, tuple[weakref.ref[Any], Any]] = {}  # by the id of each

    def expect_new_variables(self) -> None:
        """Has the next `copy_values` look for what to copy, which is too slow to do every time."""
        self._must_search = True

    def copy_values(self) -> None:
        """Replaces the copies by the values of now."""
        if self._must_search:
            self._must_search = False  # first, since another thread may set it meanwhile
            try:
                copies = [(thing, self._copy_if_readable(thing)) for thing in self._find_unsaved()]
            except BaseException:
                self._must_search = True
                raise
        else:
            things = [ref() for ref, _ in self._values.values()]
            copies = [(thing, thing.numpy()) for thing in things if thing is not None]
        self._values = {
            id(thing): (weakref.ref(thing), value) for thing, value in copies if value is not None
        }
        self.copied_at = time.monotonic()

    def value_of(self, thing: tf.Variable | tf.Tensor) -> Any:
        """Returns the copy of a variable or a constant, or `None` if there is none."""
        ref, value = self._values.get(id(thing), (None, None))
        return value if ref and ref() is thing else None

    def _find_unsaved(self) -> list[Any]:
        everything = tf.train.TrackableView(self._root).descendants()
        saved = [part for thing in everything for part in parts_of(thing) or [thing]]
        seen = {id(part.handle) for part in saved if hasattr(type(part), "handle")}
        REGISTRY.discover()
        candidates = []
        for part in REGISTRY.parts_on():
            if (owner := part.owner) is not None and id(handle_of(owner)) not in seen:
                seen.add(id(handle_of(owner)))
                candidates += part.constants if isinstance(part, TablePart) else [owner]
        return [
            thing
            for thing in candidates
            if thing.shape.is_fully_defined() and thing.shape.num_elements() <= _SMALL_ELEMENTS
        ]

    def _copy_if_readable(self, thing: tf.Variable | tf.Tensor) -> Any:
        """Returns the value of now, or else the last copy, or else `None`."""
        try:
            return thing.numpy()
        except tf.errors.OpError:  # it is left over from another cluster, or its ps has just failed
            return self.value_of(thing)
