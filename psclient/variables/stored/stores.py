"""The stores in which this process keeps variables: those of the ps tasks, and its own."""

from __future__ import annotations

import collections
import contextlib
import itertools
import secrets
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from psclient import background
from psclient.cluster import store_ops
from psclient.cluster.spec import Task
from psclient.process_state import PROCESS
from psclient.rpc.tensors import CLIENT, device_of
from psclient.store.files import FILE_ERROR
from psclient.store.link import Connection, Link, LocalConnection
from psclient.store.server import StoreServer
from psclient.store.specs import RefusedError, UnreachableError, VariableSpec
from psclient.store.store import command

_LONGEST_REPLY_SECONDS = 540.0  # a live client gives up on a frozen ps long before this
_numbers = itertools.count(1 << 16, 1 << 16)  # so that each variable has room for its parts


class Stores:
    """Runs programs and commands for any thread of this process, and frees dropped variables.

    Its errors are TensorFlow's, as those of an ordinary variable would be, but for those of files.

    Attributes:
        owner: The name under which each store knows this process.
    """

    def __init__(self) -> None:
        self.owner = secrets.token_hex(16)
        self._idle: list[Link] = []
        self._quotas: dict[int, np.ndarray] = {}
        self._live: set[int] = set()  # the numbers of all parts
        self._dropped: collections.deque[VariableSpec] = collections.deque()

    def task(self, index: int) -> Task:
        raise NotImplementedError

    def device(self, index: int) -> str:
        """Returns the device on which an op reaches the store of `index` directly."""
        raise NotImplementedError

    def new_number(self) -> int:
        return next(_numbers)

    def keep_while(self, holder: Any, spec: VariableSpec) -> None:
        """Has the stores keep a variable's parts for as long as `holder` lives."""
        self._live.update(_part_numbers(spec))
        # A finalizer can run under any lock, so it only leaves a note.
        weakref.finalize(holder, self._dropped.append, spec).atexit = False

    def run(self, program: bytes, *operands: np.ndarray) -> list[np.ndarray]:
        """Runs a pull, or a push that has been applied when this returns."""
        with self._link() as link:
            results = link.run(program, operands)
            link.sync()
        return results

    def ask(self, index: int, text: bytes, *arrays: np.ndarray) -> list[np.ndarray]:
        """Runs a command, and returns the bytes of each array of its result."""
        with self._link() as link:
            return link.ask(index, text, arrays)

    def ask_by_op(
        self, index: int, text: bytes, arrays: Sequence[Any], result: tf.TensorSpec | None = None
    ) -> Any:
        """Runs a command in the store's own process, so that no tensor passes through here."""
        shape = [-1 if size is None else size for size in result.shape] if result else []
        inputs = [self.owner, text, np.array(shape, np.int64), *arrays]
        with tf.device(self.device(index)):
            dtypes = [result.dtype] if result else []
            made = tf.raw_ops.PyFunc(input=inputs, token=store_ops.ASK, Tout=dtypes)
        return made[0] if result else made

    def prepare(self, indexes: Sequence[int]) -> None:
        """Makes some stores ready for a new variable. They free what has been dropped."""
        raise NotImplementedError

    def _take_dropped(self) -> dict[int, list[int]]:
        """Returns the parts that were dropped since the last call, by the index of their store."""
        found = collections.defaultdict(list)
        with contextlib.suppress(IndexError):
            while spec := self._dropped.popleft():
                self._quotas.pop(spec.number, None)
                self._live.difference_update(_part_numbers(spec))
                for index, number in zip(spec.tasks, _part_numbers(spec), strict=True):
                    found[index].append(number)
        return found

    def _connect(self, index: int) -> Connection:
        raise NotImplementedError

    @contextlib.contextmanager
    def _link(self) -> Iterator[Link]:
        idle, link = self._idle, None
        with contextlib.suppress(IndexError):
            while not (link := idle.pop()).is_usable():
                link.close()
                link = None
        link = link or Link(self._connect, {"owner": self.owner}, self._quotas)
        try:
            with _errors_of_tensorflow():
                yield link
        except BaseException:
            link.close()
            raise
        if idle is self._idle:
            idle.append(link)
        else:
            link.close()


class LocalStore(Stores):
    """The one store in this process, which has the dynamic tables that are made in no scope."""

    def __init__(self) -> None:
        super().__init__()
        self._server = PROCESS.part(StoreServer)

    def task(self, index: int) -> Task:
        return CLIENT

    def device(self, index: int) -> str:
        return "CPU:0"

    def prepare(self, indexes: Sequence[int]) -> None:
        store_ops.enable_commands()
        for index, numbers in self._take_dropped().items():
            self.ask(index, command("drop", numbers=numbers))

    def _connect(self, index: int) -> Connection:
        return LocalConnection(self._server)


class ClusterStores(Stores):
    """The stores of the ps tasks that TensorFlow is connected to.

    Attributes:
        addresses: That of each ps, by its index.
        timeout: For how many seconds a ps may pause.
    """

    def __init__(self) -> None:
        super().__init__()
        self.addresses: dict[int, str] = {}
        self.timeout = 0.0
        self._leases: dict[int, Link] = {}
        self._locks: dict[int, threading.Lock] = {}  # of each lease
        self._unsent: dict[int, collections.deque[int]] = {}  # dropped parts, by index

    def task(self, index: int) -> Task:
        return Task("ps", index)

    def device(self, index: int) -> str:
        return device_of(self.task(index))

    def move_to(self, addresses: Mapping[int, str]) -> None:
        """Follows the ps tasks to their present addresses, and forgets their state."""
        before, self.addresses = self.addresses, dict(addresses)
        ended, self._idle = self._idle, []
        for quotas in self._quotas.copy().values():
            quotas[:] = -1
        moved = [index for index in self._leases if before.get(index) != addresses.get(index)]
        for link in [*ended, *map(self._leases.pop, moved)]:
            link.close()

    def prepare(self, indexes: Sequence[int]) -> None:
        for index in set(indexes):
            with _errors_of_tensorflow():
                self._renew(index)

    def in_use(self) -> list[int]:
        """Returns the index of each ps on which this process has made a variable."""
        return [*self._leases.copy()]

    def errand_on(self, index: int) -> dict[str, Any]:
        """Returns the options with which a ps that runs an errand reaches the others."""
        places = [*self.addresses.items()]
        return {"index": index, "owner": self.owner, "places": places, "timeout": self.timeout + 1}

    def keep_up(self, index: int) -> None:
        """Renews the lease of a ps that has just answered, and has it free what was dropped.

        It does not wait, since the ps may pause at any time.
        """

        def renew() -> None:
            with contextlib.suppress(UnreachableError):  # a lost ps is a matter for the probes
                self._renew(index)

        if (lease := self._leases.get(index)) and not self._locks[index].locked():
            if self._dropped or self._unsent.get(index) or not lease.is_usable():
                background.thread("lease", renew).start()

    def _renew(self, index: int) -> None:
        with self._locks.setdefault(index, threading.Lock()):
            newest = self.new_number()
            for other, numbers in self._take_dropped().items():
                self._unsent.setdefault(other, collections.deque()).extend(numbers)
            unsent = self._unsent.setdefault(index, collections.deque())
            dropped, lease = [unsent.popleft() for _ in range(len(unsent))], self._leases.get(index)
            if lease and lease.is_usable():
                text = dropped and command("drop", numbers=dropped)
            else:
                if lease:
                    lease.close()
                hello = {"owner": self.owner, "is_lease": True}
                lease = self._leases[index] = Link(self._connect, hello)
                text = command("keep_only", numbers=[*self._live.copy()], below=newest)
            if text:
                lease.ask(index, text)

    def _connect(self, index: int) -> Connection:
        if index not in self.addresses:
            raise ConnectionError("this cluster has no such task")
        return store_ops.connect(self.addresses[index], (self.timeout + 1, _LONGEST_REPLY_SECONDS))


def cluster_stores() -> ClusterStores:
    """Returns the process's one way to the ps tasks' stores. Its variables outlive a client."""
    return PROCESS.part(ClusterStores)


def _part_numbers(spec: VariableSpec) -> range:
    return range(spec.number, spec.number + len(spec.tasks))


@contextlib.contextmanager
def _errors_of_tensorflow() -> Iterator[None]:
    try:
        yield
    except UnreachableError as error:
        text = f"{store_ops.UNREACHABLE_TEXT} {error}"
        raise tf.errors.UnavailableError(None, None, text) from None
    except RefusedError as error:
        if str(error).startswith(FILE_ERROR):
            raise OSError(str(error)) from None
        raise tf.errors.InvalidArgumentError(None, None, str(error)) from None
