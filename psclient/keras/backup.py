"""A `BackupAndRestore` callback, carried out with a checkpoint of the client's.

Keras's own backup passes whole tables through the client, is overwritten in place, and is not made
at SIGTERM. So the callback only says where and how often to save.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from psclient.checkpoints import storage
from psclient.checkpoints.checkpointer_set import CheckpointerSet
from psclient.checkpoints.listing import Listing
from psclient.checkpoints.objects import CheckpointedObjects
from psclient.checkpoints.saved import SavedCheckpoint
from psclient.checkpoints.saver import Want
from psclient.checkpoints.storage import is_there
from psclient.tfcompat.keras import fitting
from psclient.variables.unsaved import parts_in

_FOLDER = "fit"
# What Keras keeps in the directory, and what earlier releases kept beside that.
_KERAS_WEIGHTS, _KERAS_EPOCH = "latest.weights.h5", "training_metadata.json"
_POSITION = "dataset_position.json"
_KERAS_FILES = _KERAS_WEIGHTS, _KERAS_EPOCH, f"{_KERAS_WEIGHTS}.bkp", f"{_KERAS_EPOCH}.bkp"
_OWN_NAMES = {_FOLDER, "psclient", _POSITION, *_KERAS_FILES}


class Interrupted(NamedTuple):
    """An interrupted `fit`, whose weights the model now has.

    Attributes:
        key: What its checkpoints keep its progress under. A backup of Keras's own has none.
        progress: As `FitState` wrote it. It has only the "epoch" if no more is known.
    """

    key: str | None
    progress: dict[str, Any]


class Backup:
    """The checkpoint that stands in for one callback's files, during one `fit`."""

    def __init__(
        self,
        callback: keras.callbacks.BackupAndRestore,
        model: keras.Model,
        checkpoints: CheckpointerSet,
    ) -> None:
        self.directory = checkpoints.saver.storage.locate(callback.backup_dir, to_save=True)
        self._callback = callback
        self._model = model
        self._checkpoints = checkpoints
        keep = 2 if callback.double_checkpoint else 1
        self._objects = checkpoints.add(self._path(_FOLDER), {"model": model}, keep=keep)
        self._objects.is_backup = True

    @contextlib.contextmanager
    def in_use(self, resume: Callable[[Interrupted], object]) -> Iterator[None]:
        """Does the callback's work within the block, and deletes the backup if that ends well.

        `resume` is called where the callback would load its backup, if there is one.
        """

        def load(by_keras: Callable[[], object]) -> None:
            if found := self._restore() or self._restore_from_keras(by_keras):
                resume(found)

        def save() -> None:
            if self._callback.save_freq != "epoch":  # `fit` saves after each epoch anyway
                self._checkpoints.saver.save(self._objects, Want.CHANGES)

        try:
            with fitting.backing_up_by(self._callback, load, save):
                yield
        finally:
            self._checkpoints.remove(self._objects)
        if self._callback.delete_checkpoint:
            self._delete()

    def _restore(self) -> Interrupted | None:
        """Restores the newest checkpoints of the interrupted `fit`, unless the model's is newer."""
        self._objects.directory.claim(to_save=False)
        if not (backup := self._objects.directory.open_newest(None)) or not backup.progress:
            return None
        self._checkpoints.saver.note_time(backup.saved_at)
        key = max(backup.progress, key=lambda k: backup.progress[k]["backup"] == self.directory)
        newest = {self._objects: backup}
        for objects in self._checkpoints.by_directory.values():
            if objects is not self._objects:
                objects.directory.claim(to_save=False)
                with contextlib.suppress(tf.errors.DataLossError):  # the backup is there for this
                    if (saved := objects.directory.open_newest(None)) and key in saved.progress:
                        newest[objects] = saved
        ranks = {each: (at.progress[key]["number"], at.saved_at) for each, at in newest.items()}
        order = sorted(newest, key=ranks.__getitem__)
        self._objects.directory.adopt(backup.full_path)
        weights = parts_in(self._model.weights)
        progress = {name: backup.progress[key][name] for name in ("epoch", "number")}
        is_ours = self._checkpoints.moments.is_known(backup.path)
        if self._time_of_model(or_saved=is_ours) > max(each.saved_at for each in newest.values()):
            return Interrupted(key, progress)
        ready = [each for each in order if self._has_just_restored(each, newest[each])]
        later = order[order.index(self._objects) :]
        if any(each in ready and weights <= set(each.saved_parts) for each in later):
            order.remove(self._objects)  # so that a large model is read only once
        for objects in itertools.dropwhile(ready.__contains__, order):
            self._checkpoints.restore(objects)
        for objects in order:
            if objects.restoration and not weights.isdisjoint(objects.saved_parts):
                progress = objects.restoration.saved.progress.get(key, progress)
        return Interrupted(key, progress)

    def _has_just_restored(self, objects: CheckpointedObjects, saved: SavedCheckpoint) -> bool:
        is_restored = objects.restoration and objects.restoration.saved.path == saved.path
        return bool(is_restored) and objects.saved_version == self._checkpoints.saver.version

    def _restore_from_keras(self, by_keras: Callable[[], object]) -> Interrupted | None:
        """Loads the files that Keras itself has left, as it did under earlier releases."""
        if not (weights := storage.status_of(self._path(_KERAS_WEIGHTS))):
            return None
        if self._time_of_model(or_saved=False) > weights.changed_at:
            if not is_there(self._path(_KERAS_EPOCH)):
                return None
            return Interrupted(None, {"epoch": json.loads(self._read(_KERAS_EPOCH))["epoch"]})
        by_keras()
        epoch = fitting.take_restored_epoch(self._model) or 0
        position = self._read(_POSITION) if is_there(self._path(_POSITION)) else None
        return Interrupted(None, {"epoch": epoch, "position": {"dataset": position, "batches": 0}})

    def _time_of_model(self, *, or_saved: bool) -> float:
        """Returns the time of the model's newest checkpoint, if the client has restored one.

        One that it has only saved may have untrained weights, so that counts only with `or_saved`.
        """
        holders = self._checkpoints.holders_of(self._model.weights)
        return max((each.saved_at for each in holders if each.has_restored or or_saved), default=0)

    def _delete(self) -> None:
        """Deletes the backup, and its directory unless something else is in that."""
        names = set(storage.names_in(self.directory))
        for name in sorted(names & _OWN_NAMES, key=lambda name: name == _FOLDER):
            if name == _FOLDER:
                Listing(self._path(name)).delete_all()
            status = storage.status_of(path := self._path(name))
            (storage.delete_folder if status and status.is_folder else storage.delete)(path)
        if names <= _OWN_NAMES:
            storage.delete_folder(self.directory)

    def _read(self, name: str) -> str:
        return storage.read(self._path(name)).decode()

    def _path(self, name: str) -> str:
        return os.path.join(self.directory, name)
