"""The best weights of an `EarlyStopping` callback, kept in files and not in the client's memory.

They are not kept on the ps tasks, because they must outlast the loss of one.
"""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from psclient.checkpoints import storage
from psclient.checkpoints.manifest import Manifest
from psclient.checkpoints.restoring import Destination, Restoration
from psclient.checkpoints.saved import SavedCheckpoint
from psclient.checkpoints.saving import CheckpointWrite, Source
from psclient.checkpoints.transfers import choose_route
from psclient.internals import ClientInternals
from psclient.tfcompat.keras.optimizers import overridden
from psclient.tfcompat.keras.state import storage_of
from psclient.variables.registry import variable_registry
from psclient.variables.stored.dynamic import table_of

MOST_COPIED_BYTES = 8 << 20
"""The weights of a model that has no more are left to Keras, which copies them to the client."""

_FOLDER = "best-weights-"
_OWN_FOLDER = f"{_FOLDER}{uuid.uuid4().hex[:8]}-"  # of this process


class BestWeights(Sequence[np.ndarray]):
    """A model's weights at one moment, as `get_weights` lists them. Each is read when it is used.

    Its files are beside the client's checkpoints, or else in a temporary folder, while it lives.
    """

    def __init__(self, model: keras.Model, client: ClientInternals) -> None:
        self._shapes = [tuple(each.shape) for each in model.weights]
        folder = _new_folder(client)
        weakref.finalize(self, _delete, folder)
        storage.write(probe := os.path.join(folder, "probe"), b"probe")
        self._route, path = choose_route(client.membership, probe), os.path.join(folder, "weights")
        self._options = self._route.applied_to(tf.train.CheckpointOptions())
        source, saver = (
            Source(_root(model), self._options, self._route, False),
            client.checkpoints.saver,
        )
        with saver.naming_lost_ps(), CheckpointWrite(source, path, folder) as write:
            with saver.at_rest():
                write.mark(anchors=False)
            write.finish(Manifest(time.time(), [], [], {}))
        self._saved = SavedCheckpoint(path)

    def __len__(self) -> int:
        return len(self._shapes)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        shape, name = self._shapes[index], f"weight{range(len(self))[index]}"
        (key,) = (item.key for item in self._saved.items if item.name.path == name and item.key)
        if (found := self._saved.read_whole(key)).shape == shape:
            return found
        whole = np.zeros(shape, found.dtype)  # a dynamic table is saved as its rows in use
        whole[: len(found)] = found
        return whole

    def give_to(self, model: keras.Model, client: ClientInternals) -> None:
        to = Destination(_root(model), self._options, client.membership.strategy, lambda _: None)
        with client.checkpoints.saver.loading():
            self._saved.verify(self._route)
            Restoration(to, self._saved, is_recovery=True).apply()


@contextlib.contextmanager
def keeping_best_weights(
    model: keras.Model, callbacks: Sequence[Any], client: ClientInternals
) -> Iterator[None]:
    """Within this, each `EarlyStopping` of a large model gets `BestWeights` from `get_weights`."""
    set_weights = model.set_weights

    def give(weights: Any) -> None:
        weights.give_to(model, client) if isinstance(weights, BestWeights) else set_weights(weights)

    def wrapped(hook: Callable[..., Any]) -> Callable[..., Any]:
        def with_files(*args: Any, **options: Any) -> Any:
            take = functools.cache(lambda: BestWeights(model, client))  # Keras may ask twice
            with overridden(model, get_weights=take, set_weights=give):
                return hook(*args, **options)

        return with_files

    with contextlib.ExitStack() as stack:
        for each in callbacks:
            if isinstance(each, keras.callbacks.EarlyStopping) and _is_large(model):
                hooks = {
                    name: wrapped(getattr(each, name)) for name in ("on_epoch_end", "on_train_end")
                }
                stack.enter_context(overridden(each, **hooks))
        yield


def _is_large(model: keras.Model) -> bool:
    entries = variable_registry().entries_of(model.weights)
    return sum(entry.bytes for entry in entries) > MOST_COPIED_BYTES


def _root(model: keras.Model) -> tf.train.Checkpoint:
    """Returns the weights, and the slots of dynamic tables, which mean nothing for other ids."""
    things = {f"weight{number}": each for number, each in enumerate(model.weights)}
    tables = filter(None, map(table_of, map(storage_of, model.weights)))
    slots = [slot for table in dict.fromkeys(tables) for slot in table.of_role("slot")]
    return tf.train.Checkpoint(**things, **{f"slot{each.spec.number}": each for each in slots})


def _new_folder(client: ClientInternals) -> str:
    """Makes a folder, and deletes those beside it that a killed job has left."""
    directories = sorted(client.checkpoints.by_directory.values(), key=lambda each: each.is_backup)
    if not directories or directories[0].is_backup:  # which is deleted when `fit` ends
        return tempfile.mkdtemp(prefix="psclient-")
    directory = directories[0].directory.path
    for name in storage.names_in(directory):
        if name.startswith(_FOLDER) and not name.startswith(_OWN_FOLDER):
            _delete(os.path.join(directory, name))
    storage.make_folder(folder := os.path.join(directory, _OWN_FOLDER + uuid.uuid4().hex[:8]))
    return folder


def _delete(folder: str) -> None:
    with contextlib.suppress(*storage.ERRORS):
        storage.delete_folder(folder)
