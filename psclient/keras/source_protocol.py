"""What a trainer needs from each kind of input.

A "pass" is one reading of the data from start to end. It is usually one epoch, but with
`steps_per_epoch` an epoch may be only a part of a pass.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from psclient.kinds import Structure
from psclient.values.remote_value import RemoteValue

FinishedValues = Generator[RemoteValue, None, None]
Flags = Iterator[bool] | None  # one for each batch to come


class BatchSource(Protocol):
    """The batches of one input to `fit`, `evaluate` or `predict`, an epoch at a time.

    Attributes:
        element_spec: The structure and types of one batch.
        length: How many batches an epoch has, or `None` while that is not known.
        knows_order: Whether the client knows which batch comes where, before they run.
    """

    element_spec: Structure
    length: int | None
    knows_order: bool = True

    @property
    def batches_done(self) -> int:
        """How many batches of this epoch have been run."""

    def run(self, step: Any, wanted: Flags = None, pauses: Flags = None) -> FinishedValues:
        """Runs `step` on the rest of this epoch's batches, and yields each finished value.

        Args:
            step: A function of a batch, and of one of `wanted` too if that is given.
            wanted: Whether each batch's summaries are wanted. Without `knows_order`, all are.
            pauses: Whether to run nothing after each batch, until the caller asks for the value
                after it. Without `knows_order` there are no pauses.
        """

    def read_in_client(self) -> Iterator[Any]:
        """Yields the batches of an epoch in order, read by the client itself."""

    def look_for_end(self) -> None:
        """Finds out whether the pass has ended with this epoch, which is the last of a `fit`."""
        return

    def next_epoch(self) -> None:
        """Goes to the start of the next epoch."""

    def rewind(self) -> None:
        """Goes to the start of the data, after an evaluation."""
        return

    def bookmark(self) -> dict[str, Any]:
        """Returns how far training has got, as JSON values. Any thread may call it.

        Checkpoints hold these, so their keys must stay.
        """

    def go_back(self, bookmark: dict[str, Any]) -> None:
        """Goes to a bookmark, or to an earlier place, so that no batch after it is left out.

        The bookmark may be from another process. One of another kind of source is ignored.
        """

    def note_save(self, bookmark: dict[str, Any]) -> None:
        """Is told, by any thread, that the checkpoint that has this bookmark is whole."""
        return

    def stop_reading(self) -> None:
        """Frees the iterator and any threads that read ahead. The position is kept."""
        return


def with_flags(
    specs: tuple[Any, ...], calls: Iterator[tuple[Any, ...]], flags: Flags
) -> tuple[tuple[Any, ...], Iterator[tuple[Any, ...]]]:
    """Adds one boolean argument to a step's `specs` and to each of its `calls`, given `flags`."""
    if flags is None:
        return specs, calls
    flagged = ((*args, np.array(flag)) for args, flag in zip(calls, flags, strict=False))
    return (*specs, tf.TensorSpec((), tf.bool)), flagged
