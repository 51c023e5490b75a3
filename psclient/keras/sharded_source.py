"""The source of batches for a `ShardedDataset`, which the workers read."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from psclient.client import Client, internals_of
from psclient.data.sharded import ShardedDataset, dataset_internals
from psclient.keras import _private
from psclient.keras.source_protocol import BatchSource, FinishedValues, Flags


class ShardedSource(BatchSource):
    """A source in which the workers read the shards of a `ShardedDataset`.

    Training moves the dataset's own position, which a checkpoint can hold. Evaluation and
    prediction read a copy in order, and leave that position alone.
    """

    knows_order = False

    def __init__(
        self,
        client: Client,
        dataset: ShardedDataset,
        steps: tuple[str, int | None],
        class_weight: Any,
        training: bool,
    ) -> None:
        if steps[1] is not None:
            raise ValueError(
                f"{steps[0]} cannot be honoured: a ShardedDataset is always read whole."
            )
        self._client = client
        self._training = training
        internals = dataset_internals(dataset)
        self._dataset = internals if training else internals.unshuffled_copy()
        self._add_weights = _private.class_weighting(class_weight) if class_weight else None
        self._adapted_steps: dict[bool, Any] = {}  # kept, since each is traced once
        self.element_spec = internals.reader.opener(0).element_spec
        if self._add_weights:
            traced = tf.function(self._add_weights).get_concrete_function(*self.element_spec)
            self.element_spec = tf.nest.map_structure(
                tf.type_spec_from_value, traced.structured_outputs
            )
        self.length: int | None = None

    @property
    def batches_done(self) -> int:
        return self._dataset.epoch_state.positions.batches

    def run(self, step: Any, wanted: Flags = None, pauses: Flags = None) -> FinishedValues:
        add_weights, flagged, original = self._add_weights, wanted is not None, step

        def adapted(batch: Any) -> Any:
            batch = add_weights(*batch) if add_weights else batch
            return original(batch, tf.constant(True)) if flagged else original(batch)

        if add_weights or flagged:
            step = self._adapted_steps.setdefault(flagged, adapted)
        values = internals_of(self._client).epochs.values(
            step, self._dataset, ordered=not self._training
        )
        with contextlib.closing(values):
            yield from values
        self.length = self.batches_done

    def read_in_client(self) -> Iterator[Any]:
        for shard in range(len(self._dataset.shards)):
            yield from self._dataset.reader.read_in_client(shard)

    def next_epoch(self) -> None:
        self._dataset.epoch_state.next_epoch()

    def position(self) -> str:
        return self._dataset.serialize()

    def seek(self, position: str) -> None:
        self._dataset.deserialize(position)
