"""Turns each kind of input that a trainer takes into batches that workers run.

A "pass" is one reading of the data from start to end. It is usually one epoch, but with
`steps_per_epoch` an epoch may be only a part of a pass.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import random
import warnings
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from psclient.client import Client, internals_of
from psclient.data.sharded import ShardedDataset, dataset_internals
from psclient.keras import _private, arguments
from psclient.keras.ordered_values import OrderedValues
from psclient.rpc import tensors
from psclient.tfcompat.datasets import functions_of_dataset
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

    element_spec: Any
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

    def next_epoch(self) -> None:
        """Goes to the start of the next epoch."""

    def position(self) -> Any:
        """Returns how far the source has got, for `seek`. Any thread may call it."""

    def seek(self, position: Any) -> None:
        """Goes back to what `position` returned."""

    def stop_reading(self) -> None:
        """Frees the iterator and any threads that read ahead. The position is kept."""
        return


def make_source(
    client: Client,
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    batch_size: int | None,
    steps: tuple[str, int | None],
    training: bool = False,
    shuffle: bool | str = False,
    class_weight: Any = None,
) -> BatchSource:
    """Checks the data arguments of a trainer's method, and returns the source that suits `x`.

    `steps` is the name and the value of the argument that limits an epoch, and `training` is true
    for the data that `fit` trains on. The other arguments are those of `Trainer.fit`.
    """
    name, given_limit = steps
    limit = arguments.check_steps(name, given_limit)
    steps, batch_size = (name, limit), arguments.check_batch_size("batch_size", batch_size)
    if x is None:
        raise ValueError("x is None, so there is no data.")
    if _private.are_arrays((x, y, sample_weight)):
        options = {"y": y, "sample_weight": sample_weight, "class_weight": class_weight}
        batches = _private.DataAdapter(
            x, batch_size=batch_size, steps_per_epoch=limit, shuffle=shuffle, **options
        )
        return _ClientReadSource(
            client, batches.begin_pass, steps, batches.end_pass if shuffle else None
        )

    for option, given in (("y", y), ("sample_weight", sample_weight)):
        if given is not None:
            raise ValueError(
                f"{option} can be given only with arrays, and x is a {type(x).__name__}. Make each "
                "batch a tuple of inputs, targets and any weights."
            )
    if isinstance(x, ShardedDataset):
        if limit is not None:
            name = name if given_limit else "keras.config.max_steps_per_epoch()"
            raise ValueError(f"{name} cannot be honoured: a ShardedDataset is always read whole.")
        return _ShardedSource(client, x, class_weight, training)
    if callable(x) and training and given_limit and limit:
        return _PerWorkerSource(
            client, lambda: _weighted(_call_dataset_fn(x), class_weight).repeat(), limit
        )
    if callable(x) or isinstance(x, tf.data.Dataset):
        dataset = _weighted(_call_dataset_fn(x) if callable(x) else x, class_weight)
        dataset = _on_the_cluster(dataset)
        return _ClientReadSource(client, lambda seed: dataset, steps)
    shuffle = shuffle and hasattr(x, "__getitem__")  # Keras warns if asked to shuffle others
    batches = _private.DataAdapter(x, class_weight=class_weight, shuffle=shuffle)
    return _ClientReadSource(
        client, batches.begin_pass, steps, None if inspect.isgenerator(x) else batches.end_pass
    )


def with_flags(
    specs: tuple[Any, ...], calls: Iterator[tuple[Any, ...]], flags: Flags
) -> tuple[tuple[Any, ...], Iterator[tuple[Any, ...]]]:
    """Adds one boolean argument to a step's `specs` and to each of its `calls`, given `flags`."""
    if flags is None:
        return specs, calls
    flagged = ((*args, np.array(flag)) for args, flag in zip(calls, flags, strict=False))
    return (*specs, tf.TensorSpec((), tf.bool)), flagged


def _call_dataset_fn(dataset_fn: Callable[..., Any]) -> tf.data.Dataset:
    """Calls a user's dataset function, with an `InputContext` if it needs an argument."""
    parameters = inspect.signature(dataset_fn).parameters.values()
    needs_context = any(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters)
    dataset = dataset_fn(tf.distribute.InputContext()) if needs_context else dataset_fn()
    if not isinstance(dataset, tf.data.Dataset):
        raise ValueError(f"A dataset function must return a tf.data.Dataset, not {dataset!r}.")
    return dataset


def _on_the_cluster(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Returns a dataset that can be read even if `dataset` was made before the client connected.

    TensorFlow puts an iterator on its dataset's device, and connecting renames that device.
    """
    if not tensors.predates_connection(tf.data.experimental.to_variant(dataset)):
        return dataset
    captured = [t for function in functions_of_dataset(dataset) for t in function.captured_inputs]
    if any(t.dtype == tf.resource and tensors.predates_connection(t) for t in captured):
        raise ValueError(
            "This dataset uses a variable or a table that was made before the Client, and "
            "connecting has put that out of reach. Make both after the Client."
        )
    return dataset.take(-1)


def _weighted(dataset: tf.data.Dataset, class_weight: Any) -> tf.data.Dataset:
    """Adds sample weights to each batch, if `class_weight` is given."""
    return dataset.map(_private.class_weighting(class_weight)) if class_weight else dataset


class _Position(NamedTuple):
    """How many passes and batches a `_ClosurePerBatchSource` has run."""

    passes: int = 0  # how often the data has been read to its end
    offset: int = 0  # batches into this pass
    batches_done: int = 0  # batches into this epoch


class _ClosurePerBatchSource(BatchSource):
    """The base of the sources that schedule one closure for each batch.

    Its position is where the current run started, plus the closures that have finished since.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._start_from(_Position())

    @property
    def batches_done(self) -> int:
        return self.position().batches_done

    def position(self) -> _Position:
        (passes, offset, batches_done), values = self._start_and_values
        finished = values.finished
        return _Position(passes, offset + finished, batches_done + finished)

    def _start_from(self, position: _Position) -> None:
        """Makes `position` the start of the next run, in which no closure has finished yet."""
        # These are one field so that another thread, in `position`, sees a pair that matches.
        self._start_and_values = position, OrderedValues(internals_of(self._client))

    def _schedule(
        self, step: Any, spec: Any, inputs: Iterator[Any], wanted: Flags, pauses: Flags
    ) -> FinishedValues:
        """Traces `step` for `spec`, runs it on each input, and yields the values in order."""
        specs, calls = with_flags((spec,), zip(inputs), wanted)
        concrete, _ = internals_of(self._client).tracer.find(step, specs, {})
        values = (self._client.schedule(concrete, args) for args in calls)
        return self._start_and_values[1].run(values, pauses)


class _ClientReadSource(_ClosurePerBatchSource):
    """A source whose batches the client reads, and sends to the workers with their steps.

    That is the only way to see each record once in data that every reader shuffles differently.

    Args:
        client: Schedules the steps.
        begin_pass: Takes a seed, and returns the dataset for one pass.
        steps: The name and the value of the argument that limits an epoch.
        end_pass: Ends a pass. It is given if each pass needs a dataset of its own.
    """

    def __init__(
        self,
        client: Client,
        begin_pass: Callable[[int], tf.data.Dataset],
        steps: tuple[str, int | None],
        end_pass: Callable[[], None] | None = None,
    ) -> None:
        super().__init__(client)
        self._limit_name, self._limit = steps
        self._seed = random.getrandbits(30)  # keras.utils.set_random_seed fixes this
        self._begin_pass, self._end_pass = begin_pass, end_pass
        self._dataset: tf.data.Dataset | None = begin_pass(self._seed)
        self._iterator: Iterator[Any] | None = None
        self.element_spec = self._dataset.element_spec
        self._cardinality = int(self._dataset.cardinality())
        self.length = self._limit or (self._cardinality if self._cardinality >= 0 else None)
        if self._cardinality == tf.data.INFINITE_CARDINALITY and not self._limit:
            raise ValueError(f"The dataset repeats for ever, so {self._limit_name} must be given.")

    def run(self, step: Any, wanted: Flags = None, pauses: Flags = None) -> FinishedValues:
        return self._schedule(step, self.element_spec, self.read_in_client(), wanted, pauses)

    def read_in_client(self) -> Iterator[Any]:
        position = self._start_and_values[0]
        self._iterator = self._iterator or self._open_iterator(position)
        count = position.batches_done
        for batch in itertools.islice(self._iterator, self._limit and self._limit - count):
            count += 1
            yield batch
        if count == self._limit:
            return
        if self._limit and position.offset and not count:  # the pass ended with the last epoch
            self.stop_reading()
            self._start_and_values = _Position(position.passes + 1), self._start_and_values[1]
            yield from self.read_in_client()
            return
        self._iterator = None
        if self._limit:
            warnings.warn(
                f"The data ran out after {count} batches, but {self._limit_name} is {self._limit}. "
                "Call .repeat() on the dataset, or leave that argument out.",
                stacklevel=2,
            )
        else:
            self.length = count

    def next_epoch(self) -> None:
        """Goes on in the same pass if that has batches left, and otherwise starts a new pass."""
        position = self.position()
        if self._iterator and position.offset != self._cardinality:
            self._start_from(position._replace(batches_done=0))
        else:
            self.seek(_Position(position.passes + 1))

    def seek(self, position: _Position) -> None:
        self.stop_reading()
        self._start_from(position)

    def stop_reading(self) -> None:
        self._iterator = None
        if self._end_pass:
            self._dataset = None
            self._end_pass()

    def _open_iterator(self, position: _Position) -> Iterator[Any]:
        """Returns an iterator at `position`. An endless dataset starts again, and skips nothing."""
        if self._dataset is None:
            self._dataset = self._begin_pass(self._seed + position.passes)
        endless = self._cardinality == tf.data.INFINITE_CARDINALITY
        dataset = self._dataset
        return iter(dataset.skip(position.offset) if position.offset and not endless else dataset)


class _PerWorkerSource(_ClosurePerBatchSource):
    """A source for training in which each worker builds and reads its own endless dataset."""

    def __init__(self, client: Client, dataset_fn: Callable[[], Any], steps: int) -> None:
        super().__init__(client)
        dataset = client.create_per_worker_dataset(dataset_fn)
        self.element_spec = dataset.element_spec
        self.length: int | None = steps
        self._steps = steps
        self._iterator = iter(dataset)
        self._step_on_iterator: Any = None

    def run(self, step: Any, wanted: Flags = None, pauses: Flags = None) -> FinishedValues:
        self._step_on_iterator = self._step_on_iterator or tf.function(
            lambda it, *flag: step(next(it), *flag), autograph=False
        )
        iterators = itertools.repeat(self._iterator, self._steps - self.batches_done)
        return self._schedule(self._step_on_iterator, self._iterator, iterators, wanted, pauses)

    def read_in_client(self) -> Iterator[Any]:
        raise AssertionError("Only training reads on the workers.")

    def next_epoch(self) -> None:
        self._start_from(_Position())

    def seek(self, position: _Position) -> None:
        self._start_from(position)


class _ShardedSource(BatchSource):
    """A source in which the workers read the shards of a `ShardedDataset`.

    Training moves the dataset's own position, which a checkpoint can hold. Evaluation and
    prediction read a copy in order, and leave that position alone.
    """

    knows_order = False

    def __init__(
        self, client: Client, dataset: ShardedDataset, class_weight: Any, training: bool
    ) -> None:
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
