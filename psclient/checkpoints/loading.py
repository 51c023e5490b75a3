"""Reading saved values into the objects that they have been matched to."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import tensorflow as tf

from psclient.checkpoints.dynamic_tables import table_misfit, table_with
from psclient.checkpoints.manifest import SavedItem
from psclient.checkpoints.matching import Matching
from psclient.checkpoints.names import LiveItem
from psclient.checkpoints.rearranging import Move
from psclient.checkpoints.saved import SavedCheckpoint
from psclient.checkpoints.store_loading import StoreLoads
from psclient.checkpoints.transfers import Job, run_by_device
from psclient.checkpoints.variable_loading import moving_job, reading_jobs
from psclient.kinds import Optimizer
from psclient.tfcompat.checkpoints import restore_objects
from psclient.tfcompat.keras.state import build_optimizer, is_keras, storage_of, wraps_optimizers
from psclient.tfcompat.variables import is_plain_variable
from psclient.variables.registry import variable_registry
from psclient.variables.stored.variable import StoredVariable

Pairs = Mapping[LiveItem, SavedItem]
_SLOT_TYPES = {tf.float16, tf.float32}, {tf.bfloat16, tf.float32}


def misfit(
    live: LiveItem, item: SavedItem, saved: SavedCheckpoint, move: Move | None = None
) -> str | None:
    """Returns how a saved value differs from its variable, in words that follow its name."""
    if not live.is_variable:
        return None
    if item.table:
        return table_misfit(live, item, saved)
    if not item.key:
        return "as something other than a variable"
    shape, dtype = tf.TensorShape(live.thing.shape), storage_of(live.thing).dtype
    moved = list(saved.shape_of(item.key))
    if move and moved:
        moved[0] = len(move.rows)
        moved[-1] = moved[-1] if move.columns is None else len(move.columns)
    if not shape.is_compatible_with(moved):
        return f"with shape {saved.shape_of(item.key)}, but the variable has shape {shape}"
    types = {dtype, saved.dtype_of(item.key)}  # the store keeps a half-precision slot as float32
    if len(types) > 1 and not (live.slot_of and types in _SLOT_TYPES):
        return f"as {saved.dtype_of(item.key).name}, but the variable is {dtype.name}"
    return None


def build_optimizers(matching: Matching, enough: Callable[[Iterator[bool]], bool]) -> bool:
    """Builds the optimizers of compiled Keras 3 models, so that their slots can be loaded now.

    Args:
        enough: `all` or `any`: how many of a model's trainable variables must have saved slots.

    Returns:
        Whether it built any.
    """
    slots = [item.slot_of for item in matching.saved.items if item.slot_of]
    keys = {id(live.thing): item.key for live, item in matching.pairs.items()}
    built = False
    for model in [live.thing for live in matching.live if is_keras(live.thing, "Model")]:
        optimizer: Optimizer = getattr(model, "optimizer", None)
        trained = model.trainable_variables
        if is_keras(optimizer, "Optimizer") and not optimizer.built and model.built and trained:
            kinds = "", type(optimizer).__name__
            with_slots = {
                key for key, kind in slots if kind.optimizer in kinds or wraps_optimizers(optimizer)
            }
            if enough(keys.get(id(variable)) in with_slots for variable in trained):
                build_optimizer(optimizer, trained)
                built = True
    return built


def load(
    matching: Matching,
    pairs: Pairs,
    moves: Mapping[LiveItem, Move],
    options: tf.train.CheckpointOptions,
) -> None:
    """Reads saved items into live objects. Each part of a variable is read where it lives."""
    saved, others = matching.saved, {}
    jobs, in_stores = list[Job](), StoreLoads(saved)
    for live, item in pairs.items():
        move, inner = moves.get(live), storage_of(live.thing)
        if table_with(live):
            in_stores.add_dynamic(inner, item, move and move.rows)
        elif not (item.key and is_plain_variable(inner)):
            others.update({} if item.node is None else {item.node: live.thing})
        elif move or not (isinstance(inner, StoredVariable) and in_stores.add(inner, item.key)):
            entry = variable_registry().entry_of(inner)
            if move or saved.has_changes(item.key):
                jobs.append(moving_job(entry, saved, item.key, move))
            else:
                jobs += reading_jobs(entry, saved, item.key)
    if others:  # first, since a user's own code may refuse its state
        path, options = saved.for_tensorflow(options)
        restore_objects(matching.root, path, saved.graph, others, options)
    run_by_device(jobs)
    in_stores.run()
