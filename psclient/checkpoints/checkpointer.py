"""`Checkpointer`: some objects, and the directory in which they are saved."""

from __future__ import annotations

from collections.abc import Callable


class Checkpointer:
    """Saves and restores some objects, as they are between closures. `Client.checkpoint` makes it.

    Plain TensorFlow reads a full checkpoint, with `tf.train.Checkpoint` and the same keyword names.
    """

    def __init__(
        self, save: Callable[[], str], restore: Callable[[], bool], close: Callable[[], None]
    ) -> None:
        self._save = save
        self._restore = restore
        self._close = close

    def save(self) -> str:
        """Saves a full checkpoint, and returns its path once it is whole.

        It waits for the running calls, and marks that moment. Training goes on while it writes.

        Raises:
            ValueError: A trainable variable is not finite, or a variable cannot be saved. The
                message names it, and the earlier checkpoints are kept.
            RuntimeError: Another live job is using the directory.

        Example:
            ```python
            with client.strategy.scope():
                steps = tf.Variable(0)
            assert client.checkpoint("checkpoints", steps=steps).save().endswith("ckpt-1")
            ```
        """
        return self._save()

    def restore(self) -> bool:
        """Restores the newest whole checkpoint. Returns `False` only if nothing was ever saved.

        Its increments are restored too. Variables are matched by name. A checkpoint or an increment
        with a missing, short or corrupt file is passed over, with a warning. The slots of an
        optimizer get their values before its first step. An error of the storage is raised.

        Raises:
            ValueError: The checkpoint is of another model or optimizer, or a `ShardedDataset` has
                other data. Nothing is restored then.
            RuntimeError: Another live job is using the directory.
            tf.errors.DataLossError: No checkpoint is whole. Nothing is restored then.

        Example:
            ```python
            with client.strategy.scope():
                steps = tf.Variable(0)
            checkpointer = client.checkpoint("checkpoints", steps=steps)
            if not checkpointer.restore():
                checkpointer.save()
            ```
        """
        return self._restore()

    def close(self) -> None:
        """Ends this checkpointer, so that the client neither saves its objects nor keeps them.

        With `every`, it first saves what has changed since the last save. The checkpoints stay, and
        another job may then use the directory. A second call does nothing.

        Example:
            ```python
            for trial, rate in enumerate([0.1, 0.01]):
                with client.strategy.scope():
                    weight = tf.Variable(rate)
                checkpointer = client.checkpoint(f"trials/{trial}", weight=weight)
                checkpointer.save()
                checkpointer.close()
            ```
        """
        self._close()
