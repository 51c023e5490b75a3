"""Turns each kind of input that a trainer takes into batches that workers run."""

from __future__ import annotations

import functools
import itertools
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf
from absl import logging

from psclient.client import Client, internals_of
from psclient.cluster import thread_pools
from psclient.data.column_groups import ColumnGroups
from psclient.data.dataset_traces import call_dataset_fn
from psclient.data.sharded import ShardedDataset
from psclient.keras import arguments
from psclient.keras.array_batches import packed_batches
from psclient.keras.ordered_values import OrderedValues
from psclient.keras.pass_reader import PassReader
from psclient.keras.sharded_source import ShardedSource
from psclient.keras.source_protocol import BatchSource, FinishedValues, Flags, with_flags
from psclient.rpc import tensors
from psclient.tfcompat.data.dataset_steps import is_empty, without_empty
from psclient.tfcompat.data.datasets import functions_of_dataset, undistributed, with_threads
from psclient.tfcompat.keras import fitting
from psclient.tfcompat.tracing.function_definitions import nodes_of
from psclient.variables.capacity import describe_bytes

MOST_KEPT_BYTES = 256 << 20
"""How much `fit` keeps of the batches that it has read since the newest checkpoint."""

# A second reading gives the same batches, may give them in another order, or gives others.
_ARRAYS, _DATASET, _GENERATOR = "arrays", "dataset", "generator"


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
    x = undistributed(x)
    read_by_client = functools.partial(_ClientReadSource, client, steps, training)
    if fitting.are_arrays((x, y, sample_weight)):
        options = {"y": y, "sample_weight": sample_weight, "class_weight": class_weight}
        batches = fitting.DataAdapter(
            x, batch_size=batch_size, steps_per_epoch=limit, shuffle=shuffle, **options
        )
        return read_by_client(_ARRAYS, batches.begin_pass, batches.end_pass if shuffle else None)

    for option, given in (("y", y), ("sample_weight", sample_weight)):
        if given is not None:
            raise ValueError(
                f"{option} can be given only with arrays, and x is a {type(x).__name__}. Make each "
                "batch a tuple of inputs, targets and any weights."
            )
    if isinstance(x, ShardedDataset):
        name = name if given_limit else "keras.config.max_steps_per_epoch()"
        return ShardedSource(client, x, (name, limit), class_weight, training)
    if callable(x) and training and given_limit and limit:
        return _PerWorkerSource(
            client,
            lambda: without_empty(_weighted(_call_dataset_fn(x), class_weight)).repeat(),
            limit,
        )
    if callable(x) or isinstance(x, tf.data.Dataset):
        dataset = _weighted(_call_dataset_fn(x) if callable(x) else x, class_weight)
        dataset = _on_the_cluster(dataset)
        return read_by_client(_DATASET, lambda seed: dataset, None)
    shuffle = shuffle and hasattr(x, "__getitem__")  # Keras warns if asked to shuffle others
    batches = fitting.DataAdapter(x, class_weight=class_weight, shuffle=shuffle)
    if isinstance(x, Iterator):
        return read_by_client(_GENERATOR, batches.begin_pass, None)
    return read_by_client(_DATASET, batches.begin_pass, batches.end_pass)


def _call_dataset_fn(dataset_fn: Callable[..., Any]) -> tf.data.Dataset:
    """Returns the plain dataset of a user's function, which may return a distributed one."""
    dataset = call_dataset_fn(dataset_fn)
    if isinstance(dataset, tf.distribute.DistributedDataset):
        dataset = undistributed(dataset)
        dataset = call_dataset_fn(dataset) if callable(dataset) else dataset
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
    """Adds sample weights to each batch, if `class_weight` is given, and makes optionals `None`."""
    dataset = fitting.without_optionals(dataset)
    return dataset.map(fitting.class_weighting(class_weight)) if class_weight else dataset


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
        concrete = self._trace(step, specs)
        values = (self._client.schedule(concrete, args) for args in calls)
        return self._start_and_values[1].run(values, pauses)

    def _trace(self, step: Any, specs: tuple[Any, ...]) -> Any:
        return internals_of(self._client).tracer.find(step, specs, {})[0]


class _ClientReadSource(_ClosurePerBatchSource):
    """A source whose batches the client reads, and sends to the workers with their steps.

    That is the only way to see each record once in data that every reader shuffles differently.
    The batches are packed from when they are read until their step begins.

    Args:
        client: Schedules the steps.
        steps: The name and the value of the argument that limits an epoch.
        training: Whether `fit` trains on it, so that it may have to go back.
        kind: What a second reading gives: `_ARRAYS`, `_DATASET` or `_GENERATOR`.
        begin_pass: Takes a seed, and returns the dataset for one pass.
        end_pass: Ends a pass. It is given if each pass needs a dataset of its own.
    """

    def __init__(
        self,
        client: Client,
        steps: tuple[str, int | None],
        training: bool,
        kind: str,
        begin_pass: Callable[[int], tf.data.Dataset | fitting.NumpyPass],
        end_pass: Callable[[], None] | None,
    ) -> None:
        super().__init__(client)
        self._kind, self._training = kind, training
        self._digests: dict[int, list[int]] = {}  # of each pass that has been begun
        self._limit_name, self._limit = steps
        self._seed = random.getrandbits(30)  # keras.utils.set_random_seed fixes this
        self._begin_pass, self._end_pass = begin_pass, end_pass
        self._dataset: Any = begin_pass(self._seed)
        self._reader: PassReader | None = None
        self.element_spec = self._dataset.element_spec
        self._groups = ColumnGroups(self.element_spec)
        self._cardinality = int(self._dataset.cardinality())
        self.length = self._limit or (self._cardinality if self._cardinality >= 0 else None)
        if self._cardinality == tf.data.INFINITE_CARDINALITY and not self._limit:
            raise ValueError(f"The dataset repeats for ever, so {self._limit_name} must be given.")

    def run(self, step: Any, wanted: Flags = None, pauses: Flags = None) -> FinishedValues:
        return self._schedule(step, self._groups.packed_spec(), self._read(), wanted, pauses)

    def read_in_client(self) -> Iterator[Any]:
        return map(self._unpack, self._read())

    def _trace(self, step: Any, specs: tuple[Any, ...]) -> Any:
        if not self._groups.packs:
            return super()._trace(step, specs)
        key = tf.OptionalSpec(self.element_spec), len(specs)
        return internals_of(self._client).tracer.find_adapted(
            step, key, lambda packed, *flag: (self._unpack(packed), *flag), specs
        )

    def _unpack(self, packed: Any) -> Any:
        with tf.device(tensors.LOCAL_CPU):
            return self._groups.unpack(packed)

    def _read(self) -> Iterator[Any]:
        """Yields the rest of this epoch's batches, packed."""
        position = self._start_and_values[0]
        self._reader = reader = self._reader or self._open(position.passes)
        count = position.batches_done
        for batch in itertools.islice(reader, self._limit and self._limit - count):
            count += 1
            yield batch
        if count == self._limit:
            return
        if self._limit and position.offset and not count:  # the pass ended with the last epoch
            self.stop_reading()
            self._start_and_values = _Position(position.passes + 1), self._start_and_values[1]
            yield from self._read()
            return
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
        if self._reader and position.offset not in (self._cardinality, self._reader.length):
            self._start_from(position._replace(batches_done=0))
        else:
            self.stop_reading()
            self._start_from(_Position(position.passes + 1))

    def rewind(self) -> None:
        self.stop_reading()
        self._start_from(_Position())

    def bookmark(self) -> dict[str, Any]:
        reader, (passes, offset, batches) = self._reader, self.position()
        ended = offset == self._cardinality or bool(reader and offset == reader.length)
        place = {"passes": passes, "offset": offset, "batches": batches, "ended": ended}
        return {**place, "seed": self._seed, "digests": [*self._digests.get(passes, ())]}

    def note_save(self, bookmark: dict[str, Any]) -> None:
        if (reader := self._reader) and reader.passes == bookmark["passes"]:
            reader.needed_from = bookmark["offset"]

    def go_back(self, bookmark: dict[str, Any]) -> None:
        """Gives the kept batches again, or reads up to the bookmark, or starts that pass again."""
        if "offset" not in bookmark:
            return
        batches = min(bookmark["batches"], self._limit or bookmark["batches"])
        position = _Position(bookmark["passes"], bookmark["offset"], batches)
        reader, has_read = self._reader, position.passes in self._digests
        self._start_from(position)
        if reader and reader.passes == position.passes and reader.step_back(position.offset):
            return
        self.stop_reading()
        self._seed = bookmark["seed"]
        if bookmark["ended"]:
            self._reader = PassReader.ended(position.passes, position.offset)
            return
        if has_read and self._kind == _GENERATOR:
            raise _cannot_go_back("a generator")
        digests = self._digests.get(position.passes) or bookmark["digests"]
        self._reader = reader = self._open(position.passes)
        if reader.follow(digests, position.offset):
            return
        if has_read and not self._end_pass and _reads_a_generator(self._dataset):
            raise _cannot_go_back("a dataset whose generator gives other batches when read again")
        if reader.offset:
            self.stop_reading()
        if position.offset:
            logging.warning("The data comes in another order now, so its pass starts again.")
        self._start_from(_Position(position.passes, 0, batches if self._limit else 0))

    def stop_reading(self) -> None:
        self._reader = None
        if self._end_pass:
            self._dataset = None
            self._end_pass()

    def _open(self, passes: int) -> PassReader:
        """Returns a reader at the start of a pass. A generator goes on where it was."""
        if self._kind == _GENERATOR and self._digests and not (self._training or self._limit):
            raise ValueError(
                "The validation data is a generator, which cannot be read a second time. Pass a "
                "dataset, or give validation_steps."
            )
        if self._dataset is None:
            self._dataset = self._begin_pass(self._seed + passes)
        may_go_back = self._training and internals_of(self._client).checkpoints.by_directory
        room = 0 if self._kind == _ARRAYS else MOST_KEPT_BYTES
        batches = _packed(self._dataset, self._groups)
        reader = PassReader(batches, passes, room if may_go_back else None, self._unpack)
        self._digests[passes] = reader.digests
        return reader


def _packed(dataset: tf.data.Dataset | fitting.NumpyPass, groups: ColumnGroups) -> Iterator[Any]:
    """Returns an iterator over the batches that have rows, packed."""
    if isinstance(dataset, fitting.NumpyPass):
        return packed_batches(dataset, groups)
    if groups.packs:
        dataset = dataset.map(tf.autograph.experimental.do_not_convert(lambda *b: groups.pack(b)))
    batches = iter(with_threads(dataset, thread_pools.iterator_threads()))
    return itertools.filterfalse(lambda packed: is_empty(groups.parts_of(packed)), batches)


def _reads_a_generator(dataset: tf.data.Dataset | fitting.NumpyPass) -> bool:
    if isinstance(dataset, fitting.NumpyPass):
        return False
    graphs = [function.graph.as_graph_def() for function in functions_of_dataset(dataset)]
    return any(node.op == "GeneratorDataset" for graph in graphs for node in nodes_of(graph))


def _cannot_go_back(what: str) -> RuntimeError:
    return RuntimeError(
        f"A ps has failed, and the weights have gone back to a checkpoint. But x is {what}, so the "
        f"batches since then cannot be read again. fit keeps {describe_bytes(MOST_KEPT_BYTES)} of "
        "them. Save more often, or use psclient.ShardedDataset.from_generator."
    )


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

    def bookmark(self) -> dict[str, Any]:
        return {"batches": self.batches_done}

    def go_back(self, bookmark: dict[str, Any]) -> None:
        """Counts from the bookmark. A recovery takes each worker's dataset back by itself."""
        self._start_from(_Position(batches_done=min(self._steps, bookmark["batches"])))
