"""`Lanes`: which saves may be under way together."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator


class Lanes:
    """Lets each directory have one full checkpoint and one increment under way, and no more.

    So increments go on while a large full checkpoint is written. A lane may be left by another
    thread than the one that entered it.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._taken: set[tuple[object, bool]] = set()
        self._closed: list[object] = []  # each directory that is idle, or `None` for all

    def has_full(self, directory: object) -> bool:
        return (directory, True) in self._taken

    @contextlib.contextmanager
    def entered(
        self, directory: object, is_full: Callable[[], bool], *, from_full: bool = False
    ) -> Iterator[bool]:
        """Waits until the lane that `is_full` asks for is free, and gives that answer.

        Args:
            from_full: Whether the caller is in the directory's other lane, which `idle` waits for.
        """
        with self._changed:
            while (lane := (directory, is_full())) in self._taken or (
                not from_full and {None, directory}.intersection(self._closed)
            ):
                self._changed.wait()
            self._taken.add(lane)
        try:
            yield lane[1]
        finally:
            with self._changed:
                self._taken.remove(lane)
                self._changed.notify_all()

    @contextlib.contextmanager
    def idle(self, directory: object) -> Iterator[None]:
        """Lets no save begin in a directory, or in any, and waits for those that are under way."""
        try:
            with self._changed:
                self._closed.append(directory)
                self._changed.wait_for(
                    lambda: all(directory not in (None, d) for d, _ in self._taken)
                )
            yield
        finally:
            with self._changed:
                self._closed.remove(directory)
                self._changed.notify_all()
