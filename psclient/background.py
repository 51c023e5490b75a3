"""Background threads whose failure becomes an error of the live client."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any

from psclient.process_state import PROCESS

# Not absl's, because the fork server imports this module and may have only the standard library.
_LOGGER = logging.getLogger(__name__)


def thread(name: str, target: Callable[..., object], *args: Any) -> threading.Thread:
    """Returns a daemon thread, not yet started, that runs `target(*args)` and reports its error."""

    def run() -> None:
        with reporting_errors():
            target(*args)

    return threading.Thread(target=run, name=f"psclient-{name}", daemon=True)


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    """Logs an error of the block and gives it to the live client, instead of raising it.

    A thread that must go on puts this round each turn of its loop. It must hold no lock.
    """
    try:
        yield
    except Exception as error:
        _LOGGER.exception("The thread %s has met an error.", threading.current_thread().name)
        PROCESS.report_error(error)
