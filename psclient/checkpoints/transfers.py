"""Moving a checkpoint's data between its files and the ps tasks."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import tensorflow as tf
from absl import logging

from psclient.membership.membership import Membership
from psclient.rpc import tensors
from psclient.tfcompat.patches import own_executor

CLIENT_DEVICE = tensors.device_of(tensors.CLIENT)
# One op reads or writes this much at most, unless a single part is larger.
_BATCH_BYTES = 32 << 20
_Piece = TypeVar("_Piece")


def choose_io_device(membership: Membership, file: str) -> str | None:
    """Returns `None` if each ps can read `file`, and otherwise the client's device."""
    for member in membership.of_job("ps"):
        try:
            if channel := member.channel:
                channel.run("ReadFile", [tensors.encode_strings([file.encode()], ())])
        except tf.errors.OpError:
            text = "%s cannot see %s, so checkpoints will pass through the client."
            logging.warning(text, member, os.path.dirname(file))
            return CLIENT_DEVICE
    return None


def reading_devices(membership: Membership, io_device: str | None) -> list[str]:
    """Returns the devices on which a checkpoint's files are read."""
    ps_devices = [tensors.device_of(member.task) for member in membership.of_job("ps")]
    return [io_device] if io_device else ps_devices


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


def run_by_device(jobs: Iterable[tuple[str, Callable[[], object]]]) -> None:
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
