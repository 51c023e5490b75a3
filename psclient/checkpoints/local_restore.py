"""`restore`, which loads a checkpoint in a process that needs no cluster."""

from __future__ import annotations

import os
from typing import Any

import tensorflow as tf

from psclient.checkpoints import storage
from psclient.checkpoints.directory import open_checkpoint
from psclient.checkpoints.restoring import Destination, Restoration
from psclient.checkpoints.transfers import THROUGH_CLIENT
from psclient.process_state import PROCESS
from psclient.tfcompat.tracing.functions import drop_traces_that_capture


def restore(path: str | os.PathLike[str], **trackables: Any) -> str:
    """Loads a checkpoint into objects of this process, as an evaluator or an export job needs.

    It needs no client and no cluster, takes no lock, and writes nothing. It matches by name, as
    `Checkpointer.restore` does, and loads dynamic tables too. A model that has not been compiled
    gets no optimizer, and so takes the least memory.

    Args:
        path: A directory, of which the newest state is loaded, increments included. Or one
            checkpoint, such as "directory/ckpt-3", which is loaded as it was saved.
        **trackables: Models, optimizers and variables, under the keywords that they were saved
            under. You may leave some keywords out.

    Returns:
        The path of the checkpoint or the increment that was loaded.

    Raises:
        ValueError: The checkpoint is of another model or optimizer. Nothing is loaded then.
        FileNotFoundError: There is no checkpoint at `path`.
        tf.errors.DataLossError: No checkpoint there is whole.

    Example:
        ```python
        with client.strategy.scope():
            trained = tf.Variable(3.0)
        client.checkpoint("run", weight=trained).save()
        weight = tf.Variable(0.0)
        psclient.restore("run", weight=weight)
        assert weight.numpy() == 3
        ```
    """
    if not trackables:
        raise ValueError("Name what to load, as in psclient.restore(path, model=model).")
    root, options = tf.train.Checkpoint(**trackables), tf.train.CheckpointOptions()
    saved = open_checkpoint(storage.locate(path), lambda each: each.verify(THROUGH_CLIENT))
    needs = (
        THROUGH_CLIENT.applied_to(options),
        tf.distribute.get_strategy(),
        drop_traces_that_capture,
    )
    with PROCESS.loading():
        restoration = Restoration(Destination(root, *needs), saved, is_recovery=False)
        restoration.apply()
    restoration.finish_as_things_are_built()
    return saved.path
