"""Per-worker values: things that exist once on every worker, such as iterators and lookup tables.

A `PerWorkerValues` is what the user holds. It knows how to build the value. One worker's copy of
the value is a `Replica`, and a `ReplicaStore` has all the replicas of one worker. The
`PerWorkerRegistry` lists every per-worker value, so that a new or restarted worker can build them.

A worker that reads the share of a lost one has several replicas of that dataset, which take turns.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from psclient.cluster.spec import Task
from psclient.core.errors import WorkerLostError, input_error
from psclient.core.outcome import Failure, Outcome
from psclient.graphs.eager_seeds import own_numbers
from psclient.kinds import Structure
from psclient.rpc import tensors
from psclient.tfcompat.coordinator import PerWorkerHooks, ReplicaHooks, dispatch_target
from psclient.tfcompat.data.datasets import end_iterator
from psclient.tfcompat.tracing.functions import cast_to_tensors
from psclient.values.share_readers import Reading, ShareReader
from psclient.values.shares import Share

_serials = itertools.count()


class PerWorkerValues(PerWorkerHooks):
    """One value on each worker. A scheduled function that is passed this gets its own worker's.

    `Client.create_per_worker_resource` returns one, and so does `iter()` of a per-worker dataset.
    The values are built in the background, and freed when this object is dropped.

    Example:
        ```python
        ones = client.create_per_worker_resource(lambda: tf.ones([3]))
        total = tf.function(lambda ones: tf.reduce_sum(ones))
        assert client.schedule(total, args=(ones,)).fetch() == 3
        ```
    """

    def __init__(
        self,
        registry: PerWorkerRegistry,
        build: Callable[[], Any] | ShareReader,
        spec: Any = None,
        *,
        own_numbers: bool = False,
    ) -> None:
        self._registry = registry
        self._build = build
        self._own_numbers = own_numbers  # whether the seeded ops of `build` differ by worker
        self._spec = spec  # if it is `None`, `spec_of` sets it from the first replica
        self._serial = next(_serials)
        # By worker index: how many times in a row that worker was lost while it built its replica.
        self._worker_losses: Counter[int] = Counter()
        registry.add(self)

    @property
    def replicas(self) -> Replicas:
        """Each live worker's value, by worker index, as an object with `fetch()` and `get()`.

        Example:
            ```python
            ones = client.create_per_worker_resource(lambda: tf.ones([2]))
            assert ones.replicas[0].fetch().tolist() == [1, 1]
            ```
        """
        return Replicas(self)


def spec_key(per_worker: PerWorkerValues) -> int:
    """Returns a key that is cheap to compare. Values with equal keys have the same spec."""
    return per_worker._serial


def spec_of(per_worker: PerWorkerValues) -> Any:
    """Returns the `TypeSpec`s of one replica. It may have to wait until one has been built."""
    if per_worker._spec is None:
        per_worker._spec = tf.nest.map_structure(
            _leaf_spec, per_worker.replicas.first_built().value()
        )
    return per_worker._spec


def _leaf_spec(leaf: Any) -> tf.TypeSpec | None:
    try:
        return None if leaf is None else tf.type_spec_from_value(leaf)
    except (TypeError, ValueError):
        raise ValueError(
            f"A per-worker {type(leaf).__name__} cannot be an argument of a tf.function. Tensors, "
            "variables, datasets and iterators can. Make a lookup table in client.strategy.scope() "
            "and use it directly: each worker then gets its own copy."
        ) from None


class Replica(ReplicaHooks):
    """One worker's copy of a per-worker value.

    Attributes:
        outcome: Settles when the build ends, with the value or with the error.
        share: The share of a dataset that it reads. If it is `None`, the build takes the worker's.
        has_ended: Whether its iterator seems to have ended, so that other shares take its turns.
    """

    def __init__(
        self, replica_store: ReplicaStore, per_worker: PerWorkerValues, share: Share | None = None
    ) -> None:
        self.outcome = Outcome()
        self.share = share
        self.has_ended = False
        self._replica_store = replica_store
        self._per_worker: Callable[[], PerWorkerValues | None] = weakref.ref(per_worker)
        self._tensors: list[tf.Tensor] | None = None
        self._reading: Reading | None = None  # set by the build of a share

    def value(self) -> Any:
        """Waits for the build, and returns the value, whose tensors stay on the worker.

        Raises `InputError` if the build failed.
        """
        if dispatch_target() is self._replica_store:
            self.build()  # the build of one per-worker value may need another one
        self.outcome.wait()
        if self.outcome.failure:
            self._replica_store.discard(self._per_worker())  # the next use tries again
            raise input_error(self.outcome.failure.error)
        return self.outcome.result

    def flat_tensors(self) -> list[tf.Tensor]:
        """Returns the flat tensors by which a function takes the value."""
        if self._tensors is None:
            self._tensors = flat_tensors(self.value())
        return self._tensors

    def get(self) -> Any:
        """Waits for the build, and returns the value as tensors in the client."""
        return tensors.to_client(self.value())

    def fetch(self) -> Any:
        """Waits for the build, and returns the value as NumPy values."""
        return tensors.to_numpy(self.get())

    def build(self) -> None:
        """Builds the value on the worker, unless that is done. Call it on that worker's thread."""
        per_worker = self._per_worker()
        if per_worker is None or self.outcome.settled:
            return
        replica_store, losses = self._replica_store, per_worker._worker_losses
        try:
            if losses[replica_store.worker_index] >= per_worker._registry.max_attempts:
                raise WorkerLostError(
                    f"{replica_store.device} was lost {losses[replica_store.worker_index]} times "
                    "while it built this dataset or resource. Does that run it out of memory?"
                )
            stream = replica_store.random_stream if per_worker._own_numbers else 0
            with tf.device(replica_store.device), own_numbers(stream):
                self.outcome.settle(self._make(per_worker._build))
            del losses[replica_store.worker_index]
        except Exception as error:
            replica_store.on_build_error(error)
            losses[replica_store.worker_index] += bool(replica_store.closed)
            self.outcome.settle(failure=Failure.of(error))

    def with_strong_reference(self, per_worker: PerWorkerValues) -> Replica:
        """Returns a copy of this replica that keeps `per_worker` alive, and shares its outcome.

        A user may keep only the replica, and still expects it to be built.
        """
        duplicate = copy.copy(self)
        duplicate._per_worker = lambda: per_worker
        return duplicate

    def note_reads(self, count: int, *, is_exact: bool) -> None:
        """Notes that steps have taken `count` elements, or more unless that `is_exact`."""
        if self._reading:
            self._reading.place.position += count
            self._reading.place.is_exact &= is_exact

    def is_endless(self) -> bool:
        """Returns whether this is known to be an endless iterator. It may ask the worker."""
        with tf.device(self._replica_store.device):
            return bool(self._reading and self._reading.recipe.is_endless(self._reading.owner))

    def is_outdated(self, reader: ShareReader) -> bool:
        """Returns whether this share has been read elsewhere or taken back since it was built."""
        return self._reading is not None and not reader.is_current(self._reading)

    def give_up_share(self) -> bool:
        """Notes that this iterator has ended, and returns whether other data replaces it."""
        reader, reading = _reader_of(self._per_worker()), self._reading
        if reader is None or reading is None:
            return False
        with tf.device(self._replica_store.device):
            return reader.recipes.give_up(reading.recipe, reading.owner)

    def holds_iterator(self) -> bool:
        """Returns whether the value that was built has an iterator in it."""
        return any(isinstance(leaf, Iterator) for leaf in tf.nest.flatten(self.outcome.result))

    def _make(self, build: Callable[[], Any] | ShareReader) -> Any:
        if not isinstance(build, ShareReader):
            return build()
        reading = self._reading = build.build(self.share, self._replica_store.worker_index)
        self.share = reading.share
        if reading.recipe.calls_python and isinstance(reading.value, Iterator):
            self._replica_store.python_iterators.append((weakref.ref(self), reading.value))
        return reading.value


def _reader_of(per_worker: PerWorkerValues | None) -> ShareReader | None:
    """Returns what builds the shares of a per-worker dataset, and `None` for any other value."""
    build = None if per_worker is None else per_worker._build
    return build if isinstance(build, ShareReader) else None


def flat_tensors(structure: Structure) -> list[tf.Tensor]:
    """Returns the flat tensors by which a function takes `structure`."""
    return [
        tensor
        for leaf in tf.nest.flatten(structure)
        if leaf is not None
        for tensor in cast_to_tensors(tf.type_spec_from_value(leaf), leaf)
    ]


class ReplicaStore:
    """The replicas on one worker. That worker's thread builds them, between calls.

    Args:
        registry: Says which per-worker values there are.
        task: The worker.
        wake: Tells the worker's thread that there is something to build.
        on_build_error: Is called with the error of a build. It closes this store if the cause is
            that the worker was lost.

    Attributes:
        random_stream: Chooses the worker's own random numbers. With 0, seeds are used unchanged.
        closed: Why the worker left. It is `None` until `close`.
        python_iterators: Each iterator that the client's Python feeds, with its replica. It is kept
            here until `end_unused_iterators` has ended it.
    """

    def __init__(
        self,
        registry: PerWorkerRegistry,
        task: Task,
        wake: Callable[[], object],
        on_build_error: Callable[[BaseException], object],
        random_stream: int,
    ) -> None:
        self.on_build_error = on_build_error
        self.random_stream = random_stream
        self.worker_index = task.index
        self.device = f"/job:{task.job}/replica:0/task:{task.index}"
        self._registry = registry
        self._wake = wake
        self._replicas = weakref.WeakKeyDictionary[PerWorkerValues, Replica]()
        # The replicas of a dataset's other shares, in the order of their turns.
        self._waiting = weakref.WeakKeyDictionary[PerWorkerValues, list[Replica]]()
        self._all_built = False
        self.python_iterators: list[tuple[weakref.ref[Replica], Any]] = []
        self.closed: Failure | None = None

    def replica(self, per_worker: PerWorkerValues) -> Replica:
        """Returns this worker's replica of `per_worker`, which may not be built yet."""
        replica = self._replicas.get(per_worker)
        if replica is None:
            replica = self._replicas.setdefault(per_worker, Replica(self, per_worker))
        if self.closed:
            replica.outcome.settle(failure=self.closed)
        return replica

    def discard(self, per_worker: PerWorkerValues | None) -> None:
        """Forgets this worker's replica of `per_worker`, so that it is built again."""
        if per_worker is not None:
            share = self.replica(per_worker).share
            self._replicas[per_worker] = Replica(self, per_worker, share)
            self.request_build()

    def holds_several(self, per_worker: PerWorkerValues) -> bool:
        """Returns whether this worker reads the share of another one too."""
        return bool(self._waiting.get(per_worker))

    def pass_turn(self, per_worker: PerWorkerValues) -> bool:
        """Has the next call read another share, and returns whether one is left that has data.

        A share is built when its turn first comes. Call it on the worker's thread.
        """
        waiting = self._waiting.get(per_worker, [])
        following = next((replica for replica in waiting if not replica.has_ended), None)
        if following is None:
            return False
        waiting.remove(following)
        waiting.append(self.replica(per_worker))
        self._replicas[per_worker] = following
        if not following.outcome.settled:
            self._all_built = False
        return True

    def request_build(self) -> None:
        """Asks the worker's thread to build the replicas that are missing."""
        self._all_built = False
        self._wake()

    def build_missing(self) -> None:
        """Builds each replica that is missing or outdated. Call it on the worker's thread."""
        while not self._all_built and not self.closed:
            self._all_built = True
            for per_worker in self._registry.all():
                if reader := _reader_of(per_worker):
                    self._update_shares(per_worker, reader)
                self.replica(per_worker).build()

    def _update_shares(self, per_worker: PerWorkerValues, reader: ShareReader) -> None:
        """Keeps one replica for each share that this worker should read now."""
        if not (shares := reader.shares_of(self.worker_index)):
            return  # it is leaving
        current = self.replica(per_worker)
        held = [current, *self._waiting.get(per_worker, ())]
        kept = {r.share: r for r in held if r.share in shares and not r.is_outdated(reader)}
        missing = [share for share in shares if share not in kept]
        if missing and current.share not in kept and not current.outcome.settled:
            current.share = missing.pop(0)  # it stays, since another thread may be waiting for it
            kept = {current.share: current, **kept}
        held = [*kept.values(), *(Replica(self, per_worker, share) for share in missing)]
        self._replicas[per_worker], self._waiting[per_worker] = held[0], held[1:]

    def end_unused_iterators(self, *, in_use_too: bool = False) -> None:
        """Ends and frees each of `python_iterators` whose replica has been dropped."""
        entries, self.python_iterators = self.python_iterators, []
        for replica, iterator in entries:
            if replica() and not in_use_too:
                self.python_iterators.append((replica, iterator))
                continue
            with contextlib.suppress(tf.errors.OpError):  # a lost worker has nothing to end
                end_iterator(iterator)

    def close(self, reason: BaseException) -> None:
        """Stops all building. Whoever waits for a replica gets the error `reason`."""
        self.closed = Failure.of(reason)
        for per_worker in self._registry.all():
            self.replica(per_worker)

    def clear(self) -> None:
        """Frees the replicas. Each costs a round trip, if TensorFlow is connected to the worker."""
        self.end_unused_iterators(in_use_too=True)
        self._replicas.clear()
        self._waiting.clear()


class PerWorkerRegistry:
    """Lists all the per-worker values that are in use, and the replica store of each live worker.

    It does not keep a per-worker value alive.

    Args:
        check: Raises if there is no point in waiting for a worker.
        max_attempts: How many times one worker may be lost while it builds one replica.

    Attributes:
        stores: The replica store of each live worker, by index. `set_store` changes them.
        workers: The indexes of the workers that own shares of the data. A lost worker stays among
            them until it is removed, or `worker_timeout` has passed.
    """

    def __init__(self, check: Callable[[], object], max_attempts: int) -> None:
        self.max_attempts = max_attempts
        self.check = check
        self._lock = threading.Lock()
        # In the order of creation, because the build of one may use an earlier one.
        self._references: list[weakref.ref[PerWorkerValues]] = []
        self.stores: dict[int, ReplicaStore] = {}
        self.workers: frozenset[int] = frozenset()

    def set_workers(self, workers: frozenset[int]) -> None:
        """Changes `workers`, and asks each live worker to build again what depends on that."""
        if workers != self.workers:
            self.workers = workers
            self.request_builds()

    def set_store(self, worker: int, replica_store: ReplicaStore | None) -> None:
        """Notes that a worker is live, or with `None` that it is not, so that shares are moved."""
        if replica_store:
            self.stores[worker] = replica_store
        else:
            del self.stores[worker]
        self.request_builds()

    def add(self, per_worker: PerWorkerValues) -> None:
        """Lists a new per-worker value, and asks each live worker to build it."""
        with self._lock:
            live = [ref for ref in self._references if ref()]
            self._references = [*live, weakref.ref(per_worker)]
        self.request_builds()

    def all(self) -> list[PerWorkerValues]:
        """Returns the per-worker values that are still in use, the oldest first."""
        return [per_worker for ref in self._references if (per_worker := ref()) is not None]

    def request_builds(self) -> None:
        """Asks each live worker to build what is missing or outdated."""
        for replica_store in self.stores.copy().values():
            replica_store.request_build()


class Replicas:
    """The replicas of one per-worker value on the workers that are live now, by worker index."""

    def __init__(self, per_worker: PerWorkerValues) -> None:
        self._per_worker = per_worker
        self._stores = per_worker._registry.stores

    def __getitem__(self, worker: int) -> Replica:
        replica_store = dispatch_target()
        if replica_store is None or replica_store.worker_index != worker:
            replica_store = self._stores[worker]
        return replica_store.replica(self._per_worker).with_strong_reference(self._per_worker)

    def __iter__(self) -> Iterator[Replica]:
        return iter([self[worker] for worker in sorted(self._stores.copy())])

    def __len__(self) -> int:
        return len(self._stores)

    def first_built(self) -> Replica:
        """Waits for the first replica whose build ends, since other workers may be busy."""
        while True:
            self._per_worker._registry.check()
            for replica_store in self._stores.copy().values():
                replica = replica_store.replica(self._per_worker)
                if replica.outcome.settled and not replica_store.closed:
                    return replica
            time.sleep(0.005)


def replace_with_replicas(structure: Structure) -> Any:
    """Replaces each `PerWorkerValues` by one worker's value. Call it on that worker's thread."""
    replica_store = dispatch_target()
    return tf.nest.map_structure(
        lambda leaf: (
            replica_store.replica(leaf).value() if isinstance(leaf, PerWorkerValues) else leaf
        ),
        structure,
    )
