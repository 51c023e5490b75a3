"""Things that exist once on every worker, such as iterators and lookup tables."""

from __future__ import annotations

import copy
import itertools
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from psclient.clusters.spec import Task
from psclient.core.errors import WorkerLostError, input_error
from psclient.core.outcome import Failure, Outcome
from psclient.rpc import tensors
from psclient.tfcompat.coordinator import PerWorkerHooks, ReplicaHooks, dispatch_target
from psclient.tfcompat.functions import cast_to_tensors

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
        self, registry: PerWorkerRegistry, build: Callable[[], Any], spec: Any = None
    ) -> None:
        self._registry = registry
        self._build = build
        self._spec = spec
        self._serial = next(_serials)
        self._losses: Counter[int] = Counter()  # how often each worker was lost in building it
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


def kind_of(resource: PerWorkerValues) -> int:
    return resource._serial


def spec_of(resource: PerWorkerValues) -> Any:
    """The structure of `TypeSpec`s of one worker's value. It may have to wait for the first."""
    if resource._spec is None:
        resource._spec = tf.nest.map_structure(_leaf_spec, resource.replicas.first().value())
    return resource._spec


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
    """One worker's copy of a resource."""

    def __init__(self, store: ReplicaStore, resource: PerWorkerValues) -> None:
        self.outcome = Outcome()
        self._store = store
        self._resource: Callable[[], PerWorkerValues | None] = weakref.ref(resource)
        self._components: list[tf.Tensor] | None = None

    def value(self) -> Any:
        """The value itself, which lives on the worker. Raises `InputError` if its build failed."""
        if dispatch_target() is self._store:
            self.build()  # one resource may need another while it is being built itself
        self.outcome.wait()
        if self.outcome.failure:
            self._store.discard(self._resource())  # the next use tries again
            raise input_error(self.outcome.failure.error)
        return self.outcome.result

    def components(self) -> list[tf.Tensor]:
        if self._components is None:
            self._components = flat_tensors(self.value())
        return self._components

    def get(self) -> Any:
        return tensors.to_client(self.value())

    def fetch(self) -> Any:
        return tensors.to_numpy(self.get())

    def build(self) -> None:
        resource = self._resource()
        if resource is None or self.outcome.settled:
            return
        store, losses = self._store, resource._losses
        try:
            if losses[store.worker_index] >= resource._registry.max_attempts:
                raise WorkerLostError(
                    f"{store.device} was lost {losses[store.worker_index]} times while it built "
                    "this dataset or resource. Does that run it out of memory?"
                )
            with tf.device(store.device):
                self.outcome.settle(resource._build())
            del losses[store.worker_index]
        except Exception as error:
            store.suspect(error)
            losses[store.worker_index] += bool(store.closed)
            self.outcome.settle(failure=Failure.of(error))

    def keeping(self, resource: PerWorkerValues) -> Replica:
        """A twin for users, who may drop `resource` and still expect this to be built."""
        twin = copy.copy(self)
        twin._resource = lambda: resource
        return twin

    def holds_iterator(self) -> bool:
        return any(isinstance(leaf, Iterator) for leaf in tf.nest.flatten(self.outcome.result))


def flat_tensors(structure: Any) -> list[tf.Tensor]:
    """The tensors by which a function takes `structure`."""
    return [
        tensor
        for leaf in tf.nest.flatten(structure)
        if leaf is not None
        for tensor in cast_to_tensors(tf.type_spec_from_value(leaf), leaf)
    ]


class ReplicaStore:
    """The replicas on one worker. That worker's thread builds them, between calls.

    Args:
        wake: Tells that thread that there is something to build.
        suspect: Is shown the error of a build, and closes the store if the worker is to blame.
    """

    def __init__(
        self,
        registry: PerWorkerRegistry,
        task: Task,
        wake: Callable[[], object],
        suspect: Callable[[BaseException], object],
    ) -> None:
        self.suspect = suspect
        self.worker_index = task.index
        self.device = f"/job:{task.job}/replica:0/task:{task.index}"
        self._registry = registry
        self._wake = wake
        self._replicas: weakref.WeakKeyDictionary[PerWorkerValues, Replica]
        self._replicas = weakref.WeakKeyDictionary()
        self._complete = False
        self.closed: Failure | None = None

    def replica(self, resource: PerWorkerValues) -> Replica:
        replica = self._replicas.get(resource)
        if replica is None:
            replica = self._replicas.setdefault(resource, Replica(self, resource))
        if self.closed:
            replica.outcome.settle(failure=self.closed)
        return replica

    def discard(self, resource: PerWorkerValues | None) -> None:
        """Has `resource` built afresh."""
        if resource is not None:
            self._replicas.pop(resource, None)
            self.refresh()

    def refresh(self) -> None:
        self._complete = False
        self._wake()

    def build_missing(self) -> None:
        while not self._complete and not self.closed:
            self._complete = True
            for resource in self._registry.all():
                self.replica(resource).build()

    def close(self, reason: BaseException) -> None:
        """Builds nothing more. Whoever waits for a replica gets `reason`."""
        self.closed = Failure.of(reason)
        for resource in self._registry.all():
            self.replica(resource)

    def clear(self) -> None:
        """Frees the replicas, at a round trip each if TensorFlow is connected to the worker."""
        self._replicas.clear()


class PerWorkerRegistry:
    """The recipes of all live resources, and the store of each live worker.

    Args:
        check: Raises if there is no point in waiting for a worker.
        max_attempts: How often one worker may be lost in building one resource.
    """

    def __init__(self, check: Callable[[], object], max_attempts: int) -> None:
        self.max_attempts = max_attempts
        self.check = check
        self._lock = threading.Lock()
        self._recipes: list[weakref.ref[PerWorkerValues]] = []  # in order: one may use an earlier
        self.stores: dict[int, ReplicaStore] = {}

    def add(self, resource: PerWorkerValues) -> None:
        with self._lock:
            self._recipes = [*(ref for ref in self._recipes if ref()), weakref.ref(resource)]
        for store in self.stores.copy().values():
            store.refresh()

    def all(self) -> list[PerWorkerValues]:
        return [resource for ref in self._recipes if (resource := ref()) is not None]


class Replicas:
    """A resource's replicas on the workers that are live now."""

    def __init__(self, resource: PerWorkerValues, registry: PerWorkerRegistry) -> None:
        self._resource = resource
        self._stores = registry.stores
        self._check = registry.check

    def __getitem__(self, worker: int) -> Replica:
        store = dispatch_target()
        if store is None or store.worker_index != worker:
            store = self._stores[worker]
        return store.replica(self._resource).keeping(self._resource)

    def __iter__(self) -> Iterator[Replica]:
        return iter([self[worker] for worker in sorted(self._stores.copy())])

    def __len__(self) -> int:
        return len(self._stores)

    def first(self) -> Replica:
        """Waits for whichever worker builds its copy first, since others may be busy."""
        while True:
            self._check()
            for store in self._stores.copy().values():
                replica = store.replica(self._resource)
                if replica.outcome.settled and not store.closed:
                    return replica
            time.sleep(0.005)


def localize(structure: Any) -> Any:
    """On a worker's thread: replaces each `PerWorkerValues` by that worker's value."""
    store = dispatch_target()
    return tf.nest.map_structure(
        lambda leaf: store.replica(leaf).value() if isinstance(leaf, PerWorkerValues) else leaf,
        structure,
    )
