"""Says whether the user's code on this thread was called by psclient, and not by the user.

An error that is raised in a callback or in a plain callable never reaches the user's own thread.
So the queue does not count it as delivered there.
"""

from __future__ import annotations

import threading


class _ThreadRole(threading.local):
    """What the current thread is doing.

    Attributes:
        in_callback: Whether it is running a function that was given to `add_done_callback`.
        is_worker: Whether it is the client's thread for a worker, which runs plain callables.
    """

    in_callback = False
    is_worker = False


THREAD_ROLE = _ThreadRole()


def refuse_on_worker_thread(method: str) -> None:
    """Raises in a plain callable, where a wait for all closures would include its own."""
    if THREAD_ROLE.is_worker:
        raise RuntimeError(f"A scheduled function cannot call {method}: it would wait for itself.")
