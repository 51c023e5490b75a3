"""Per-worker values: things that exist once on every worker, such as iterators and lookup tables.

A `PerWorkerValues` is what the user holds. It knows how to build the value. One worker's copy of
the value is a `Replica`, and a `ReplicaStore` has all the replicas of one worker. The
`PerWorkerRegistry` lists every per-worker value, so that a new or restarted worker can build them.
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
from typing import Any, Protocol

import tensorflow as tf

from psclient.clusters.spec import Task
from psclient.core.errors import WorkerLostError, input_error
from psclient.core.outcome import Failure, Outcome
from psclient.rpc import tensors
from psclient.tfcompat.coordinator import PerWorkerHooks, ReplicaHooks, dispatch_target
from psclient.tfcompat.data.datasets import end_iterator
from psclient.tfcompat.tracing.functions import cast_to_tensors

_serials = itertools.count()


class Versions(Protocol):
    """Tells which version of a value each worker must build, as workers come and go.

    Call its methods on that worker's thread.
    """

    def version_for(self, worker: int) -> Any:
        """Returns the version that the worker should have now. Versions compare by identity."""

    def give_up(self, version: Any) -> bool:
        """Returns whether another version replaces this one, now that its iterator has ended."""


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
        build: Callable[[], Any],
        spec: Any = None,
        is_endless: Callable[[], bool] = bool,
        calls_python: bool = False,
        versions: Versions | None = None,
    ) -> None:
        self._registry = registry
        self._build = build
        self._is_endless = is_endless
        self._versions = versions
        self._calls_python = calls_python  # true for an iterator that the client's Python feeds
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
        return Replicas(self, self._registry)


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
    """

    def __init__(self, replica_store: ReplicaStore, per_worker: PerWorkerValues) -> None:
        self.outcome = Outcome()
        self._replica_store = replica_store
        self._per_worker: Callable[[], PerWorkerValues | None] = weakref.ref(per_worker)
        self._tensors: list[tf.Tensor] | None = None
        self._version: Any = None  # set when the build begins, if the value has versions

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
            with tf.device(replica_store.device):
                if per_worker._versions:
                    self._version = per_worker._versions.version_for(replica_store.worker_index)
                self.outcome.settle(per_worker._build())
            if per_worker._calls_python:
                replica_store.python_iterators.append((weakref.ref(self), self.outcome.result))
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

    def is_endless(self) -> bool:
        """Returns whether this is known to be an endless iterator. It may ask the worker."""
        per_worker = self._per_worker()
        with tf.device(self._replica_store.device):
            return per_worker is not None and per_worker._is_endless()

    def is_outdated(self) -> bool:
        """Returns whether the worker should now have another version than the one it built."""
        per_worker = self._per_worker()
        if self._version is None or per_worker is None or per_worker._versions is None:
            return False
        try:
            with tf.device(self._replica_store.device):
                wanted = per_worker._versions.version_for(self._replica_store.worker_index)
        except Exception:  # the next build meets this error again, and reports it
            return True
        return wanted is not self._version

    def give_up_version(self) -> bool:
        """Notes that this iterator has ended, and returns whether another version replaces it."""
        per_worker = self._per_worker()
        if self._version is None or per_worker is None or per_worker._versions is None:
            return False
        with tf.device(self._replica_store.device):
            return per_worker._versions.give_up(self._version)

    def holds_iterator(self) -> bool:
        """Returns whether the value that was built has an iterator in it."""
        return any(isinstance(leaf, Iterator) for leaf in tf.nest.flatten(self.outcome.result))


def flat_tensors(structure: Any) -> list[tf.Tensor]:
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
    ) -> None:
        self.on_build_error = on_build_error
        self.worker_index = task.index
        self.device = f"/job:{task.job}/replica:0/task:{task.index}"
        self._registry = registry
        self._wake = wake
        self._replicas: weakref.WeakKeyDictionary[PerWorkerValues, Replica]
        self._replicas = weakref.WeakKeyDictionary()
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
            self._replicas.pop(per_worker, None)
            self.request_build()

    def request_build(self) -> None:
        """Asks the worker's thread to build the replicas that are missing."""
        self._all_built = False
        self._wake()

    def build_missing(self) -> None:
        """Builds each replica that is missing or outdated. Call it on the worker's thread."""
        while not self._all_built and not self.closed:
            self._all_built = True
            for per_worker in self._registry.all():
                if self.replica(per_worker).is_outdated():
                    self._replicas.pop(per_worker, None)
                self.replica(per_worker).build()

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


class PerWorkerRegistry:
    """Lists all the per-worker values that are in use, and the replica store of each live worker.

    It does not keep a per-worker value alive.

    Args:
        check: Raises if there is no point in waiting for a worker.
        max_attempts: How many times one worker may be lost while it builds one replica.

    Attributes:
        stores: The replica store of each live worker, by index. Membership adds and removes them.
        workers: The indexes of the workers that share the data. A lost worker stays among them
            until it is removed, or `worker_timeout` has passed.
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
            self._request_builds()

    def add(self, per_worker: PerWorkerValues) -> None:
        """Lists a new per-worker value, and asks each live worker to build it."""
        with self._lock:
            self._references = [
                *(ref for ref in self._references if ref()),
                weakref.ref(per_worker),
            ]
        self._request_builds()

    def all(self) -> list[PerWorkerValues]:
        """Returns the per-worker values that are still in use, the oldest first."""
        return [per_worker for ref in self._references if (per_worker := ref()) is not None]

    def _request_builds(self) -> None:
        for replica_store in self.stores.copy().values():
            replica_store.request_build()


class Replicas:
    """The replicas of one per-worker value on the workers that are live now, by worker index."""

    def __init__(self, per_worker: PerWorkerValues, registry: PerWorkerRegistry) -> None:
        self._per_worker = per_worker
        self._stores = registry.stores
        self._check = registry.check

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
            self._check()
            for replica_store in self._stores.copy().values():
                replica = replica_store.replica(self._per_worker)
                if replica.outcome.settled and not replica_store.closed:
                    return replica
            time.sleep(0.005)


def replace_with_replicas(structure: Any) -> Any:
    """Replaces each `PerWorkerValues` by one worker's value. Call it on that worker's thread."""
    replica_store = dispatch_target()
    return tf.nest.map_structure(
        lambda leaf: (
            replica_store.replica(leaf).value() if isinstance(leaf, PerWorkerValues) else leaf
        ),
        structure,
    )
