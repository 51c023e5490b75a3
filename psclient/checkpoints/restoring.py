"""Restoring a checkpoint whole, or saying why not."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from psclient.checkpoints.completeness import incompleteness, is_within, swapped_layer
from psclient.checkpoints.dynamic_tables import overflow, partial_tables
from psclient.checkpoints.leftovers import Leftovers
from psclient.checkpoints.loading import Pairs, build_optimizers, load, misfit
from psclient.checkpoints.manifest import SavedItem, SavedNote
from psclient.checkpoints.matching import Matching
from psclient.checkpoints.names import LiveItem, Name
from psclient.checkpoints.notes import empty_holders, load_notes
from psclient.checkpoints.rearranging import Move, Rearrangement
from psclient.checkpoints.saved import SavedCheckpoint
from psclient.tfcompat.checkpoints import HIDDEN_LINK, restore_when_made
from psclient.tfcompat.keras.state import is_keras, is_layer, is_optimizer, is_unbuilt, storage_of
from psclient.tfcompat.variables import parts_of
from psclient.variables.stored.variable import StoredVariable

_ADVICE = "To load what does fit, use client.warm_start."
_KEEPER = "_psclient_restoration"


class CheckedState(tf.train.experimental.PythonState):
    """A `PythonState` that a restore loads once as a test, before it changes any variable."""


class Destination(NamedTuple):
    """The objects that a checkpoint is loaded into, and what that needs of their client.

    Attributes:
        drop_traces: Has the functions that captured some tensors traced again.
    """

    root: tf.train.Checkpoint
    options: tf.train.CheckpointOptions
    strategy: tf.distribute.Strategy
    drop_traces: Callable[[list[Any]], object]


class Restoration:
    """One restore of `saved` into some objects. Making it raises unless they fit.

    `apply` then restores what exists. Variables that are made later, such as those of a model that
    has not been built, get their values from TensorFlow as they are made, or else from `finish`.

    Args:
        is_recovery: Whether the objects may have state that was made after the save.

    Attributes:
        restored: The objects that it gives values to, as far as they exist.
        unmoved: The stored variables to which `apply` has given just what was saved, by key.
        unsaved_slots: The slots that exist, and that were made after the save.
        leftovers: What layers and optimizers that are not built may yet take from it, if anything.
    """

    def __init__(
        self, destination: Destination, saved: SavedCheckpoint, *, is_recovery: bool
    ) -> None:
        self.saved = saved
        self.leftovers: Leftovers | None = None
        self.unmoved: dict[str, StoredVariable] = {}
        self._to = destination
        self._is_recovery = is_recovery
        self._lock = threading.RLock()
        self._awaited: set[SavedItem] = set()  # what no object existed for
        self._noted: set[SavedNote] = set()  # the notes that have been loaded
        self._left_to_tensorflow: set[SavedItem] = set()  # what it restores as that is made
        self._waiting: list[Any] = []  # the layers and optimizers that the leftovers are for
        self._unbuilt: set[Name] = set()  # what has been seen unbuilt, while anything still is
        matching = self._match()
        self._moves = self._check(matching, matching.pairs, first=True)
        self._check_positions(matching.pairs)
        self._matching: Matching | None = matching  # until `apply`
        self.restored = [live.thing for live in matching.pairs]
        self.unsaved_slots = [live.thing for live in matching.unmatched_live() if live.slot_of]

    def apply(self) -> None:
        """Gives each object that exists its saved state."""
        with self._lock:
            matching, self._matching = self._matching, None
            assert matching
            if build_optimizers(matching, all):
                matching = self._match()
                self._moves = self._check(matching, matching.pairs, first=True)
            load(matching, matching.pairs, self._moves, self._to.options)
            self._awaited = set(matching.unmatched_saved())
            self.restored = [live.thing for live in matching.pairs]
            self.unmoved = {
                item.key: stored
                for live, item in matching.pairs.items()
                if item.key and isinstance(stored := storage_of(live.thing), StoredVariable)
                if live not in self._moves and stored.dtype == self.saved.dtype_of(item.key)
                if not overflow(live, item, self.saved)
            }
            self._await_the_rest(matching)
            self._settle(matching, matching.pairs)

    def finish(self) -> None:
        """Restores what has been made since `apply`, or raises if the checkpoint lacks that."""
        with self._lock:
            if not self._awaited and not self._unbuilt:
                return
            matching = self._match()
            arrived = {live: item for live, item in matching.pairs.items() if item in self._awaited}
            moves = self._check(matching, arrived, first=False)

            def is_restored(live: LiveItem) -> bool:  # TensorFlow skips a partitioned one
                item = arrived[live]
                placed = item.node is not None and matching.at_place.get(item.node) is live
                placed = placed or bool(live.slot_of and not live.slot_of[1].optimizer)
                return item in self._left_to_tensorflow and placed and not parts_of(live.thing)

            todo = {k: item for k, item in arrived.items() if k in moves or not is_restored(k)}
            load(matching, todo, moves, self._to.options)
            self._awaited -= set(arrived.values())
            self.restored += [live.thing for live in arrived]
            self._settle(matching, arrived)

    def abandon(self) -> bool:
        """Ends the restore, unless the checkpoint has leftovers. Returns whether it has ended."""
        with self._lock:
            if not self.leftovers:
                self._awaited, self._unbuilt = set(), set()
            return not self.leftovers

    def live_as_long_as_needed(self) -> None:
        """Has what awaits the leftovers keep this alive, so that nothing else need hold a model."""
        with self._lock:
            for thing in self._waiting:
                vars(thing)[_KEEPER] = self

    def finish_as_things_are_built(self) -> None:
        """Has each Keras optimizer call `finish` as it is built, where no client's trace will."""
        self.live_as_long_as_needed()
        for thing in self._waiting:
            if is_keras(thing, "Optimizer"):
                from psclient.tfcompat.keras.layers import after_building  # which imports Keras

                after_building(thing, self.finish)

    def _settle(self, matching: Matching, loaded: Pairs) -> None:
        """Loads the notes that go with some variables, and prepares for what is not built."""
        notes = {live: note for live, note in matching.notes.items() if note not in self._noted}
        self._noted.update(notes.values())
        encodings = {
            live: self.saved.encoding_of(note.name.path)
            for live, note in notes.items()
            if note.encoding
        }
        starts = dict.fromkeys(matching.live if loaded is matching.pairs else (), 0)
        starts.update({live: note.schedule_start for live, note in notes.items()})
        if stale := load_notes(matching.live, loaded, encodings, starts, self._to.strategy):
            self._to.drop_traces(stale)
        unbuilt = _unbuilt_in(matching)
        self._unbuilt = {*self._unbuilt, *(live.name for live in unbuilt)} if unbuilt else set()
        optimizers = [live for live in matching.live if is_optimizer(live.thing)]
        optimizers = [live for live in optimizers if is_unbuilt(live.thing)]
        names = [live.name for live in unbuilt], [live.name for live in optimizers]
        self.leftovers = self._leftovers(matching, *names)
        was_kept = [vars(thing).pop(_KEEPER, None) for thing in self._waiting]
        self._waiting = [live.thing for live in (*unbuilt, *optimizers)] if self.leftovers else []
        if self in was_kept:
            self.live_as_long_as_needed()
        for live in unbuilt:
            if is_keras(live.thing, "Layer"):
                from psclient.tfcompat.keras.layers import after_building  # which imports Keras

                after_building(live.thing, self.finish)

    def _leftovers(
        self, matching: Matching, unbuilt: list[Name], optimizers: list[Name]
    ) -> Leftovers | None:
        owners = {item.key: live.thing for live, item in matching.pairs.items() if item.key}

        def is_left(item: SavedItem) -> bool:
            if item.slot_of and optimizers and item.slot_of[0] in owners:
                return True
            return not item.incidental and is_within(item.name, [*unbuilt, *optimizers])

        items = [item for item in self.saved.items if item in self._awaited and is_left(item)]
        notes = [
            note
            for note in self.saved.notes
            if note not in self._noted and is_within(note.name, unbuilt)
        ]
        return Leftovers(self.saved, items, notes, owners) if items or notes else None

    def _await_the_rest(self, matching: Matching) -> None:
        """Leaves to TensorFlow what it would put in the right place, going by places alone."""
        unseen = [live for live in matching.live if live.node is None and is_layer(live.thing)]
        unbuilt = [live.name for live in unseen if not live.thing.built]
        late = {item for item in self._awaited if is_within(item.name, unbuilt)}
        if all(map(matching.is_in_place, matching.pairs)):
            placed = {item for item in self._awaited - late if self._can_be_left(item, matching)}
            self._left_to_tensorflow = {item for item in placed if not (late and item.slot_of)}
        if nodes := {item.node for item in self._left_to_tensorflow if item.node is not None}:
            path, options = self.saved.for_tensorflow(self._to.options)
            restore_when_made(self._to.root, path, self.saved.graph, nodes, options)

    def _can_be_left(self, item: SavedItem, matching: Matching) -> bool:
        """Returns whether TensorFlow can find an item, and no other object is in its place."""
        if item.node is None or item.node in matching.at_place or item.table:
            return False
        if item.key and not self.saved.is_for_tensorflow(item.key):
            return False
        keys = [each.checkpoint_key for each in self.saved.graph.nodes[item.node].attributes]
        return not any(key.startswith(HIDDEN_LINK) for key in keys)

    def _match(self) -> Matching:
        matching = Matching(self._to.root, self.saved)
        matching.pair_by_place(slots=False)
        matching.pair_slots()
        matching.pair_by_place(slots=True)
        skips_slots = self._to.options.experimental_skip_slot_variables
        for live, item in list(matching.pairs.items()):
            is_being_built = live.is_variable and storage_of(live.thing) is None
            if is_being_built or (skips_slots and live.slot_of and not live.slot_of[1].optimizer):
                del matching.pairs[live]
                matching.live.remove(live)
            elif live.incidental and misfit(live, item, self.saved):
                del matching.pairs[live]
        return matching

    def _check(self, matching: Matching, pairs: Pairs, *, first: bool) -> dict[LiveItem, Move]:
        """Raises unless `pairs` fit and leave nothing out. Returns where their values go."""
        rearranged = Rearrangement(matching, None)
        problem = None
        for live, item in pairs.items():
            unfit = rearranged.unfit.get(live)
            if found := (
                misfit(live, item, self.saved)
                or (unfit and f"in another order: {unfit}")
                or (not self._is_recovery and overflow(live, item, self.saved))
            ):
                problem = f"has {item.name.path} {found}."
                break
        for table, live in partial_tables(matching.pairs).items():
            problem = problem or f"has {live.name.path} without the rest of the table {table.name}."
        if not problem and not self._is_recovery:
            unbuilt = [live.name for live in _unbuilt_in(matching)]
            problem = swapped_layer(matching) if first else None
            problem = problem or incompleteness(matching, unbuilt, None if first else self._unbuilt)
        if problem:
            unchanged = " Nothing has been restored." if first else ""
            raise ValueError(f"{self.saved.path} does not fit: it {problem}{unchanged} {_ADVICE}")
        return rearranged.moves

    def _check_positions(self, pairs: Pairs) -> None:
        """Raises if a dataset refuses what was saved for it."""
        for live, item in pairs.items():
            if isinstance(state := live.thing, CheckedState):
                key = self.saved.graph.nodes[item.node].attributes[0].checkpoint_key
                now = state.serialize()
                state.deserialize(self.saved.read_text(key))
                state.deserialize(now)


def _unbuilt_in(matching: Matching) -> set[LiveItem]:
    """Returns the layers and modules that may yet make variables."""
    layers = {live for live in matching.live if is_layer(live.thing) and not live.thing.built}
    return {live for live in layers if not live.incidental} | empty_holders(matching.live)
