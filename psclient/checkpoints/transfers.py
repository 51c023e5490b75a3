"""Which process moves the values of a checkpoint, and how several do so side by side."""

from __future__ import annotations

import copy
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import tensorflow as tf
from absl import logging

from psclient.checkpoints import storage
from psclient.checkpoints.bundle_writer import Holder
from psclient.membership.membership import Membership
from psclient.rpc import tensors
from psclient.tfcompat.context import connected_spec
from psclient.tfcompat.patches import own_executor
from psclient.variables.registry import variable_registry
from psclient.variables.stored.stores import cluster_stores

# One op or command reads or writes this much at most, unless a single slice is larger.
_BATCH_BYTES = 32 << 20
_Piece = TypeVar("_Piece")
Job = tuple[str, Callable[[], object]]
"""A device, and something to do there."""


def client_device() -> str:
    return tensors.device_of(tensors.CLIENT) if connected_spec() else "CPU:0"


class Route(NamedTuple):
    """The way between the files of a checkpoint and the variables.

    Attributes:
        ps: The index of each ps, if each reads and writes the files itself. If not, it is empty.
        has_store: Whether they have the parameter store.
        chosen_device: Where the user wants TensorFlow's ops to read and write, if anywhere.
    """

    ps: Sequence[int] = ()
    has_store: bool = False
    chosen_device: str | None = None

    @property
    def is_direct(self) -> bool:
        return bool(self.ps)

    @property
    def io_device(self) -> str | None:
        """Where TensorFlow's ops read and write, unless that is on each variable's own task."""
        return None if self.ps else self.chosen_device or client_device()

    @property
    def readers(self) -> list[tuple[str, Holder | None]]:
        """Each device that can read the files, with its store."""
        holders = [Holder(cluster_stores(), index) for index in self.ps]
        found = [(each.device, each if self.has_store else None) for each in holders]
        return found or [(self.io_device or "", None)]

    def holder_at(self, device: str) -> Holder | None:
        """Returns the store of a device, if that can use the files."""
        task = tensors.task_of(device)
        is_able = self.has_store and task.job == "ps" and task.index in self.ps
        return Holder(cluster_stores(), task.index) if is_able else None

    def applied_to(self, options: tf.train.CheckpointOptions) -> tf.train.CheckpointOptions:
        options = copy.copy(options)
        options.experimental_io_device = self.io_device
        return options


THROUGH_CLIENT = Route()


def choose_route(membership: Membership, file: str, io_device: str | None = None) -> Route:
    """Returns the direct route if each ps can read `file`, and the user has not chosen a device."""
    if io_device:
        return Route(chosen_device=io_device)
    has_store, members = variable_registry().has_store, membership.of_job("ps")
    for member in members:
        try:
            if (channel := member.channel) and has_store:
                Holder(cluster_stores(), member.task.index).check_access(file)
            elif channel and storage.tensorflow_reads(file):
                channel.run("ReadFile", [tensors.encode_strings([file.encode()], ())])
            elif channel:
                raise OSError
        except storage.ERRORS:
            text = "%s cannot see %s, so checkpoints will pass through the client."
            logging.warning(text, member, os.path.dirname(file))
            return THROUGH_CLIENT
    return Route([member.task.index for member in members], has_store)


def shifted(rows: range, by: int) -> range:
    return range(rows.start + by, rows.stop + by)


def in_batches(pieces: Iterable[_Piece], size: Callable[[_Piece], int]) -> Iterator[list[_Piece]]:
    """Yields runs of pieces that are small enough to be held in memory together."""
    batch: list[_Piece] = []
    total = 0
    for piece in pieces:
        if batch and total + size(piece) > _BATCH_BYTES:
            yield batch
            batch, total = [], 0
        batch.append(piece)
        total += size(piece)
    if batch:
        yield batch


def run_by_device(jobs: Iterable[Job]) -> None:
    """Runs the jobs of each device one after another, and the devices side by side.

    It returns, or raises the first error, only when no job is running. After an error or Ctrl-C no
    further job starts.
    """
    waiting: dict[str, list[Callable[[], object]]] = {}
    for device, job in jobs:
        waiting.setdefault(device, []).append(job)
    errors: list[BaseException] = []

    def run(own: list[Callable[[], object]]) -> None:
        try:
            with own_executor():
                for job in own:
                    if not errors:
                        job()
        except BaseException as error:
            errors.append(error)

    if (main := threading.main_thread()) is threading.current_thread() and not main.is_alive():
        run([job for own in waiting.values() for job in own])  # in `atexit`, 3.12 starts no thread
        waiting.clear()
    # Not a `ThreadPoolExecutor`, which refuses work once the main thread has ended.
    name = "psclient-checkpoint"
    threads = [threading.Thread(target=run, args=(own,), name=name) for own in waiting.values()]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    except BaseException as error:
        errors.insert(0, error)
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()
    if errors:
        raise errors[0]
