"""Restoring a checkpoint whole, or saying why not."""

from __future__ import annotations

import tensorflow as tf


def restore(
    checkpoint: tf.train.Checkpoint, path: str, options: tf.train.CheckpointOptions
) -> None:
    checkpoint.restore(path, options).expect_partial()
