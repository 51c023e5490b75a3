"""Restoring a checkpoint whole, or saying why not."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from psclient.checkpoints.dynamic_tables import read_tables, table_misfit
from psclient.checkpoints.manifest import SavedItem
from psclient.checkpoints.matching import Matching
from psclient.checkpoints.names import LiveItem
from psclient.checkpoints.saved import SavedCheckpoint
from psclient.checkpoints.transfers import Job, reading_jobs, run_by_device
from psclient.tfcompat.checkpoints import HIDDEN_LINK, restore_objects, restore_when_made
from psclient.tfcompat.keras.state import (
    is_keras,
    is_layer,
    is_unbuilt,
    storage_of,
    wraps_optimizers,
)
from psclient.tfcompat.variables import is_plain_variable, parts_of
from psclient.variables.registry import REGISTRY

Pairs = Mapping[LiveItem, SavedItem]
_ADVICE = "Nothing has been restored. To load what does fit, use client.warm_start."


class CheckedState(tf.train.experimental.PythonState):
    """A `PythonState` that a restore loads once as a test, before it changes any variable."""


class Restoration:
    """One restore of `saved` into the objects under `root`. Making it raises unless they fit.

    `apply` then restores what exists. Variables that are made later, such as those of a model that
    has not been built, get their values from TensorFlow as they are made, or else from `finish`.

    Attributes:
        restored: The id of each object that `apply` restored.
        is_needed: Whether a layer or an optimizer that is not built may yet take values from it.
    """

    def __init__(
        self,
        root: tf.train.Checkpoint,
        saved: SavedCheckpoint,
        options: tf.train.CheckpointOptions,
        strategy: tf.distribute.Strategy,
    ) -> None:
        self.saved = saved
        self.restored: set[int] = set()
        self.is_needed = False
        self._root = root
        self._reported: set[str] = set()  # the variables that have been named as having no value
        self._options = options
        self._strategy = strategy
        self._awaited: set[SavedItem] = set()  # what no object existed for
        self._left_to_tensorflow: set[SavedItem] = set()  # those that it restores as they are made
        self._matching: Matching | None = self._match()  # until `apply`
        self._check_fit(self._matching.pairs)
        self._check_complete(self._matching)
        self._check_positions(self._matching.pairs)

    def apply(self) -> None:
        """Gives each object that exists its saved state."""
        matching, self._matching = self._matching, None
        assert matching
        if build_optimizers(matching, self.saved, self._strategy, all):
            matching = self._match()
        load(self._root, self.saved, matching.pairs, self._options)
        self._awaited = set(matching.unmatched_saved())
        self.restored = {id(live.thing) for live in matching.pairs}
        self._await_the_rest(matching)
        self._take_stock(matching, lambda live: not live.incidental)

    def finish(self) -> None:
        """Restores what has been made since `apply`, unless TensorFlow has done so."""
        if not self._awaited:
            return
        matching = self._match()
        arrived = {live: item for live, item in matching.pairs.items() if item in self._awaited}
        self._check_fit(arrived)

        def is_restored(live: LiveItem) -> bool:  # TensorFlow skips a partitioned one of its own
            placed = matching.at_place.get(arrived[live].node) is live  # type: ignore[arg-type]
            placed = placed or bool(live.slot_of and not live.slot_of[1].optimizer)
            return arrived[live] in self._left_to_tensorflow and placed and not parts_of(live.thing)

        todo = {live: item for live, item in arrived.items() if not is_restored(live)}
        load(self._root, self.saved, todo, self._options)
        self._awaited -= set(arrived.values())
        self._take_stock(matching, lambda live: live.is_weight)

    def _take_stock(self, matching: Matching, matters: Callable[[LiveItem], bool]) -> None:
        """Sets `is_needed`, and warns once of each variable that `matters` and has no value."""
        unbuilt = any(is_unbuilt(live.thing) for live in matching.live)
        self.is_needed = unbuilt and any(not item.incidental for item in self._awaited)
        unmatched = filter(matters, matching.unmatched_live())
        if missing := [live for live in unmatched if live.name.path not in self._reported]:
            self._reported.update(live.name.path for live in missing)
            warnings.warn(
                f"{self.saved.path} has no value for {_names(missing)}. Is that new, or was the "
                "checkpoint saved before an optimizer or a metric was built?",
                stacklevel=2,
            )

    def _await_the_rest(self, matching: Matching) -> None:
        """Leaves to TensorFlow what it would put in the right place, going by places alone."""
        unseen = [live for live in matching.live if live.node is None and is_layer(live.thing)]
        prefixes = tuple(f"{live.name.path}/" for live in unseen if not live.thing.built)
        late = {item for item in self._awaited if item.name.path.startswith(prefixes)}
        if any(not item.incidental for item in late):
            warnings.warn(
                f"The model has not been built, so {_names(sorted(late, key=_path))} get their "
                "values only before its first step on the cluster. To use it in any other way, "
                "build it before you restore it.",
                stacklevel=2,
            )
        if all(map(matching.is_in_place, matching.pairs)):
            placed = {item for item in self._awaited - late if self._can_be_left(item, matching)}
            self._left_to_tensorflow = {item for item in placed if not (late and item.slot_of)}
        if nodes := {item.node for item in self._left_to_tensorflow if item.node is not None}:
            restore_when_made(self._root, self.saved.path, self.saved.graph, nodes, self._options)

    def _can_be_left(self, item: SavedItem, matching: Matching) -> bool:
        """Returns whether TensorFlow can find an item, and no other object is in its place."""
        if item.node is None or item.node in matching.at_place or item.table:
            return False
        keys = [each.checkpoint_key for each in self.saved.graph.nodes[item.node].attributes]
        return not any(key.startswith(HIDDEN_LINK) for key in keys)

    def _match(self) -> Matching:
        matching = Matching(self._root, self.saved)
        matching.pair_by_place(slots=False)
        matching.pair_slots()
        matching.pair_by_place(slots=True)
        skips_slots = self._options.experimental_skip_slot_variables
        for live, item in list(matching.pairs.items()):
            old_style_slot = live.slot_of and not live.slot_of[1].optimizer
            if (live.incidental and misfit(live, item, self.saved)) or (
                skips_slots and old_style_slot
            ):
                del matching.pairs[live]
        return matching

    def _check_fit(self, pairs: Pairs) -> None:
        for live, item in pairs.items():
            if problem := misfit(live, item, self.saved):
                raise ValueError(
                    f"{self.saved.path} does not fit: it has {item.name.path} {problem}. {_ADVICE}"
                )

    def _check_positions(self, pairs: Pairs) -> None:
        """Raises if a dataset refuses what was saved for it."""
        for live, item in pairs.items():
            if isinstance(state := live.thing, CheckedState):
                now = state.serialize()
                state.deserialize(self.saved.read_text(_key_of_state(self.saved, item)))
                state.deserialize(now)

    def _check_complete(self, matching: Matching) -> None:
        path = self.saved.path
        missing = [live for live in matching.unmatched_live() if live.is_weight]
        if not self.saved.has_names:  # format 1 may lack what TensorFlow does not see: that warns
            missing = [live for live in missing if live.node is not None]
        if missing:
            spare = [item for item in matching.unmatched_saved() if item.key and not item.slot_of]
            others = f" It has {_names(spare)}, which nothing here matches." if spare else ""
            raise ValueError(
                f"{path} does not fit: it has no value for {_names(missing)}.{others} Was it saved "
                f"from another model, or under other keyword names? {_ADVICE}"
            )
        # A layer that is not built has no variable to compare yet, but it has a name.
        awaited = {item.node: item for item in matching.unmatched_saved()}
        for number, layer in matching.at_place.items():
            for child in self.saved.graph.nodes[number].children if is_layer(layer.thing) else ():
                item = awaited.get(child.node_id)
                if item and not layer.thing.built and layer.name.contradicts(item.name):
                    raise ValueError(
                        f"{path} has {item.name.path} in the place of {layer.name.path}. Build the "
                        "model first, so that its layers can be matched by name. Nothing has been "
                        "restored."
                    )


def misfit(live: LiveItem, item: SavedItem, saved: SavedCheckpoint) -> str | None:
    """Returns how a saved value differs from its variable, in words that follow its name."""
    if not live.is_variable:
        return None
    if item.table:
        return table_misfit(live, item.table, saved)
    if not item.key:
        return "as something other than a variable"
    shape, dtype = tf.TensorShape(live.thing.shape), storage_of(live.thing).dtype
    if not shape.is_compatible_with(saved.shape_of(item.key)):
        return f"with shape {saved.shape_of(item.key)}, but the variable has shape {shape}"
    if dtype != saved.dtype_of(item.key):
        return f"as {saved.dtype_of(item.key).name}, but the variable is {dtype.name}"
    return None


def build_optimizers(
    matching: Matching,
    saved: SavedCheckpoint,
    strategy: tf.distribute.Strategy,
    enough: Callable[[Iterator[bool]], bool],
) -> bool:
    """Builds the optimizers of compiled Keras 3 models, so that their slots can be loaded now.

    Args:
        enough: `all` or `any`: how many of a model's trainable variables must have saved slots.

    Returns:
        Whether it built any.
    """
    slots = [item.slot_of for item in saved.items if item.slot_of]
    keys = {id(live.thing): item.key for live, item in matching.pairs.items()}
    built = False
    for model in [live.thing for live in matching.live if is_keras(live.thing, "Model")]:
        optimizer: Any = getattr(model, "optimizer", None)
        trained = model.trainable_variables
        if is_keras(optimizer, "Optimizer") and not optimizer.built and model.built and trained:
            kinds = "", type(optimizer).__name__
            with_slots = {
                key for key, kind in slots if kind.optimizer in kinds or wraps_optimizers(optimizer)
            }
            if enough(keys.get(id(variable)) in with_slots for variable in trained):
                with strategy.scope():
                    optimizer.build(trained)
                built = True
    return built


def load(
    root: tf.train.Checkpoint,
    saved: SavedCheckpoint,
    pairs: Pairs,
    options: tf.train.CheckpointOptions,
) -> None:
    """Reads saved items into live objects. Each part of a variable is read where it lives."""
    io_device, others = options.experimental_io_device, {}
    jobs: list[Job] = []
    for live, item in pairs.items():
        if item.table:
            continue
        if item.key and is_plain_variable(stored := storage_of(live.thing)):
            shape, slices = saved.shape_of(item.key), saved.slices_of(item.key)
            jobs += reading_jobs(REGISTRY.entry_of(stored), saved.path, shape, slices, io_device)
        elif item.node is not None:
            others[item.node] = live.thing
    if others:  # first, since a user's own code may refuse its state
        restore_objects(root, saved.path, saved.graph, others, options)
    run_by_device(jobs)
    read_tables({live: item for live, item in pairs.items() if item.table}, saved, io_device)


def _key_of_state(saved: SavedCheckpoint, item: SavedItem) -> str:
    return saved.graph.nodes[item.node].attributes[0].checkpoint_key


def _path(item: SavedItem) -> str:
    return item.name.path


def _names(items: list[Any]) -> str:
    paths = [item.name.path for item in items]
    return ", ".join(paths[:10]) + (f" and {len(paths) - 10} more" if paths[10:] else "")
