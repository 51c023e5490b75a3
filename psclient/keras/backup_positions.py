"""Keeps a dataset's position in step with the weights of a `BackupAndRestore` callback.

That callback stores the weights and the epoch's number, so a whole epoch must start again when they
are restored. A long pass keeps its position beside those files. Without that, a restarted job would
read the first records of the pass again, and never get to the last ones.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from psclient.keras import _private
from psclient.keras.sharded_source import ShardedSource
from psclient.keras.source_protocol import BatchSource

_FILE_NAME = "dataset_position.json"


@contextlib.contextmanager
def kept_with_backups(
    source: BatchSource,
    callbacks: keras.callbacks.CallbackList,
    paused: Callable[[], contextlib.AbstractContextManager[None]],
    restored: bool,
) -> Iterator[None]:
    """Stores the position with each backup that is made in the block, if `source` is a long pass.

    Args:
        source: The data that `fit` trains on.
        callbacks: The callbacks of that `fit`.
        paused: Makes a context in which no step runs.
        restored: Whether a backup has been restored. If so, `source` first goes to its position.
    """
    with contextlib.ExitStack() as stack:
        if isinstance(source, ShardedSource) and source.is_long_pass:
            for callback in callbacks.callbacks:
                if isinstance(callback, keras.callbacks.BackupAndRestore):
                    path = os.path.join(callback.backup_dir, _FILE_NAME)
                    if restored and tf.io.gfile.exists(path):
                        _restore(source, path)
                    saving = functools.partial(_saving_after, source, path, paused)
                    stack.enter_context(_private.saving_within([callback], saving))
        elif isinstance(source, ShardedSource) and restored:
            source.rewind()  # the restored weights have not seen what was read since
        yield


def _restore(source: BatchSource, path: str) -> None:
    """Goes to the position in a file, with a whole epoch's batches to come."""
    with tf.io.gfile.GFile(path) as file:
        text = file.read()
    try:
        source.seek((text, 0))
    except ValueError as error:
        raise ValueError(
            f"The position in {path} cannot be used. Delete that file to restore only the weights "
            f"and the epoch's number. {error}"
        ) from None


@contextlib.contextmanager
def _saving_after(
    source: BatchSource, path: str, paused: Callable[[], contextlib.AbstractContextManager[None]]
) -> Iterator[None]:
    """Writes the position after the weights, so that a crash between the two skips no record."""
    with paused():
        yield
        with tf.io.gfile.GFile(f"{path}.new", "w") as file:
            file.write(source.position()[0])
        tf.io.gfile.rename(f"{path}.new", path, overwrite=True)
