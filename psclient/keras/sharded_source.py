"""The source of batches for a `ShardedDataset`, which the workers read.

What the dataset calls an epoch is here a *pass*, since `steps_per_epoch` cuts it into several of
Keras's epochs.
"""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from psclient.client import Client, internals_of
from psclient.data.epochs.batch_limits import BatchBudget, BatchLimit, InRounds
from psclient.data.epochs.shard_iterators import OpenShards
from psclient.data.sharded import ShardedDataset, dataset_internals
from psclient.keras import targets
from psclient.keras.source_protocol import BatchSource, FinishedValues, Flags
from psclient.kinds import Structure
from psclient.tfcompat.data.dataset_steps import is_empty
from psclient.tfcompat.keras import fitting


class ShardedSource(BatchSource):
    """A source in which the workers read the shards of a `ShardedDataset`.

    Training moves the dataset's own position, which a checkpoint can hold. Evaluation and
    prediction always read from the start and in order, and leave that position alone.

    Args:
        client: Runs the steps.
        dataset: The data.
        steps: The name and the value of the argument that limits an epoch.
        class_weight: Maps each class to its weight, or is `None`.
        training: Whether this is the data that `fit` trains on.

    Attributes:
        rounds: The `size` and `end_round` of `InRounds`, if training is to run in rounds.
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
        self._epochs = internals_of(client).epochs
        self._dataset = dataset_internals(dataset)
        self._training = training
        self.rounds: tuple[Callable[[], int], Callable[[], object]] | None = None
        self._limit_name, self._limit = steps
        # This epoch's share of the pass. It is set only for training with a limit.
        self._budget = BatchBudget(self._limit) if training and self._limit else None
        self._open_shards = OpenShards()  # kept from each such epoch for the next
        self._add_weights = fitting.class_weighting(class_weight) if class_weight else None
        self._adapted_steps: dict[bool, Any] = {}  # kept, since each is traced once
        self.element_spec = self._dataset.reader.opener(0).element_spec
        if self._add_weights:
            targets.require_target(self.element_spec, "class_weight")
            traced = tf.function(self._add_weights).get_concrete_function(*self.element_spec)
            self.element_spec = tf.nest.map_structure(
                tf.type_spec_from_value, traced.structured_outputs
            )
        self.length: int | None = self._limit

    @property
    def batches_done(self) -> int:
        if self._budget:
            return self._budget.used
        return self._dataset.epoch_state.positions.batches if self._training else 0

    def run(self, step: Any, wanted: Flags = None, pauses: Flags = None) -> FinishedValues:
        add_weights, flagged, original = self._add_weights, wanted is not None, step

        def adapted(batch: Structure) -> Any:
            batch = add_weights(*batch) if add_weights else batch
            return original(batch, tf.constant(True)) if flagged else original(batch)

        if add_weights or flagged:
            step = self._adapted_steps.setdefault(flagged, adapted)
        if self._budget:
            return self._run_part_of_pass(step, self._budget)
        return self._run_rest_of_pass(step) if self._training else self._run_from_start(step)

    def read_in_client(self) -> Iterator[Any]:
        batches = itertools.filterfalse(is_empty, self._dataset.read_in_client())
        return self._measured(itertools.islice(batches, self._limit))

    def look_for_end(self) -> None:
        if self._budget:
            self._epochs.look_for_end(self._dataset, self._open_shards)

    def next_epoch(self) -> None:
        """Goes on in the same pass if there is a limit and the pass has not ended."""
        epoch_state = self._dataset.epoch_state
        if not self._budget or epoch_state.positions.at_end:
            epoch_state.next_epoch()
        if self._budget:
            self._budget = BatchBudget(self._budget.size)

    def bookmark(self) -> dict[str, Any]:
        return {"dataset": self._dataset.serialize(), "batches": self.batches_done}

    def go_back(self, bookmark: dict[str, Any]) -> None:
        self.stop_reading()
        if bookmark.get("dataset"):
            self._dataset.deserialize(bookmark["dataset"])
        elif not self._budget:
            self._dataset.rewind()  # the weights have not seen what was read since
        if self._budget:
            size = self._budget.size
            self._budget = BatchBudget(size, used=min(size, bookmark.get("batches", 0)))

    def stop_reading(self) -> None:
        self._open_shards.close()

    def _train(
        self, step: Any, limit: BatchLimit, kept: OpenShards | None = None
    ) -> FinishedValues:
        limit = InRounds(limit, *self.rounds) if self.rounds else limit
        yield from self._epochs.values(step, self._dataset, limit, kept)
        if self.rounds:
            self.rounds[1]()

    def _run_rest_of_pass(self, step: Any) -> FinishedValues:
        yield from self._train(step, BatchLimit())
        self.length = self.batches_done

    def _run_part_of_pass(self, step: Any, budget: BatchBudget) -> FinishedValues:
        """Runs batches until the budget is spent or the pass ends."""
        yield from self._train(step, budget, self._open_shards)
        epoch_state = self._dataset.epoch_state
        while not self._dataset.usual_layout.shards and not budget.is_spent:  # it follows files
            epoch_state.next_epoch()
            yield from self._train(step, budget, self._open_shards)
        if epoch_state.positions.batches and not budget.used:  # it ended with the last epoch
            epoch_state.next_epoch()
            yield from self._train(step, budget, self._open_shards)
        if budget.used and not budget.is_spent:
            warnings.warn(
                f"The pass over the ShardedDataset ended after {budget.used} batches of this "
                f"epoch, although {self._limit_name} is {budget.size}. Any further epoch starts a "
                "new pass.",
                stacklevel=2,
            )

    def _run_from_start(self, step: Any) -> FinishedValues:
        values = self._epochs.values_in_order(step, self._dataset, self._limit)
        with contextlib.closing(values):
            yield from self._measured(values)

    def _measured(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yields a reading from the start, and records its length or warns if it is too short."""
        count = 0
        for batch in batches:
            count += 1
            yield batch
        if not self._limit:
            self.length = count
        elif 0 < count < self._limit:
            warnings.warn(
                f"The ShardedDataset has only {count} batches, but {self._limit_name} is "
                f"{self._limit}. Leave that argument out to use all of them.",
                stacklevel=2,
            )
