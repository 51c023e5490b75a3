"""Trying again while an object store is down or busy."""

from __future__ import annotations

import itertools
import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

# pyarrow's S3 tries for a few seconds at most. The clients of its other stores try for minutes.
OUTAGE = re.compile(
    r"AWS Error (NETWORK_CONNECTION|SLOW_DOWN|THROTTLING|SERVICE_UNAVAILABLE|INTERNAL_FAILURE"
    r"|REQUEST_TIMEOUT|UNKNOWN \(HTTP status (5\d\d|429))"
)
_OUTAGE_SECONDS = 60


def resumed(read: Callable[..., Iterable[Any]], *arguments: Any) -> Iterator[Any]:
    """Yields what `read` yields. After an outage it calls that again, and skips what it has had."""
    done, deadline = 0, None
    while True:
        try:
            for item in itertools.islice(read(*arguments), done, None):
                done, deadline = done + 1, None
                yield item
            return
        except OSError as error:
            deadline = deadline or time.monotonic() + _OUTAGE_SECONDS
            if time.monotonic() > deadline or not OUTAGE.search(str(error)):
                raise
            time.sleep(1)


def patiently(call: Callable[..., Any], *arguments: Any) -> Any:
    """Returns what `call` returns, and calls it again after an outage."""
    return next(resumed(lambda: [call(*arguments)]))
