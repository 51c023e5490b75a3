"""The kinds of input that a trainer takes, and how each reaches the workers."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import random
import warnings
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import tensorflow as tf

from psclient.data.sharded import ShardedDataset
from psclient.keras import _private
from psclient.keras.window import InflightWindow
from psclient.tfcompat.datasets import spec_with_nones
from psclient.units import check_count
from psclient.values.remote_value import RemoteValue

if TYPE_CHECKING:
    from psclient.client import Client

Values = Generator[RemoteValue, None, None]


class Source(Protocol):
    """Batches, an epoch at a time.

    Attributes:
        length: How many an epoch has, if that is known.
        taken: How many of this epoch's have been run.
    """

    element_spec: Any
    length: int | None

    @property
    def taken(self) -> int: ...

    def run(self, step: Any) -> Values:
        """Runs `step` on the rest of this epoch's batches, and yields each finished value."""

    def read(self) -> Iterator[Any]:
        """The batches of a whole epoch, in order, in the client."""

    def next_epoch(self) -> None: ...

    def mark(self) -> Any:
        """How far it has got. Any thread may ask."""

    def return_to(self, mark: Any) -> None: ...

    def rest(self) -> None:
        """Lets go of whatever is reading ahead."""
        return


def make(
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
) -> Source:
    """`steps` is the name and the value of the argument that limits an epoch."""
    name, limit = steps
    for option, size in (("batch_size", batch_size), steps):
        if size is not None:
            check_count(option, size)
    if x is None:
        raise ValueError("x is None, so there is no data.")
    if _private.are_arrays((x, y, sample_weight)):
        options = {"y": y, "sample_weight": sample_weight, "class_weight": class_weight}
        batches = _private.Batching(
            x, batch_size=batch_size, steps_per_epoch=limit, shuffle=shuffle, **options
        )
        return _Streamed(client, batches.begin, steps, batches.end if shuffle else None)

    for option, given in (("y", y), ("sample_weight", sample_weight)):
        if given is not None:
            raise ValueError(
                f"{option} can be given only with arrays, and x is a {type(x).__name__}. Make each "
                "batch a tuple of inputs, targets and any weights."
            )
    if isinstance(x, ShardedDataset):
        if limit is not None:
            raise ValueError(f"{name} cannot be honoured: a ShardedDataset is always read whole.")
        return _Sharded(client, x, class_weight, training)
    if callable(x) and training and limit:
        return _OnWorkers(client, lambda: _weighted(_call(x), class_weight).repeat(), limit)
    if callable(x) or isinstance(x, tf.data.Dataset):
        dataset = _weighted(_call(x) if callable(x) else x, class_weight)
        return _Streamed(client, lambda seed: dataset, steps)
    shuffle = shuffle and hasattr(x, "__getitem__")  # Keras warns when it cannot
    batches = _private.Batching(x, class_weight=class_weight, shuffle=shuffle)
    return _Streamed(client, batches.begin, steps, None if inspect.isgenerator(x) else batches.end)


def _call(dataset_fn: Callable[..., Any]) -> tf.data.Dataset:
    parameters = inspect.signature(dataset_fn).parameters.values()
    needs_context = any(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters)
    dataset = dataset_fn(tf.distribute.InputContext()) if needs_context else dataset_fn()
    if not isinstance(dataset, tf.data.Dataset):
        raise ValueError(f"A dataset function must return a tf.data.Dataset, not {dataset!r}.")
    return dataset


def _weighted(dataset: tf.data.Dataset, class_weight: Any) -> tf.data.Dataset:
    return dataset.map(_private.class_weighting(class_weight)) if class_weight else dataset


class _Cursor(NamedTuple):
    passes: int = 0  # how often the data has been read to its end
    offset: int = 0  # batches into this pass
    taken: int = 0  # batches into this epoch


class _Windowed(Source):
    """A source whose every batch is a closure."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._go_to(_Cursor())

    @property
    def taken(self) -> int:
        return self.mark().taken

    def mark(self) -> _Cursor:
        (passes, offset, taken), window = self._state
        finished = window.finished
        return _Cursor(passes, offset + finished, taken + finished)

    def _go_to(self, cursor: _Cursor) -> None:
        self._state = cursor, InflightWindow(self._client._queue, self._client._membership)

    def _schedule(self, step: Any, spec: Any, arguments: Iterator[Any]) -> Values:
        concrete, _ = self._client._tracer.find(step, (spec,), {})
        return self._state[1].in_order(self._client.schedule(concrete, (a,)) for a in arguments)


class _Streamed(_Windowed):
    """The client reads the data, and sends each batch with its step.

    That is the only way to see each record once in data that is shuffled afresh by every reader.

    Args:
        batches: Begins a pass over the data, from a seed.
        end_pass: Given if each pass needs a dataset of its own.
    """

    def __init__(
        self,
        client: Client,
        batches: Callable[[int], tf.data.Dataset],
        steps: tuple[str, int | None],
        end_pass: Callable[[], None] | None = None,
    ) -> None:
        super().__init__(client)
        self._name, self._limit = steps
        self._seed = random.getrandbits(30)  # which keras.utils.set_random_seed decides
        self._begin_pass, self._end_pass = batches, end_pass
        self._dataset: tf.data.Dataset | None = batches(self._seed)
        self._iterator: Iterator[Any] | None = None
        self.element_spec = spec_with_nones(self._dataset.element_spec)
        self._size = int(self._dataset.cardinality())
        self.length = self._limit or (self._size if self._size >= 0 else None)
        if self._size == tf.data.INFINITE_CARDINALITY and not self._limit:
            raise ValueError(f"The dataset repeats for ever, so {self._name} must be given.")

    def run(self, step: Any) -> Values:
        return self._schedule(step, self.element_spec, self.read())

    def read(self) -> Iterator[Any]:
        cursor = self._state[0]
        self._iterator = self._iterator or self._open(cursor)
        count = cursor.taken
        for batch in itertools.islice(self._iterator, self._limit and self._limit - count):
            count += 1
            yield batch
        if count == self._limit:
            return
        if self._limit and cursor.offset and not count:  # the last epoch took the very last batch
            self.rest()
            self._state = _Cursor(cursor.passes + 1), self._state[1]
            yield from self.read()
            return
        self._iterator = None
        if self._limit:
            warnings.warn(
                f"The data ran out after {count} batches, but {self._name} is {self._limit}. "
                "Call .repeat() on the dataset, or leave that argument out.",
                stacklevel=2,
            )
        else:
            self.length = count

    def next_epoch(self) -> None:
        cursor = self.mark()
        if self._iterator and cursor.offset != self._size:
            self._go_to(cursor._replace(taken=0))
        else:
            self.return_to(_Cursor(cursor.passes + 1))

    def return_to(self, mark: _Cursor) -> None:
        self.rest()
        self._go_to(mark)

    def rest(self) -> None:
        self._iterator = None
        if self._end_pass:
            self._dataset = None
            self._end_pass()

    def _open(self, cursor: _Cursor) -> Iterator[Any]:
        if self._dataset is None:
            self._dataset = self._begin_pass(self._seed + cursor.passes)
        endless = self._size == tf.data.INFINITE_CARDINALITY
        dataset = self._dataset
        return iter(dataset.skip(cursor.offset) if cursor.offset and not endless else dataset)


class _OnWorkers(_Windowed):
    """Each worker builds and reads an endless dataset of its own."""

    def __init__(self, client: Client, dataset_fn: Callable[[], Any], steps: int) -> None:
        super().__init__(client)
        dataset = client.create_per_worker_dataset(dataset_fn)
        self.element_spec = spec_with_nones(dataset.element_spec)
        self.length: int | None = steps
        self._steps = steps
        self._iterator = iter(dataset)
        self._reading: Any = None

    def run(self, step: Any) -> Values:
        self._reading = self._reading or tf.function(lambda it: step(next(it)), autograph=False)
        iterators = itertools.repeat(self._iterator, self._steps - self.taken)
        return self._schedule(self._reading, self._iterator, iterators)

    def read(self) -> Iterator[Any]:
        raise AssertionError("Only training reads on the workers.")

    def next_epoch(self) -> None:
        self._go_to(_Cursor())

    def return_to(self, mark: _Cursor) -> None:
        self._go_to(mark)


class _Sharded(Source):
    """Workers read shards. Training moves the dataset's own place, which a checkpoint can hold."""

    def __init__(
        self, client: Client, dataset: ShardedDataset, class_weight: Any, training: bool
    ) -> None:
        self._client = client
        self._training = training
        self._dataset = dataset if training else _with_own_place(dataset)
        self._weigh = _private.class_weighting(class_weight) if class_weight else None
        self._weighing: Any = None
        self.element_spec = spec_with_nones(dataset._reader.opener(0).element_spec)
        if self._weigh:
            traced = tf.function(self._weigh).get_concrete_function(*self.element_spec)
            self.element_spec = tf.nest.map_structure(
                tf.type_spec_from_value, traced.structured_outputs
            )
        self.length: int | None = None

    @property
    def taken(self) -> int:
        return self._dataset._epoch_state.positions.batches

    def run(self, step: Any) -> Values:
        if weigh := self._weigh:
            step = self._weighing = self._weighing or (lambda b, step=step: step(weigh(*b)))
        values = self._client._epochs.values(step, self._dataset, ordered=not self._training)
        with contextlib.closing(values):
            yield from values
        self.length = self.taken

    def read(self) -> Iterator[Any]:
        for shard in range(len(self._dataset._shards)):
            yield from self._dataset._reader.read_here(shard)

    def next_epoch(self) -> None:
        self._dataset._epoch_state.next_epoch()

    def mark(self) -> str:
        return self._dataset.serialize()

    def return_to(self, mark: str) -> None:
        self._dataset.deserialize(mark)


def _with_own_place(dataset: ShardedDataset) -> ShardedDataset:
    """The same shards, from the start and unshuffled."""
    twin = ShardedDataset(dataset._shards, dataset._read_fn)
    twin._reader = dataset._reader
    return twin
