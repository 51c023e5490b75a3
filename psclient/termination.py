"""Ending a process in good order after SIGTERM, which is how a scheduler preempts it."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any, NoReturn

from psclient import background

EXIT_STATUS = 128 + signal.SIGTERM
"""The status that a shell gives a process which SIGTERM has ended. Schedulers restart after it."""

_LIMIT_VARIABLE = "PSCLIENT_SIGTERM_SECONDS"
_DEFAULT_SECONDS = 25.0  # Kubernetes and Slurm send SIGKILL after 30 s
_LONGEST_SECONDS = 86_400
# One request can arrive by two ways: from the scheduler, and from a parent that passes it on.
_ECHO_SECONDS = 1.0
# What is written to a handler's pipe, besides the number of each signal, which Python writes.
_FROM_HANDLER, _CLOSE = 0, 255

_LOGGER = logging.getLogger(__name__)
_installed: list[SigtermHandler] = []
_forking = threading.local()
_write_lock = threading.RLock()
_open_writes = 0  # those of the thread that holds the lock, since one may be within another


def time_limit(env: Mapping[str, str] = os.environ) -> float:
    """Returns how many seconds a process with those variables may take to end after SIGTERM."""
    text = env.get(_LIMIT_VARIABLE) or _DEFAULT_SECONDS
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= _LONGEST_SECONDS:
            return float(text)
    raise ValueError(
        f"{_LIMIT_VARIABLE} must be a number above 0 and at most {_LONGEST_SECONDS}, not {text!r}."
    )


def is_repeat(first_at: float) -> bool:
    """Returns whether a SIGTERM that arrives now is a second request, given the first's time."""
    return time.monotonic() > first_at + _ECHO_SECONDS


def has_come() -> bool:
    """Returns whether this process has got SIGTERM, and is preparing to end."""
    return any(handler.received for handler in _installed.copy())


@contextlib.contextmanager
def unbroken_write() -> Iterator[None]:
    """Marks a block that overwrites a file in place, so that `await_writes` waits for it.

    After SIGTERM the block does not begin, unless the program has a handler of its own and goes on.
    """
    global _open_writes
    with _write_lock:
        if _open_writes or not has_come():
            _open_writes += 1
            try:
                yield
            finally:
                _open_writes -= 1
            return
    for handler in _installed.copy():
        if handler.received:
            handler._may_go_on.wait()
    yield


def await_writes() -> None:
    """Returns when no other thread is within an `unbroken_write` that began before SIGTERM."""
    with _write_lock:
        pass


class SigtermHandler:
    """From its creation until `close`, has SIGTERM call `prepare` and then end the process.

    `prepare` runs in a thread of its own. The process ends with `EXIT_STATUS` when that returns,
    when `time_limit` has passed, or at a second SIGTERM.

    If the program had a handler already, that is called in the main thread after `prepare`. Nothing
    is installed if SIGTERM is ignored or handled outside Python, or if this is not the main thread.

    Args:
        linger: Whether a program whose own handler returns has the rest of the time to end itself.
        seconds: The time limit, if it is not that of this process's environment.

    Attributes:
        received: Whether SIGTERM has come.
    """

    def __init__(
        self, prepare: Callable[[], object], *, linger: bool = False, seconds: float | None = None
    ) -> None:
        self.received = False
        self._prepare = prepare
        self._linger = linger
        self._seconds = seconds or time_limit()
        self._closed = self._call_previous = self._has_wakeup = False
        self._passed_on_at = math.inf
        self._may_go_on = threading.Event()
        self._close_lock = threading.RLock()  # the program's handler may call `close` within it
        if _in_main_thread():
            for stale in [each for each in _installed[::-1] if each._closed]:
                stale._uninstall()
        self._previous: Any = signal.getsignal(signal.SIGTERM)
        if not _in_main_thread() or self._previous in (None, signal.SIG_IGN):
            self._closed = True
            return
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        # A handler runs only when the main thread is in Python, and it may be in a long op. A
        # wakeup descriptor is written at once. There is only one, so an event loop keeps its own.
        if (taken := signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(taken)
        self._has_wakeup = taken == -1
        _installed.append(self)
        signal.signal(signal.SIGTERM, self._handle)
        background.thread("sigterm", self._watch).start()

    def __enter__(self) -> SigtermHandler:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops handling SIGTERM. If one has come, it waits for the process to end instead.

        When the program has a handler of its own, it waits only until `prepare` has returned.
        """
        with self._close_lock:
            if self._closed:
                return
            self._write(_CLOSE)
            self._may_go_on.wait()
            if not self.received and not self._closed:
                self._closed = True
                if _in_main_thread():
                    self._uninstall()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        """Runs in the main thread, maybe under any lock, so it takes none."""
        if self._call_previous:
            self._call_previous = False
            self._previous(number, frame)
            if not self._linger:
                _exit()
        elif is_repeat(self._passed_on_at):
            _exit()
        elif self.received or not (self._closed or self._may_go_on.is_set()):
            self._write(_FROM_HANDLER)
        elif callable(self._previous):
            self._previous(number, frame)
        else:
            _exit()

    def _watch(self) -> None:
        """Waits for SIGTERM, starts the preparation, and then enforces the time limit."""
        while (source := self._read(None)) is None:
            pass
        if source == _CLOSE:
            return self._may_go_on.set()
        self.received, began = True, time.monotonic()
        background.thread("sigterm-prepare", self._prepare_and_end).start()
        # Each signal is written twice, by Python and by `_handle`, and the second may be late.
        first_at = {source: began}
        while (left := began + self._seconds - time.monotonic()) > 0:
            source = self._read(left)
            if source is None or source == _CLOSE or self._passed_on_at < math.inf:
                continue
            if source == _FROM_HANDLER and signal.SIGTERM in first_at:
                continue
            if is_repeat(first_at.setdefault(source, time.monotonic())):
                _exit("A second SIGTERM has come, so this process ends now.")
        _exit(f"This process ends now, since {_LIMIT_VARIABLE} is {self._seconds:g}.")

    def _prepare_and_end(self) -> None:
        try:
            self._prepare()
        except Exception:
            _LOGGER.exception("The work that follows SIGTERM has failed.")
        if not callable(self._previous):
            _exit()
        self._passed_on_at, self._call_previous = time.monotonic(), True
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        self._may_go_on.set()

    def _read(self, timeout: float | None) -> int | None:
        """Returns the next byte of the pipe, or `None` if there is none for this handler."""
        poll = select.poll()
        poll.register(self._reader, select.POLLIN)
        if not poll.poll(None if timeout is None else 1000 * timeout):
            return None
        (source,) = os.read(self._reader, 1)
        ours = source == signal.SIGTERM and signal.getsignal(signal.SIGTERM) == self._handle
        return source if ours or source in (_FROM_HANDLER, _CLOSE) else None

    def _write(self, source: int) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._writer, bytes([source]))

    def _uninstall(self) -> None:
        """Puts back what was there before, unless the program has replaced ours since."""
        self._closed = True
        _installed.remove(self)
        if signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, self._previous)
        if self._has_wakeup and (current := signal.set_wakeup_fd(-1)) != self._writer:
            signal.set_wakeup_fd(current)
        os.close(self._reader)
        os.close(self._writer)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _exit(reason: str | None = None) -> NoReturn:
    """Ends the process. Another thread writes its last output, since a full pipe would block."""

    def flush() -> None:
        if reason:
            _LOGGER.warning("%s", reason)
        for stream in sys.stdout, sys.stderr:
            with contextlib.suppress(Exception):
                stream.flush()

    try:
        (flusher := threading.Thread(target=flush, daemon=True)).start()
        flusher.join(0.5)
    finally:
        os._exit(EXIT_STATUS)


# A fork shares our pipes, so a SIGTERM for it would end its parent. It gets none until it has
# dropped our handlers.


def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    for handler in _installed[::-1]:
        handler.received, handler._close_lock = False, threading.RLock()
        handler._uninstall()
    _after_fork()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
)


def describe_exit(status: int) -> str:
    """Turns an exit status into a phrase that can follow a task's name."""
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
