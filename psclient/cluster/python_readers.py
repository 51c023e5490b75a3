"""The worker's side of reading data with Python: it runs readers for the ops that ask for them.

A *reader* is a pickled generator function of one shard, which yields lists of arrays. A graph opens
one, takes its items and closes it, all through `PyFunc` ops that have the token `TOKEN`.

Each open reader has a thread of its own, for two reasons. TensorFlow cannot cancel an op that is
inside Python, so an op only waits for that thread, and never for long. And some objects, such as a
database connection, must stay on the thread that made them.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import pickle
import queue
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from absl import logging

from psclient.cluster import tuning
from psclient.tfcompat.data import py_funcs

TOKEN = "psclient-python-reader-2"  # the number changes whenever the commands do
OPEN, TAKE, CLOSE = range(3)

ERROR_START, ERROR_END = "<reader error>", "</reader error>"
"""What surrounds the description of a reader's exception, within TensorFlow's own message."""

_MARKER = f"ram://{TOKEN}"  # a file in the memory of each process that has called `enable`
_TAKE_SECONDS = 0.05
_CLOSE_SECONDS = 0.5
_IDLE_SECONDS = 1.0
# A server cuts an error's message off at about 3,000 bytes.
_SUMMARY_BYTES = 800
_TRACEBACK_BYTES = 1700
_OWN_DIRS = tuple(str(Path(__file__).parents[1] / name) for name in ("cluster", "data"))
_IMPORT_HINT = (
    "The workers need that module too. Install it there, or ship it with modules= if psclient "
    "starts them."
)


class _Threads:
    """Runs each reader on a thread, and if it can on one whose last reader has just ended.

    glibc gives a new thread another arena, and each arena keeps the most that was once in it.
    """

    def __init__(self) -> None:
        self._idle: list[queue.SimpleQueue[Any]] = []  # the inbox of each thread
        self._lock = threading.Lock()

    def run(self, job: Callable[[], None]) -> threading.Event:
        """Starts a job. The event is set when it has ended, and its thread can take another."""
        ended = threading.Event()
        with self._lock:
            is_new, inbox = not self._idle, self._idle.pop() if self._idle else queue.SimpleQueue()
            inbox.put((job, ended))
        if is_new:
            threading.Thread(None, self._serve, "psclient-reader", [inbox], daemon=True).start()
        return ended

    def _serve(self, inbox: queue.SimpleQueue[Any]) -> None:
        while True:
            with contextlib.suppress(queue.Empty):
                self._do(inbox, *inbox.get(timeout=_IDLE_SECONDS))
                continue
            with self._lock:
                if inbox.empty():
                    self._idle.remove(inbox)
                    break
        tuning.release_memory()

    def _do(self, inbox: Any, job: Callable[[], None], ended: threading.Event) -> None:
        job()
        with self._lock:
            self._idle.append(inbox)
        ended.set()


class _OpenReader:
    """One reader on one shard, with the thread that runs it a little ahead of the graph."""

    def __init__(self, reader: bytes, shard: bytes) -> None:
        self._items: queue.SimpleQueue[list[np.ndarray] | Exception] = queue.SimpleQueue()
        self._wanted: queue.SimpleQueue[None] = queue.SimpleQueue()  # an entry allows one more item
        self._closed = False
        self._end: Exception | None = None  # set once the graph has taken every item
        self._ended = _THREADS.run(functools.partial(self._run, reader, shard))

    def take(self) -> list[np.ndarray] | None:
        """Returns the next item, or `None` if it is not ready soon.

        At the end it raises `StopIteration`. After a failure it raises that error every time.
        """
        if not self._end:
            try:
                item = self._items.get(timeout=_TAKE_SECONDS)
            except queue.Empty:
                return None
            if not isinstance(item, Exception):
                self._wanted.put(None)
                return item
            self._end = item
        raise type(self._end)(*self._end.args)  # a copy, whose traceback does not keep this alive

    def close(self) -> None:
        """Has the generator closed at its next `yield`, and waits a moment for that."""
        self._closed = True
        self._wanted.put(None)
        self._ended.wait(_CLOSE_SECONDS)

    def _run(self, reader: bytes, shard: bytes) -> None:
        try:
            with contextlib.closing(pickle.loads(reader)(pickle.loads(shard))) as items:
                self._pass_on(items)
        except BaseException as error:
            if self._closed:
                logging.exception("A generator failed after its shard was cancelled.")
            # TensorFlow takes some types for the end of the data, so only these two are used.
            kind = ValueError if isinstance(error, ValueError | TypeError) else RuntimeError
            self._items.put(kind(f"{ERROR_START}{_describe(error)}{ERROR_END}"))
        else:
            self._items.put(StopIteration())

    def _pass_on(self, items: Iterator[list[np.ndarray]]) -> None:
        for item in items:
            self._items.put(item)
            self._wanted.get()
            if self._closed:
                return


_THREADS = _Threads()
_readers: dict[int, _OpenReader] = {}
_reader_ids = itertools.count()


def enable() -> None:
    """Lets graphs that run in this process use Python readers."""
    py_funcs.register(TOKEN, _run_command)
    tf.io.gfile.GFile(_MARKER, "w").write("")


def are_enabled() -> tf.Tensor:
    """Adds ops that tell whether their process has Python readers, as no plain server does."""
    return tf.size(tf.io.matching_files(_MARKER)) > 0


def _run_command(command: int, *arguments: Any) -> list[Any]:
    """Carries out the command of one op, and returns the op's outputs.

    `OPEN` takes a reader and a shard, and returns an id. `CLOSE` takes that id. `TAKE` takes the id
    and a stand-in for each array, and returns whether an item is ready, and then the item or else
    the stand-ins.
    """
    if command == OPEN:
        tuning.restore_allocator()
        reader_id = next(_reader_ids)
        _readers[reader_id] = _OpenReader(*arguments)
        return [np.int64(reader_id)]
    if command == TAKE:
        item = _readers[arguments[0]].take()
        return [False, *arguments[1:]] if item is None else [True, *item]
    if reader := _readers.pop(arguments[0], None):
        reader.close()
    return [arguments[0]]


def _describe(error: BaseException) -> str:
    """Returns an exception's type and message, and then its traceback without psclient's part."""
    report = traceback.TracebackException.from_exception(error)
    summary = "".join(report.format_exception_only())
    text = summary.encode(errors="replace")[:_SUMMARY_BYTES].decode(errors="ignore").strip()
    if isinstance(error, ModuleNotFoundError):
        text += f". {_IMPORT_HINT}"
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(_OWN_DIRS)]
    if stack := "".join(report.format()).removesuffix(summary).encode(errors="replace"):
        cut = "...\n" if len(stack) > _TRACEBACK_BYTES else ""
        text += f"\n{cut}{stack[-_TRACEBACK_BYTES:].decode(errors='ignore').rstrip()}"
    return text
