"""The lock by which a live job keeps other jobs out of a directory that it writes."""

from __future__ import annotations

import errno
import fcntl
import os
import socket
import time
import weakref

from psclient import termination
from psclient.core.deadline import Deadline
from psclient.timings import TIMINGS

FILE_NAME = "checkpoint.lock"

_REFUSAL = (
    "Another job is using the checkpoints in {}: {}. Give each job a directory of its own. To read "
    "those of a live job, use client.warm_start."
)
_LEAVING = " (leaving)"
_POLL_SECONDS = 0.05
_TAKEN = errno.EACCES, errno.EAGAIN
_NO_LOCKS = errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP
_held: weakref.WeakSet[DirectoryLock] = weakref.WeakSet()


class DirectoryLock:
    """A lock on a file that names its holder. The system frees it when the process ends.

    Making it takes the lock. It waits for a holder that has got SIGTERM, whose replacement a
    scheduler may start at once. On a file system that has no locks it does nothing.

    Args:
        refusal: The text of the error, with places for the directory and its holder.

    Raises:
        RuntimeError: Another process holds it.
    """

    def __init__(self, directory: str, name: str = FILE_NAME, refusal: str = _REFUSAL) -> None:
        self._holder = f"process {os.getpid()} on {socket.gethostname()}"
        self._file = open(os.path.join(directory, name), "a+b", buffering=0)
        _held.add(self)
        try:
            self._acquire(directory, refusal)
        except BaseException:
            self._file.close()
            raise

    def announce_leaving(self) -> None:
        """Has other jobs wait for this one to end, and not fail at once."""
        self._file.write(_LEAVING.encode())

    def release(self) -> None:
        self._file.close()

    def _acquire(self, directory: str, refusal: str) -> None:
        soon = Deadline(TIMINGS.directory_lock)
        after_sigterm = Deadline(TIMINGS.directory_lock + termination.time_limit())
        while not self._try():
            holder = self._read()
            if (after_sigterm if holder.endswith(_LEAVING) else soon).passed():
                raise RuntimeError(refusal.format(directory, holder))
            time.sleep(_POLL_SECONDS)
        if self._read() != self._holder:  # on a busy disk, truncating can take a second
            self._file.truncate(0)
            self._file.write(self._holder.encode())

    def _read(self) -> str:
        return os.pread(self._file.fileno(), 1024, 0).decode(errors="replace")

    def _try(self) -> bool:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in _TAKEN:
                return False
            if error.errno not in _NO_LOCKS:
                raise
        return True


def _leave_to_parent() -> None:
    """Closes a fork's copies of the files, which would hold the locks after the job has ended."""
    for lock in list(_held):
        lock.release()


os.register_at_fork(after_in_child=_leave_to_parent)
