"""`Publisher`, which keeps a served model fresh, by hand or as a callback."""

from __future__ import annotations

import datetime
import os
import threading
import time
from typing import Any

import keras
import tensorflow as tf

from psclient import background
from psclient.checkpoints.autosave import check_interval
from psclient.core.callbacks import refuse_on_worker_thread
from psclient.optimizers.updates import adapt_keras
from psclient.process_state import PROCESS
from psclient.serving.publications import Finish, Publications
from psclient.serving.versions import VersionFolder
from psclient.store.saves import SAVE_HAS_ENDED


class Publisher(keras.callbacks.Callback):
    """Writes a model where TensorFlow Serving watches for it, and after that its changes.

    A *version* is a SavedModel at `folder/<version>`. A *change* is a folder at
    `folder/changes/<version>/<number>`, with the rows that have changed, the ids that have been
    removed, and the dense weights. The served model takes each in turn through its signature
    `apply_changes`. The two newest versions are kept.

    As a callback it publishes at the end of each epoch and of `fit`, and as often as `every` says.
    Training goes on while the files are written.

    Args:
        model: The Keras 3 model to serve. It may be a part of the one that is trained.
        folder: A folder on a disk. It is fastest if each ps can write to it too.
        every: A number of batches, or a `datetime.timedelta`.
        input_signature: As for `model.export`. A subclass needs it unless `Trainer` has trained it.

    Example:
        ```python
        rows = psclient.keras.DynamicEmbedding(2, capacity=1000)
        model = keras.Sequential([keras.Input((), dtype="int64"), rows])
        publisher = psclient.keras.Publisher(model, "models/ads")
        served = tf.saved_model.load(publisher.publish())
        psclient.keras.table(rows).set([7], [[1, 2]])
        served.apply_changes(publisher.publish())
        assert served.serve([7]).numpy().tolist() == [[1, 2]]
        ```
    """

    def __init__(
        self,
        model: keras.Model,
        folder: str | os.PathLike[str],
        every: int | datetime.timedelta | None = None,
        *,
        input_signature: Any = None,
    ) -> None:
        super().__init__()
        if not isinstance(model, keras.Model):
            raise ValueError(f"Publisher takes a Keras 3 model, not {type(model)}.")
        self._every = check_interval("every", every, unit="batches")
        adapt_keras()
        self._publications = Publications(model, VersionFolder(folder), input_signature)
        self._writer: threading.Thread | None = None
        self._lock = threading.Lock()  # for the next two
        self._is_writing = self._is_due = False
        self._error: Exception | None = None
        self._batches, self._since = 0, time.monotonic()  # since the last moment

    def publish(self, full: bool = False) -> str:
        """Publishes the model as it is now, and returns the path once the files are whole.

        That is a new version the first time, with `full`, when the model has other variables or
        vocabularies, and when the changes have outgrown their version. Otherwise it is a change.

        Raises:
            ValueError: A weight is not finite. Nothing is published then.

        Example:
            ```python
            model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
            publisher = psclient.keras.Publisher(model, "models/ads")
            assert publisher.publish().endswith("models/ads/1")
            assert publisher.publish().endswith("models/ads/changes/1/1")
            assert publisher.publish(full=True).endswith("models/ads/2")
            ```
        """
        if not isinstance(full, bool):
            raise ValueError(f"full must be True or False, not {full!r}.")
        refuse_on_worker_thread("Publisher.publish")
        finish = self._publications.begin(full=full)
        assert finish
        return finish()

    def on_train_begin(self, logs: Any = None) -> None:
        """Raises now if the model cannot be exported."""
        self._wait()
        self._error, self._is_due, self._batches, self._since = None, False, 0, time.monotonic()
        self._publications.check()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """Begins a publication if one is due, and none is being written."""
        self._batches += int(self.model.steps_per_execution)
        if isinstance(every := self._every, datetime.timedelta):
            self._go_on(time.monotonic() - self._since >= every.total_seconds(), may_wait=True)
        else:
            self._go_on(bool(every and self._batches >= every), may_wait=True)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """Publishes what is new, since the next epoch may have to wait for its files."""
        is_last = self.model.stop_training or epoch + 1 == (self.params or {}).get("epochs")
        self._go_on(self._batches > 0 and not is_last, may_wait=False)

    def on_train_end(self, logs: Any = None) -> None:
        """Publishes the last weights, and waits for that."""
        self._wait()
        self._raise_error()
        self.publish()

    def _go_on(self, is_due: bool, *, may_wait: bool) -> None:
        """Begins a publication that is due. One that may not wait follows one being written."""
        self._raise_error()
        with self._lock:
            if self._is_writing:
                self._is_due |= is_due and not may_wait
                return
            if not (is_due or self._is_due):
                return
            self._is_due = True  # until it has been marked
        finish = self._publications.begin()
        self._is_writing, self._is_due = True, False
        self._batches, self._since = 0, time.monotonic()
        self._writer = background.thread("publish", self._write, finish)
        self._writer.start()

    def _write(self, finish: Finish | None) -> None:
        """Finishes a publication, and any change that becomes due. What fails stays due."""
        try:
            while finish:
                finish()
                with self._lock:
                    # With no client, nothing keeps a step from running while the moment is marked.
                    if not (self._is_due and PROCESS.client):
                        self._is_writing = False
                        return
                    self._is_due = False
                finish = self._publications.begin(may_trace=False)
        except Exception as error:
            self._error = None if _is_of_a_ps(error) else error
        with self._lock:
            self._is_writing, self._is_due = False, True

    def _wait(self) -> None:
        if self._writer:
            self._writer.join()

    def _raise_error(self) -> None:
        error, self._error = self._error, None
        if error:
            raise error


def _is_of_a_ps(error: Exception) -> bool:
    """Returns whether a ps was lost, or a recovery has ended the save. `fit` deals with those."""
    return isinstance(error, tf.errors.UnavailableError) or SAVE_HAS_ENDED in str(error)
